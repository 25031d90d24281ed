#include "runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <stdexcept>

#include "runtime/spin.h"
#include "runtime/trace.h"

namespace piton {
namespace {

// A container may have lost these CPUs in the meantime. The thread then runs where it can.
void pin(std::thread& thread, const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  std::vector<cpu_set_t> mask(std::max(std::ranges::max(cpus), 0) / CPU_SETSIZE + 1);
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, mask.data());
  pthread_setaffinity_np(thread.native_handle(), bytes, mask.data());
}

}  // namespace

ThreadPool::ThreadPool(int threads, const std::vector<Node>& given)
    : shares_(threads),
      groups_((threads + kGroupShares - 1) / kGroupShares),
      workers_(threads),
      node_starts_{0} {
  const std::vector<Node> nodes = given.empty() ? std::vector<Node>{{threads, {}}} : given;
  for (const Node& node : nodes) node_starts_.push_back(node_starts_.back() + node.threads);
  if (node_starts_.back() != threads || !std::ranges::is_sorted(node_starts_)) {
    throw std::invalid_argument("the nodes must have all the threads between them");
  }
  try {
    for (size_t node = 0; node < nodes.size(); ++node) {
      for (int thread = node_starts_[node]; thread < node_starts_[node + 1]; ++thread) {
        Worker& worker = workers_[thread];
        worker.node_begin = node_starts_[node];
        worker.node_end = node_starts_[node + 1];
        if (thread == 0) continue;
        worker.thread = std::thread([this, thread] { serve(thread); });
        pthread_setname_np(worker.thread.native_handle(), "piton-kernels");
        pin(worker.thread, nodes[node].cpus);
      }
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++jobs_posted_;
  jobs_posted_.notify_all();
  for (Worker& worker : workers_) {
    if (worker.thread.joinable()) worker.thread.join();
  }
}

void ThreadPool::set_team(Team team) {
  team_ = team;
  // A worker that is late for the last job would share its scratch with a thread of the team.
  for (const Worker& worker : workers_) {
    while (team && worker.is_taking_tasks) std::this_thread::yield();
  }
}

void ThreadPool::set_trace(Trace* trace) {
  trace_ = trace;
  if (trace) traced_starts_ = {0, trace->threads};
}

void ThreadPool::post(const Job& job, const void* body, Call call) {
  if (trace_) return post_traced(job, body, call);
  if (job.tasks > 1 && shares_.size() > 1) return share_out(job, body, call);
  for (int64_t task = 0; task < job.tasks; ++task) call(body, task, 0);
}

void ThreadPool::post_traced(const Job& job, const void* body, Call call) {
  trace_->begin_job();
  const auto time_tasks = [&] { trace_->time_tasks(job, body, call); };
  if (job.tasks > 1 && job.spares_poster(trace_->threads) && shares_.size() > 1) {
    std::vector<int32_t> second_only(shares_.size() + 1, 1);
    second_only[0] = second_only[1] = 0;
    share_out({1, 0, second_only}, &time_tasks, [](const void* erased, int64_t, int) {
      (*static_cast<decltype(&time_tasks)>(erased))();
    });
  } else {
    time_tasks();
  }
  trace_->end_job();
}

void ThreadPool::share_out(const Job& job, const void* body, Call call) {
  const int threads = shares_.size();
  body_ = body;
  call_ = call;
  for (int first = 0; first < threads; first += kGroupShares) {
    const int end = std::min(threads, first + kGroupShares);
    int32_t begin = job.start(first, threads);
    groups_[first / kGroupShares].unfinished.store(job.start(end, threads) - begin,
                                                   std::memory_order_relaxed);
    for (int thread = first; thread < end; ++thread) {
      const Range range{begin, job.start(thread + 1, threads)};
      shares_[thread].range.store(range, std::memory_order_release);
      begin = range.end;
    }
  }
  if (team_.load(std::memory_order_relaxed)) {
    run_on_team();
  } else {
    ++jobs_posted_;
    jobs_posted_.notify_all();
    for (int spins = job.spares_poster(threads) ? kSparedSpins : 0; spins > 0; --spins) {
      if (spin_until([&] { return is_finished(); })) return;
    }
    take_tasks(0);
  }
  if (spin_briefly([&] { return is_finished(); })) return;
  for (int share = 1; share < threads; ++share) drain(share, 0);
  while (!spin_until([&] { return is_finished(); })) {
  }
}

void ThreadPool::run_on_team() {
  struct Members {
    ThreadPool& pool;
    std::atomic<int> count = 0;
  } members{*this};
  const auto join = [](void* data) {
    Members& members = *static_cast<Members*>(data);
    members.pool.take_tasks(members.count++);
  };
  team_.load()(join, &members, shares_.size(), 0);
}

bool ThreadPool::is_finished() const {
  return std::ranges::all_of(groups_, [](const Group& group) {
    return group.unfinished.load(std::memory_order_acquire) == 0;
  });
}

void ThreadPool::serve(int thread) {
  std::atomic<bool>& is_taking_tasks = workers_[thread].is_taking_tasks;
  for (uint32_t seen = 0; !stopping_;) {
    if (!spin_until([&] { return jobs_posted_ != seen; })) jobs_posted_.wait(seen);
    seen = jobs_posted_;
    is_taking_tasks = true;
    if (!team_.load()) take_tasks(thread);
    is_taking_tasks.store(false, std::memory_order_release);
  }
}

void ThreadPool::take_tasks(int thread) {
  const Worker& worker = workers_[thread];
  drain(thread, thread);
  for (int share = thread, misses = 0; misses < kMaxMisses;) {
    if (++share == worker.node_end) share = worker.node_begin;
    if (share == thread) return;
    misses = drain(share, thread) ? 0 : misses + 1;
  }
}

// Runs what is left of a share, and returns whether anything was.
bool ThreadPool::drain(int share, int thread) {
  std::atomic<Range>& range = shares_[share].range;
  const bool is_owner = share == thread;
  int64_t finished = 0;
  for (Range left = range.load(); left.begin < left.end;) {
    const Range rest = is_owner ? Range{left.begin + 1, left.end} : Range{left.begin, left.end - 1};
    if (!range.compare_exchange_weak(left, rest)) continue;
    call_(body_, is_owner ? left.begin : rest.end, thread);
    ++finished;
    left = rest;
  }
  if (finished == 0) return false;
  groups_[share / kGroupShares].unfinished.fetch_sub(finished, std::memory_order_release);
  return true;
}

}  // namespace piton
