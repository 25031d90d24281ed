#include "bindings/launcher.h"

#include <nanobind/nanobind.h>

#include <stdexcept>

#include "bindings/arrays.h"

namespace piton {
namespace {

void raise_if(const char* error) {
  if (error) throw std::invalid_argument(error);
}

}  // namespace

void Runtime::exclusively(const std::function<void(PitonRuntime&)>& body) {
  const nanobind::gil_scoped_release unlocked;
  const std::lock_guard lock(mutex_);
  body(runtime_);
}

void Runtime::start_trace(int threads) {
  require(threads > 0, "num_threads", "be positive");
  exclusively([&](PitonRuntime& runtime) {
    trace_ = std::make_unique<Trace>(threads);
    runtime.pool.set_trace(trace_.get());
  });
}

std::vector<Trace::TimedCall> Runtime::finish_trace() {
  require(bool(trace_), "a trace", "have been started");
  exclusively([&](PitonRuntime& runtime) {
    trace_->add_host_time();
    runtime.pool.set_trace(nullptr);
  });
  return std::move(std::exchange(trace_, nullptr)->calls);
}

void Runtime::submit(Call call, const std::optional<PitonTokenOp>&, int64_t num_tokens) {
  exclusively([&](PitonRuntime& runtime) { raise_if(call(&runtime, num_tokens)); });
}

Program::Program(Runtime& runtime, int64_t capacity) : runtime_(runtime), capacity_(capacity) {
  require(capacity > 0, "capacity", "be positive");
}

void Program::submit(Call call, const std::optional<PitonTokenOp>& op, int64_t num_tokens) {
  require(num_tokens % capacity_ == 0, "a recorded call",
          "have a multiple of the program's capacity in tokens");
  const int64_t multiple = num_tokens / capacity_;
  size_t earlier =
      calls_.empty() || calls_.back().multiple != multiple ? 0 : calls_.back().chain_length;
  if (op && !may_extend(std::span(ops_).last(earlier), *op, num_tokens)) earlier = 0;
  calls_.push_back({std::move(call), multiple, ops_.size(), op ? earlier + 1 : 0});
  if (op) ops_.push_back(*op);
}

void Program::run(int64_t num_tokens, size_t begin, size_t end) {
  require(0 <= num_tokens && num_tokens <= capacity_, "num_tokens",
          "be within the program's capacity");
  require(begin <= end && end <= size(), "the calls to run", "be within the program");
  runtime_.exclusively([&](PitonRuntime& runtime) {
    for (size_t first = begin, next; first < end; first = next) {
      for (next = first + 1; next < end && calls_[next].chain_length > 1;) ++next;
      const Recorded& recorded = calls_[first];
      const PitonTokenChain chain{ops_.data() + recorded.op, int64_t(next - first)};
      raise_if(chain.num_ops > 1
                   ? piton_token_chain(&runtime, &chain, num_tokens * recorded.multiple)
                   : recorded.call(&runtime, num_tokens * recorded.multiple));
    }
  });
}

}  // namespace piton
