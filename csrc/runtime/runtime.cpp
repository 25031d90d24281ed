#include "runtime/runtime.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <stdexcept>

#include "runtime/instruction_sets.h"

namespace piton {

// One for each compilation of kernels/table.cpp. Weak, since a build may leave some out.
[[gnu::weak]] extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, avx_vnni_kernels,
    avx512_vnni_kernels, avx512_bf16_kernels, amx_kernels, neon_kernels, neon_dot_kernels,
    neon_bf16_kernels, neon_i8mm_kernels;

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;  // Null if the set was not built.
};

const InstructionSet kInstructionSets[] = {
    {"amx", &amx_kernels},
    {"avx512_bf16", &avx512_bf16_kernels},
    {"avx512_vnni", &avx512_vnni_kernels},
    {"avx512", &avx512_kernels},
    {"avx_vnni", &avx_vnni_kernels},
    {"avx2", &avx2_kernels},
    {"neon_i8mm", &neon_i8mm_kernels},
    {"neon_bf16", &neon_bf16_kernels},
    {"neon_dot", &neon_dot_kernels},
    {"neon", &neon_kernels},
    {"portable", &portable_kernels},
};

bool cpu_has(const std::string& name) { return std::ranges::count(cpu_instruction_sets(), name); }

const Kernels& kernels_for(const std::string& name) {
  if (!cpu_has(name)) {
    throw std::invalid_argument("this CPU does not have the instruction set " + name);
  }
  for (const InstructionSet& set : kInstructionSets) {
    if (set.name == name && set.kernels) return *set.kernels;
  }
  throw std::invalid_argument("this build does not have the instruction set " + name +
                              ": rebuild with it in PITON_INSTRUCTION_SETS");
}

int positive(int threads) {
  if (threads < 1) throw std::invalid_argument("threads must be at least 1");
  return threads;
}

}  // namespace

std::vector<std::string> built_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : kInstructionSets) {
    if (set.kernels) names.push_back(set.name);
  }
  return names;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names = built_instruction_sets();
  std::erase_if(names, [](const std::string& name) { return !cpu_has(name); });
  return names;
}

}  // namespace piton

PitonRuntime::PitonRuntime(const std::string& instruction_set, int threads,
                           const std::vector<piton::Node>& nodes)
    : kernels(piton::kernels_for(instruction_set)), pool(piton::positive(threads), nodes) {}

void* piton::Scratch::reserve(size_t bytes) {
#if defined(__SANITIZE_ADDRESS__)
  // An exact fit, so that an overrun is seen.
  constexpr size_t kGrain = 64;
  bytes_ = 0;
#else
  // Huge pages are physically contiguous, so a block that fits a cache does not collide in it.
  constexpr size_t kGrain = 2 << 20;
#endif
  if (bytes > bytes_) {
    const size_t rounded = (bytes + kGrain - 1) / kGrain * kGrain;
    void* memory = std::aligned_alloc(kGrain, rounded);
    if (!memory) throw std::bad_alloc();
    madvise(memory, rounded, MADV_HUGEPAGE);
    memory_.reset(memory);
    bytes_ = rounded;
  }
  return memory_.get();
}
