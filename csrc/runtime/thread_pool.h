// The work-stealing thread pool that runs the kernels.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

namespace piton {

class Trace;

// A NUMA node's part of the pool: how many threads it has, and the CPUs to which they are pinned.
struct Node {
  int threads;
  std::vector<int> cpus;
};

struct Job {
  Job(int64_t tasks, int64_t bytes = 0, std::span<const int32_t> shares = {})
      : tasks(tasks), bytes(bytes), shares(shares) {}

  // Returns the first task of a thread's share, or for `thread` = `threads` the end of the last.
  int32_t start(int thread, int threads) const {
    return shares.empty() ? (tasks * thread + threads - 1) / threads : shares[thread];
  }

  bool spares_poster(int threads) const {
    return threads > 1 && tasks > 0 && start(1, threads) == 0;
  }

  int64_t tasks;
  int64_t bytes;                    // Of weights, KV cache and SSM state. Only a trace reads it.
  std::span<const int32_t> shares;  // The results of start(), or empty for equal shares.
};

// Persistent threads that share the tasks of one job at a time with the thread that posts it.
//
// Each thread starts on a contiguous share of the tasks, which keeps its reads sequential. It then
// steals from the far end of the next shares of its NUMA node, until it has found kMaxMisses empty
// ones in a row. Only the poster looks at all shares, so a job costs a few cache misses for each
// thread. A job never waits for a thread that has not taken a task, so a core that another process
// holds costs little. A poster whose share is empty only waits.
class ThreadPool {
 public:
  using Call = void (*)(const void* body, int64_t task, int thread);
  // OpenMP's GOMP_parallel, which calls a function once on each thread of a team.
  using Team = void (*)(void (*function)(void*), void* data, unsigned threads, unsigned flags);

  static constexpr int kMaxMisses = 4;

  // The poster counts as the first thread of the first node. It is not pinned, since the threads
  // that it starts would inherit that. Without `nodes`, no thread is pinned.
  explicit ThreadPool(int threads, const std::vector<Node>& nodes = {});
  ~ThreadPool();

  // How many threads the kernels are to divide their work for.
  int threads() const { return node_starts().back(); }
  // The first thread of each NUMA node, and then threads().
  std::span<const int> node_starts() const { return trace_ ? traced_starts_ : node_starts_; }

  // How many of the last threads share a job that streams weights or a KV cache. In a small step on
  // a large pool, those are all but the poster. Memory sets the pace without it too, and its core
  // keeps the engine's Python in its CPU caches.
  int streaming_threads() const {
    return threads() - (threads() >= kMinThreadsToSpare && num_tokens_ <= kMaxTokensToSpare);
  }
  void set_num_tokens(int64_t num_tokens) { num_tokens_ = num_tokens; }

  // Calls body(task, thread) once for each task. The body must not throw.
  template <class Body>
  void run(const Job& job, const Body& body) {
    post(job, &body, [](const void* erased, int64_t task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

  // Runs later jobs on the poster's OpenMP team, or with null on the pool's threads again. Two sets
  // of spinning threads would take the cores from each other while torch and the kernels alternate.
  void set_team(Team team);

  // While there is a trace, one thread runs and times all tasks of a job: the poster, or another if
  // the job spares the poster.
  void set_trace(Trace* trace);
  Trace* trace() const { return trace_; }

 private:
  // So many shares count their finished tasks in one cache line.
  static constexpr int kGroupShares = 8;
  // Not tuned. So many cores should saturate a server's memory, and one is 2% of its arithmetic.
  static constexpr int kMinThreadsToSpare = 48, kMaxTokensToSpare = 64;
  // A spared poster waits so many times kSpinTime before it helps after all.
  static constexpr int kSparedSpins = 50;

  struct Range {
    int32_t begin, end;
  };
  struct alignas(64) Share {
    alignas(8) std::atomic<Range> range;
  };
  struct alignas(64) Group {
    std::atomic<int64_t> unfinished = 0;
  };
  struct alignas(64) Worker {
    int node_begin = 0, node_end = 0;
    std::atomic<bool> is_taking_tasks = false;
    std::thread thread;
  };

  void post(const Job& job, const void* body, Call call);
  void post_traced(const Job& job, const void* body, Call call);
  void share_out(const Job& job, const void* body, Call call);
  void run_on_team();
  bool is_finished() const;
  void serve(int thread);
  void take_tasks(int thread);
  bool drain(int share, int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<Group> groups_;
  std::vector<Worker> workers_;  // The first stands for the poster.
  std::vector<int> node_starts_, traced_starts_;
  Trace* trace_ = nullptr;
  int64_t num_tokens_ = 0;
  std::atomic<Team> team_ = nullptr;
  std::atomic<bool> stopping_ = false;

  // Read only by a thread that holds a task, which keeps the job from being replaced.
  alignas(64) const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint32_t> jobs_posted_ = 0;
};

}  // namespace piton
