// Runs GEMM problems on the thread pool, with the kernel of the weight's format.
#include "kernels/gemm.h"

#include <vector>

#include "kernels/block_format.h"
#include "kernels/float_format.h"
#include "kernels/integer_format.h"
#include "kernels/minifloat_format.h"
#include "kernels/slab.h"
#include "runtime/task_runs.h"
#include "weights/placement.h"

namespace piton::PITON_ISA {
namespace {

// Enough tasks for work stealing to even out threads that run at different speeds.
constexpr int64_t kTasksPerThread = 8, kMinTasks = 32;
// With fewer panels than this for each thread, a GEMM is split along M and then along K.
constexpr int64_t kMinPanelsPerThread = 4;
// A slab is not cut smaller than this to make tasks, since each slab decodes the weights again.
constexpr int64_t kMinSlabRows = 48;
// The rows of x that one job packs, for each thread. It is about what their CPU caches hold.
constexpr int64_t kWaveBytesPerThread = 1 << 20;
// Reading a panel takes about as long as multiplying it with so many rows.
constexpr int64_t kReadRows = 12;

// Returns how many slabs to make of `rows`, when each slab has `panels` tasks. A few more slabs
// than the fewest may give every thread the same number of panels.
int64_t count_slabs(int64_t rows, int64_t panels, int64_t threads) {
  const int64_t fewest = ceil_div(rows, kSlabRows), most = std::max(fewest, rows / kMinSlabRows);
  const int64_t first = std::clamp(ceil_div(kMinPanelsPerThread * threads, panels), fewest, most);
  const auto time = [&](int64_t count) {
    return ceil_div(count * panels, threads) * (ceil_div(rows, count) + kReadRows);
  };
  int64_t best = first;
  for (int64_t count = first + 1; count <= std::min(first + 4, most); ++count) {
    if (time(count) < time(best)) best = count;
  }
  return best;
}

std::vector<GemmProblem> cut_into_slabs(std::span<const GemmProblem> problems, int64_t threads) {
  const int64_t panels = problems.size() * ceil_div(problems[0].out.width, kPanel);
  std::vector<GemmProblem> slabs;
  slabs.reserve(problems.size());
  for (const GemmProblem& whole : problems) {
    const int64_t count = count_slabs(whole.rows, panels, threads);
    for (int64_t index = 0; index < count; ++index) {
      const Range rows(whole.rows, count, index);
      slabs.push_back({whole.matrix, rows.size(), starting_at(whole.out, rows.begin),
                       starting_at(whole.x, whole.row_indices ? 0 : rows.begin),
                       starting_at(whole.bias, rows.begin),
                       whole.row_indices ? whole.row_indices + rows.begin : nullptr});
    }
  }
  return slabs;
}

// The bytes of one matrix's panels.
int64_t panel_bytes_of(const PitonWeight& weight, int64_t chunk_bytes) {
  return ceil_div(weight.n, kPanel) * ceil_div(weight.k, kPanel) * chunk_bytes;
}

// The bytes of one matrix's scales, zeros and factors.
int64_t scale_bytes_of(const PitonWeight& weight) {
  if (!is_quantized(weight)) return 0;
  const PitonQuantization& quant = weight.quantization;
  const int64_t tables = 1 + (quant.zeros || weight.blocks.has_offsets);
  int64_t column_bytes =
      tables * num_groups_of(weight) * (quant.byte_scales ? 1 : size_of(weight.dtype));
  if (weight.blocks.factors)
    column_bytes += (has_nibble_factors(weight.blocks) ? 1 : tables) * num_blocks_of(weight);
  return padded(weight.n) * column_bytes;
}

// Slabs that run together, as one job that packs x and one that multiplies.
template <Format F>
class Wave {
 public:
  Wave(PitonRuntime& runtime, const F& format, const PitonWeight& weight,
       std::span<const GemmProblem> problems, PitonGate gate)
      : pool_(runtime.pool), weight_(weight), is_gated_(has_gate_projection(gate)) {
    slabs_.reserve(problems.size());
    for (const GemmProblem& problem : problems) {
      slabs_.emplace_back(format, weight, problem, gate);
      rows_ += problem.rows;
    }
    split(ceil_div(problems[0].out.width, kPanel));
    int64_t floats = 0;
    for (const Slab<F>& slab : slabs_) {
      floats += slab.floats();
      thread_floats_ = std::max(thread_floats_, slab.thread_floats());
    }
    scratch_ = runtime.scratch.take<float>(floats + pool_.threads() * thread_floats_);
    for (Slab<F>& slab : slabs_) slab.place(std::exchange(scratch_, scratch_ + slab.floats()));
  }

