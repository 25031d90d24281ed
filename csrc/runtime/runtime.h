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
#define PITON_MEMBER(name, Args) void (*name)(PitonRuntime&, const Args&, int64_t rows);
  PITON_KERNELS(PITON_MEMBER)
#undef PITON_MEMBER
};

// Aligned memory of any content, which grows to the most that was asked of it.
class Scratch {
 public:
  // Valid until the next call.
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(reserve(count * sizeof(T)));
  }

 private:
  void* reserve(size_t bytes);

  std::unique_ptr<void, decltype(&std::free)> memory_{nullptr, std::free};
  size_t bytes_ = 0;
};

// Those that this machine can run, fastest first.
std::vector<std::string> instruction_sets();

}  // namespace piton

// All the state of the kernels. It runs one entry at a time.
struct PitonRuntime {
  PitonRuntime(const std::string& instruction_set, int threads);

  const piton::Kernels& kernels;
  piton::ThreadPool pool;
  piton::Scratch scratch;
  // For what a kernel keeps while it calls others, which take the scratch.
  piton::Scratch staging;
};
