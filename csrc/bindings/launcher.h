// Launchers take a checked kernel call. A Runtime runs it at once, and a Program records it for
// graph replay.
#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "bindings/token_chain.h"
#include "runtime/runtime.h"
#include "runtime/trace.h"

namespace piton {

using Call = std::function<const char*(PitonRuntime*, int64_t num_tokens)>;

class Launcher {
 public:
  virtual ~Launcher() = default;

  template <class Args>
  void launch(const char* (*entry)(PitonRuntime*, const Args*, int64_t), const Args& args,
              int64_t num_tokens) {
    submit([=](PitonRuntime* runtime,
               int64_t replayed_tokens) { return entry(runtime, &args, replayed_tokens); },
           as_token_op(args), num_tokens);
  }

 private:
  virtual void submit(Call call, const std::optional<PitonTokenOp>& op, int64_t num_tokens) = 0;
};

class Runtime : public Launcher {
 public:
  Runtime(const std::string& instruction_set, int threads, const std::vector<Node>& nodes)
      : runtime_(instruction_set, threads, nodes) {}

  // Runs `body` with the runtime locked and the GIL released.
  void exclusively(const std::function<void(PitonRuntime&)>& body);

  void start_trace(int threads);
  std::vector<Trace::TimedCall> finish_trace();

 private:
  void submit(Call call, const std::optional<PitonTokenOp>&, int64_t num_tokens) override;

  PitonRuntime runtime_;
  std::unique_ptr<Trace> trace_;
  std::mutex mutex_;
};

// Kernel calls that were recorded on arrays of `capacity` tokens, or of a multiple of that, and can
// be replayed on fewer. The caller keeps the arrays alive. Consecutive norms, activations and
// elementwise calls are replayed as one job.
class Program : public Launcher {
 public:
  Program(Runtime& runtime, int64_t capacity);

  size_t size() const { return calls_.size(); }
  // Replays the calls from `begin` to `end`.
  void run(int64_t num_tokens, size_t begin, size_t end);

 private:
  void submit(Call call, const std::optional<PitonTokenOp>& op, int64_t num_tokens) override;

  struct Recorded {
    Call call;
    int64_t multiple;
    // Its index in `ops_`, and how many calls of its token chain end with it. That is 0 for a call
    // of any other kernel.
    size_t op, chain_length;
  };

  Runtime& runtime_;
  const int64_t capacity_;
  std::vector<Recorded> calls_;
  std::vector<PitonTokenOp> ops_;
};

}  // namespace piton
