// Where a checked call goes: straight to its entry, or into a program for later.
#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "runtime/runtime.h"

namespace piton {

using Call = std::function<const char*(PitonRuntime*, int64_t rows)>;

class Launcher {
 public:
  virtual ~Launcher() = default;

  template <class Args>
  void launch(const char* (*entry)(PitonRuntime*, const Args*, int64_t), const Args& args,
              int64_t rows) {
    take([=](PitonRuntime* runtime, int64_t count) { return entry(runtime, &args, count); }, rows);
  }

 private:
  virtual void take(Call call, int64_t rows) = 0;
};

class Runtime : public Launcher {
 public:
  Runtime(const std::string& instruction_set, int threads) : runtime_(instruction_set, threads) {}

  // Gives `body` the runtime to itself, while Python's other threads go on.
  void exclusively(const std::function<void(PitonRuntime&)>& body);

 private:
  void take(Call call, int64_t rows) override;

  PitonRuntime runtime_;
  std::mutex mutex_;
};

// Calls recorded on arrays of `capacity` rows, or of a multiple of it, to be run on fewer. Whoever
// records them keeps the arrays alive.
class Program : public Launcher {
 public:
  Program(Runtime& runtime, int64_t capacity);

  size_t size() const { return calls_.size(); }
  void run(int64_t rows, size_t begin, size_t end);

 private:
  void take(Call call, int64_t rows) override;

  struct Recorded {
    Call call;
    int64_t multiple;
  };

  Runtime& runtime_;
  const int64_t capacity_;
  std::vector<Recorded> calls_;
};

}  // namespace piton
