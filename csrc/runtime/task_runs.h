// A job whose tasks differ in cost, dealt so that each thread's share costs about the same.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/thread_pool.h"

namespace piton {

class TaskRuns {
 public:
  // Appends the tasks from `begin` to `end` of some `item`, each of which has this `cost`.
  void add(int64_t item, int64_t begin, int64_t end, double cost) {
    if (begin == end) return;
    runs_.push_back({item, begin, tasks_, total_cost_, cost});
    tasks_ += end - begin;
    total_cost_ += (end - begin) * cost;
  }

  // Calls body(item, task, thread) for each task, as one job that reads `bytes`.
  template <class Body>
  void run(ThreadPool& pool, int64_t bytes, const Body& body) const {
    const std::vector<int32_t> starts = shares(pool.threads(), pool.streaming_threads());
    pool.run({tasks_, bytes, starts}, [&](int64_t task, int thread) {
      const Run& run = *--std::ranges::upper_bound(runs_, task, {}, &Run::tasks_before);
      body(run.item, run.begin + task - run.tasks_before, thread);
    });
  }

 private:
  struct Run {
    int64_t item, begin, tasks_before;
    double cost_before, cost;
  };

  // Only the last `takers` threads get any tasks.
  std::vector<int32_t> shares(int threads, int takers) const {
    if (runs_.size() <= (takers == threads)) return {};
    std::vector<int32_t> starts(threads + 1, tasks_);
    const double share = total_cost_ / takers;
    auto run = runs_.begin();
    for (int thread = 0; thread < threads; ++thread) {
      const double before = share * std::max(thread - (threads - takers), 0);
      while (run + 1 != runs_.end() && run[1].cost_before <= before) ++run;
      starts[thread] = run->tasks_before + int64_t((before - run->cost_before) / run->cost + 0.5);
    }
    // A poster that is not spared gets a task, however costly.
    for (int thread = 1 + threads - takers; thread < threads && starts[thread] == 0; ++thread) {
      starts[thread] = 1;
    }
    return starts;
  }

  std::vector<Run> runs_;
  int64_t tasks_ = 0;
  double total_cost_ = 0;
};

}  // namespace piton
