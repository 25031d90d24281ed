// The work-stealing thread pool that runs the kernels.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace piton {

// Persistent threads that share the tasks of one job at a time with the thread that posts it.
//
// Each thread starts on a contiguous share of the tasks, which keeps its reads sequential, and then
// steals from the far end of the others' shares. A job never waits for a thread that has not taken
// a task, so a core that another process holds costs little.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) once for each task. The body must not throw.
  template <class Body>
  void run(int64_t tasks, const Body& body) {
    post(tasks, &body, [](const void* erased, int64_t task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int64_t task, int thread);

  struct Range {
    int32_t begin, end;
  };
  struct alignas(64) Share {
    alignas(8) std::atomic<Range> range;
  };

  void post(int64_t tasks, const void* body, Call call);
  void serve(int thread);
  void take_tasks(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_ = false;

  // Read only by a thread that holds a task, which keeps the job from being replaced.
  alignas(64) const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint32_t> jobs_posted_ = 0;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
};

}  // namespace piton