  void gather() const {
    // Quantizing a row takes several passes. Two rows of int8 share their CPU cache lines.
    constexpr bool kQuantizes = std::is_integral_v<typename F::Element>;
    const int64_t tasks =
        tasks_for(pool_, ceil_div(rows_, 1 + kQuantizes), rows_ * weight_.k * (kQuantizes ? 4 : 1));
    pool_.run(tasks, [&](int64_t task, int thread) {
      const Range rows(rows_, tasks, task);
      const Slab<F>* slab = slabs_.data();
      for (int64_t left = rows.size(), row = rows.begin; left > 0; --left, ++row) {
        while (row >= slab->rows()) row -= slab++->rows();
        slab->gather(row, scratch_ + thread * thread_floats_);
      }
    });
  }

  // The tasks are in the order of the NUMA nodes that hold their panels.
  void multiply() const {
    const int64_t panel_bytes = panel_bytes_of(weight_, F::kChunkBytes);
    const int whole[] = {0, pool_.threads()};
    std::span<const int> starts = pool_.node_starts();
    if (!has_stripe_per_half(weight_.num_matrices, panel_bytes, starts.size() - 1)) starts = whole;
    const int64_t stripes = starts.size() == 2 || is_gated_ ? 1 : 2;
    TaskRuns runs;
    for (size_t node = 0; node + 1 < starts.size(); ++node) {
      for (size_t i = 0; i < slabs_.size(); ++i) {
        const int64_t tasks = slabs_[i].tasks();
        for (int64_t stripe = 0; stripe < stripes; ++stripe) {
          const Range range(tasks, stripes, stripe);
          const auto start_of = [&](size_t node) {
            return range.begin + range.size() * starts[node] / starts.back();
          };
          runs.add(i, start_of(node), start_of(node + 1),
                   double(slabs_[i].rows() + kReadRows) / tasks);
        }
      }
    }
    runs.run(pool_, pool_.trace() ? slabs_.size() * (panel_bytes + scale_bytes_of(weight_)) : 0,
             [&](int64_t i, int64_t task, int thread) {
               slabs_[i].multiply(task, scratch_ + thread * thread_floats_);
             });
  }

 private:
  // Gives each slab its share of the tasks, whose number is a multiple of the threads.
  void split(int64_t out_panels) {
    const int64_t threads = pool_.streaming_threads(), count = slabs_.size();
    if (threads > 1 && count * out_panels < kMinPanelsPerThread * threads) {
      for (Slab<F>& slab : slabs_) slab.split_slices();
      return;
    }
    int64_t tasks = 0;
    for (const Slab<F>& slab : slabs_) tasks += slab.min_tasks();
    tasks = ceil_div(std::max({tasks, kMinTasks, kTasksPerThread * threads}), threads) * threads;
    for (Slab<F>& slab : slabs_) {
      slab.split_columns(ceil_div(tasks * (slab.rows() + kReadRows), rows_ + count * kReadRows));
    }
  }

  ThreadPool& pool_;
  const PitonWeight& weight_;
  const bool is_gated_;
  std::vector<Slab<F>> slabs_;
  int64_t rows_ = 0, thread_floats_ = 0;
  float* scratch_;
};

template <Format F>
void gemm_as(PitonRuntime& runtime, const PitonWeight& weight,
             std::span<const GemmProblem> problems, PitonGate gate) {
  const F format(weight, problems[0].x.dtype);
  const int64_t threads = runtime.pool.threads();
  const std::vector<GemmProblem> slabs = cut_into_slabs(problems, runtime.pool.streaming_threads());
  int64_t rows = 0;
  for (const GemmProblem& slab : slabs) rows += slab.rows;
  const int64_t row_bytes = format.planes * padded(weight.k) * sizeof(typename F::Element);
  const int64_t wave_rows = std::max(kSlabRows, threads * kWaveBytesPerThread / row_bytes);
  const int64_t waves = std::min<int64_t>(ceil_div(rows, wave_rows), slabs.size());
  for (int64_t index = 0; index < waves; ++index) {
    const Range range(slabs.size(), waves, index);
    const Wave<F> wave(runtime, format, weight, std::span(slabs).subspan(range.begin, range.size()),
                       gate);
    wave.gather();
    wave.multiply();
  }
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
  }
  gemm(runtime, weight, problems);
}

}  // namespace piton::PITON_ISA
