#include "bindings/launcher.h"

#include <nanobind/nanobind.h>

#include <stdexcept>

#include "bindings/arrays.h"

namespace piton {
namespace {

void raise_if(const char* fault) {
  if (fault) throw std::invalid_argument(fault);
}

}  // namespace

void Runtime::exclusively(const std::function<void(PitonRuntime&)>& body) {
  const nanobind::gil_scoped_release unlocked;
  const std::lock_guard lock(mutex_);
  body(runtime_);
}

void Runtime::take(Call call, int64_t rows) {
  exclusively([&](PitonRuntime& runtime) { raise_if(call(&runtime, rows)); });
}

Program::Program(Runtime& runtime, int64_t capacity) : runtime_(runtime), capacity_(capacity) {
  require(capacity > 0, "capacity", "be positive");
}

void Program::take(Call call, int64_t rows) {
  require(rows % capacity_ == 0, "a recorded call", "have a multiple of the program's rows");
  calls_.push_back({std::move(call), rows / capacity_});
}

void Program::run(int64_t rows, size_t begin, size_t end) {
  require(0 <= rows && rows <= capacity_, "rows", "be within the program's capacity");
  require(begin <= end && end <= size(), "the calls to run", "be within the program");
  runtime_.exclusively([&](PitonRuntime& runtime) {
    for (size_t i = begin; i < end; ++i)
      raise_if(calls_[i].call(&runtime, rows * calls_[i].multiple));
  });
}

}  // namespace piton
