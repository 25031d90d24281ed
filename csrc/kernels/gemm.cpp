// Runs GEMM problems on the thread pool, with the kernel of the weight's format.
#include "kernels/gemm.h"

#include <vector>

#include "kernels/block_format.h"
#include "kernels/float_format.h"
#include "kernels/integer_format.h"
#include "kernels/minifloat_format.h"
#include "kernels/slab.h"

namespace piton::PITON_ISA {
namespace {

// Enough tasks for work stealing to even out threads that run at different speeds.
constexpr int64_t kTasksPerThread = 16;

// Runs body(slab, index, thread) for each index below count(slab), as one job for all the slabs.
template <class Slabs, class Count, class Body>
void run_all(ThreadPool& pool, const Slabs& slabs, Count count, const Body& body) {
  std::vector<int64_t> starts(slabs.size() + 1);
  for (size_t i = 0; i < slabs.size(); ++i) starts[i + 1] = starts[i] + (slabs[i].*count)();
  pool.run(starts.back(), [&](int64_t task, int thread) {
    const int64_t i = std::ranges::upper_bound(starts, task) - starts.begin() - 1;
    body(slabs[i], task - starts[i], thread);
  });
}

template <Format F>
void gemm_as(PitonRuntime& runtime, const PitonWeight& weight,
             std::span<const GemmProblem> problems, PitonGate gate) {
  const F format(weight, problems[0].x.dtype);
  const int64_t threads = runtime.pool.threads();
  std::vector<Slab<F>> slabs;
  slabs.reserve(problems.size());
  int64_t floats = 0, thread_floats = 0;
  for (const GemmProblem& problem : problems) {
    slabs.emplace_back(format, weight, problem, gate, threads,
                       ceil_div(kTasksPerThread, problems.size()));
    floats += slabs.back().floats();
    thread_floats = std::max(thread_floats, slabs.back().thread_floats());
  }
  float* scratch = runtime.scratch.take<float>(floats + threads * thread_floats);
  for (auto& slab : slabs) slab.place(std::exchange(scratch, scratch + slab.floats()));

  run_all(runtime.pool, slabs, &Slab<F>::tiles, [&](auto& slab, int64_t tile, int thread) {
    slab.gather(tile, scratch + thread * thread_floats);
  });
  run_all(runtime.pool, slabs, &Slab<F>::tasks, [&](auto& slab, int64_t task, int thread) {
    slab.multiply(task, scratch + thread * thread_floats);
  });
}

template <class Kernel>
void gemm_with(PitonRuntime& runtime, const PitonWeight& weight,
               std::span<const GemmProblem> problems, PitonGate gate) {
  const auto run = [&]<Format F>() { gemm_as<F>(runtime, weight, problems, gate); };
  if constexpr (Format<Kernel>) {
    run.template operator()<Kernel>();
  } else {
    Kernel::with_format(weight, run);
  }
}

}  // namespace

void gemm(PitonRuntime& runtime, const PitonWeight& weight, std::span<const GemmProblem> problems,
          PitonGate gate) {
  with_dtype(problems[0].x.dtype, [&]<class X>() {
    switch (weight.format) {
#define PITON_CASE(enumerator, tag, tensors, bits, Kernel) \
  case enumerator:                                         \
    return gemm_with<Kernel<X>>(runtime, weight, problems, gate);
      PITON_WEIGHT_FORMATS(PITON_CASE)
#undef PITON_CASE
    }
  });
}

void gemm_by_head(PitonRuntime& runtime, const PitonWeight& weight, int64_t first_head,
                  PitonTensor out, PitonTensor x, int64_t rows) {
  out.width = weight.n;
  x.width = weight.k;
  std::vector<GemmProblem> problems;
  for (int64_t head = 0; head < out.num_heads; ++head) {
    problems.push_back(
        {first_head + head, rows, starting_at(out, 0, head), starting_at(x, 0, head)});
    // Bounds the rows that the GEMM packs at a time.
    if (head + 1 < out.num_heads && int64_t(problems.size()) * rows < 4 * kSlabRows) continue;
    gemm(runtime, weight, problems);
    problems.clear();
  }
}

}  // namespace piton::PITON_ISA
