// The state that an engine's kernels share: the instruction set's kernel table, the thread pool and
// scratch memory.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "piton.h"
#include "runtime/thread_pool.h"

namespace piton {

// The kernels as compiled for one instruction set.
struct Kernels {
#define PITON_MEMBER(name, Args) void (*name)(PitonRuntime&, const Args&, int64_t num_tokens);
  PITON_KERNELS(PITON_MEMBER)
#undef PITON_MEMBER
};

// Aligned, uninitialized memory that grows to the largest size requested.
class Scratch {
 public:
  // Returns room for `count` elements, which is valid until the next call.
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(reserve(count * sizeof(T)));
  }

 private:
  void* reserve(size_t bytes);

  std::unique_ptr<void, decltype(&std::free)> memory_{nullptr, std::free};
  size_t bytes_ = 0;
};

// The instruction sets that this binary holds, fastest first.
std::vector<std::string> built_instruction_sets();
// The built instruction sets that this CPU can run, fastest first. It is empty if a `native` build
// was moved to an older CPU.
std::vector<std::string> instruction_sets();

}  // namespace piton

// All the state of the kernels. A runtime runs one entry point at a time.
struct PitonRuntime {
  PitonRuntime(const std::string& instruction_set, int threads,
               const std::vector<piton::Node>& nodes = {});

  const piton::Kernels& kernels;
  piton::ThreadPool pool;
  piton::Scratch scratch;
  // For data that a kernel keeps while it calls other kernels, which reuse `scratch`.
  piton::Scratch staging;
};
