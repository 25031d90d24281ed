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

// Those that this machine can run, fastest first.
std::vector<std::string> instruction_sets();

}  // namespace piton

// All the state of the kernels. It runs one entry at a time.
struct PitonRuntime {
  PitonRuntime(const std::string& instruction_set, int threads);

  // Aligned memory of any content, valid until the next call.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(reserve(count * sizeof(T)));
  }

  const piton::Kernels& kernels;
  piton::ThreadPool pool;

 private:
  void* reserve(size_t bytes);

  std::unique_ptr<void, decltype(&std::free)> scratch_{nullptr, std::free};
  size_t scratch_bytes_ = 0;
};
