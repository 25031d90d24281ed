#include "runtime/thread_pool.h"

#include <pthread.h>

#include "runtime/spin.h"

namespace piton {

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
      pthread_setname_np(workers_.back().native_handle(), "piton-kernels");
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
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::post(int64_t tasks, const void* body, Call call) {
  if (tasks <= 1 || workers_.empty()) {
    for (int64_t task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto start = [&](int thread) {
    return static_cast<int32_t>((tasks * thread + threads() - 1) / threads());
  };
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].range.store({start(thread), start(thread + 1)}, std::memory_order_release);
  }
  ++jobs_posted_;
  jobs_posted_.notify_all();

  take_tasks(0);
  while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = 0; !stopping_;) {
    if (!spin_until([&] { return jobs_posted_ != seen; })) jobs_posted_.wait(seen);
    seen = jobs_posted_;
    take_tasks(thread);
  }
}

void ThreadPool::take_tasks(int thread) {
  for (int distance = 0; distance < threads(); ++distance) {
    std::atomic<Range>& share = shares_[(thread + distance) % threads()].range;
    const bool is_own_share = distance == 0;
    int64_t finished = 0;
    for (Range left = share.load(); left.begin < left.end;) {
      const Range rest =
          is_own_share ? Range{left.begin + 1, left.end} : Range{left.begin, left.end - 1};
      if (!share.compare_exchange_weak(left, rest)) continue;
      call_(body_, is_own_share ? left.begin : rest.end, thread);
      ++finished;
      left = rest;
    }
    if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
  }
}

}  // namespace piton
