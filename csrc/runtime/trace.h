// Records a step for the scaling model: each kernel's jobs as they are divided for some number of
// threads, the time of each task on one thread, and the serial time around them.
#pragma once

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "runtime/thread_pool.h"

namespace piton {

class Trace {
 public:
  struct TimedJob {
    int64_t bytes;
    std::vector<int32_t> shares;
    std::vector<float> seconds;  // Of each task.
  };
  struct TimedCall {
    std::string kernel;
    double serial_seconds;
    std::vector<TimedJob> jobs;
  };

  explicit Trace(int threads) : threads(threads) {}

  // Starts a call. `name` returns the kernel's name, and its time is not counted.
  template <class Name>
  void begin_call(const Name& name) {
    add_host_time();
    calls.push_back({name(), 0, {}});
    lap();
  }
  void end_call() { calls.back().serial_seconds += lap(); }
  void add_host_time() { calls.front().serial_seconds += lap(); }

  // The time between these two is not serial.
  void begin_job() { calls.back().serial_seconds += lap(); }
  void end_job() { lap(); }

  void time_tasks(const Job& job, const void* body, ThreadPool::Call call) {
    TimedJob& timed = calls.back().jobs.emplace_back();
    timed.bytes = job.bytes;
    timed.seconds.resize(job.tasks);
    for (int i = 0; i <= threads; ++i) timed.shares.push_back(job.start(i, threads));
    lap();
    for (int64_t task = 0; task < job.tasks; ++task) {
      call(body, task, 0);
      timed.seconds[task] = lap();
    }
  }

  const int threads;
  // The first has the time between the others.
  std::vector<TimedCall> calls{{"host", 0, {}}};

 private:
  using Clock = std::chrono::steady_clock;

  double lap() {
    const Clock::time_point before = std::exchange(last_, Clock::now());
    return std::chrono::duration<double>(last_ - before).count();
  }

  Clock::time_point last_ = Clock::now();
};

}  // namespace piton
