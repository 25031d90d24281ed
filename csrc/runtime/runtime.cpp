#include "runtime/runtime.h"

#include <sys/auxv.h>
#include <sys/mman.h>

#include <new>
#include <stdexcept>

namespace piton {

// One for each compilation of kernels/table.cpp. Weak, since a build may leave some out.
[[gnu::weak]] extern const Kernels portable_kernels, avx2_kernels, avx512_kernels,
    avx512_vnni_kernels, avx512_bf16_kernels, neon_kernels, neon_dot_kernels, neon_bf16_kernels;

namespace {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

std::vector<InstructionSet> supported() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("f16c");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (vnni && __builtin_cpu_supports("avx512bf16")) {
    sets.push_back({"avx512_bf16", &avx512_bf16_kernels});
  }
  if (vnni) sets.push_back({"avx512_vnni", &avx512_vnni_kernels});
  if (avx512) sets.push_back({"avx512", &avx512_kernels});
  if (avx2) sets.push_back({"avx2", &avx2_kernels});
#elif defined(__aarch64__)
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (dot && getauxval(AT_HWCAP2) & HWCAP2_BF16) sets.push_back({"neon_bf16", &neon_bf16_kernels});
  if (dot) sets.push_back({"neon_dot", &neon_dot_kernels});
  sets.push_back({"neon", &neon_kernels});
#endif
  sets.push_back({"portable", &portable_kernels});
  std::erase_if(sets, [](const InstructionSet& set) { return !set.kernels; });
  return sets;
}

const Kernels& kernels_for(const std::string& name) {
  for (const InstructionSet& set : supported()) {
    if (set.name == name) return *set.kernels;
  }
  throw std::invalid_argument("this CPU does not have the instruction set " + name);
}

int positive(int threads) {
  if (threads < 1) throw std::invalid_argument("threads must be at least 1");
  return threads;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.push_back(set.name);
  return names;
}

}  // namespace piton

PitonRuntime::PitonRuntime(const std::string& instruction_set, int threads)
    : kernels(piton::kernels_for(instruction_set)), pool(piton::positive(threads)) {}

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
