// LoRA: out [M, N] = base + (x [M, K] A^T) B, with each token's own adapter.
//
// The shrink takes x to [M, num_slices, rank] in float32, and the expand takes that to N.
// Neighboring tokens with the same adapter are bundled to share their reads of it. Each sum is the
// same chain of additions in a bundle or alone.
#include <vector>

#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

constexpr int kBundleRows = 4, kAccumulators = 8;
constexpr int64_t kTaskColumns = 384;

struct Bundle {
  int64_t first_row, rows, adapter, rank;
};

template <class T>
class Lora {
 public:
  Lora(PitonRuntime& runtime, const PitonLora& args, int64_t num_tokens)
      : runtime_(runtime),
        args_(args),
        max_rank_(args.lora_b.num_heads),
        shrunk_(runtime.scratch.take<float>(num_tokens * args.num_slices * max_rank_)) {
    for (int64_t row = 0; row < num_tokens; row += bundles_.back().rows) {
      const int32_t* adapter = args.lora_indices + row;
      const bool is_full = row + kBundleRows <= num_tokens &&
                           std::count(adapter, adapter + kBundleRows, *adapter) == kBundleRows;
      bundles_.push_back(
          {row, is_full ? kBundleRows : 1, *adapter, *adapter < 0 ? 0 : args.lora_ranks[*adapter]});
    }
    for (int64_t slice = 0; slice < args.num_slices; ++slice) {
      for (int64_t at = args.slice_bounds[slice]; at < args.slice_bounds[slice + 1];
           at += kTaskColumns) {
        column_blocks_.push_back(
            {slice, at, std::min(kTaskColumns, args.slice_bounds[slice + 1] - at)});
      }
    }
  }

  void run() const {
    const int64_t steps = max_rank_ / kAccumulators;
    for_each_bundle(args_.num_slices * steps, [&]<int kRows>(const Bundle& bundle, int64_t task) {
      const int64_t first = task % steps * kAccumulators;
      for (int64_t at = first; at < std::min(first + kAccumulators, bundle.rank);
           at += kAccumulators / kRows) {
        shrink<kRows>(bundle, task / steps, at);
      }
    });
    for_each_bundle(column_blocks_.size(), [&]<int kRows>(const Bundle& bundle, int64_t task) {
      expand<kRows>(bundle, column_blocks_[task]);
    });
  }

 private:
  struct ColumnBlock {
    int64_t slice, first, width;
  };

  template <class Body>
  void for_each_bundle(int64_t tasks, const Body& body) const {
    runtime_.pool.run(bundles_.size() * tasks, [&](int64_t task, int) {
      const Bundle& bundle = bundles_[task / tasks];
      if (bundle.rows == 1) return body.template operator()<1>(bundle, task % tasks);
      body.template operator()<kBundleRows>(bundle, task % tasks);
    });
  }

  float* shrunk_of(int64_t row, int64_t slice) const {
    return shrunk_ + (row * args_.num_slices + slice) * max_rank_;
  }

  template <int kRows>
  [[gnu::flatten]] void shrink(const Bundle& bundle, int64_t slice, int64_t first) const {
    constexpr int kRanks = kAccumulators / kRows;
    const PitonTensor x = starting_at(args_.x, bundle.first_row);
    const PitonTensor lora_a = starting_at(args_.lora_a, bundle.adapter, slice * max_rank_ + first);
    Floats sums[kRanks][kRows] = {};
    const auto add = [&](const auto& read) {
      Floats inputs[kRows];
      PITON_UNROLL for (int row = 0; row < kRows; ++row) inputs[row] = read(x, row * x.row_stride);
      PITON_UNROLL for (int r = 0; r < kRanks; ++r) {
        const Floats weights = read(lora_a, r * lora_a.head_stride);
        PITON_UNROLL for (int row = 0; row < kRows; ++row) {
          sums[r][row] = fma(inputs[row], weights, sums[r][row]);
        }
      }
    };
    int64_t at = 0;
    for (; at + kLanes <= x.width; at += kLanes) {
      add([&](const PitonTensor& from, int64_t start) { return load(data_of(from) + start + at); });
    }
    if (at < x.width) {
      add([&](const PitonTensor& from, int64_t start) {
        return Row(data_of(from) + start, from.dtype, from.width).load(at);
      });
    }
    PITON_UNROLL for (int row = 0; row < kRows; ++row) {
      float* shrunk = shrunk_of(bundle.first_row + row, slice) + first;
      PITON_UNROLL for (int r = 0; r < kRanks; ++r) shrunk[r] = sum_of(sums[r][row]);
    }
  }

  template <int kRows>
  [[gnu::flatten]] void expand(const Bundle& bundle, const ColumnBlock& block) const {
    constexpr int kVectors = kAccumulators / kRows;
    const auto block_of = [&](const PitonTensor& tensor, int64_t row, int64_t head = 0) {
      return Row(tensor, row, head).part(block.first, block.width);
    };
    const float* shrunk = shrunk_of(bundle.first_row, block.slice);
    const int64_t stride = args_.num_slices * max_rank_;
    // For a single token B comes from DRAM, in runs too short for the hardware prefetcher.
    for (int64_t r = 0; kRows == 1 && r < bundle.rank; ++r) {
      const auto* lora_b = static_cast<const T*>(block_of(args_.lora_b, bundle.adapter, r).data);
      for (int64_t at = 0; at < block.width; at += 64 / sizeof(T)) __builtin_prefetch(lora_b + at);
    }
    for (int64_t at = 0; at < block.width; at += kVectors * kLanes) {
      Floats sums[kVectors][kRows] = {};
      for (int64_t r = 0; r < bundle.rank; ++r) {
        const Row lora_b = block_of(args_.lora_b, bundle.adapter, r).template of<T>();
        PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats weights = lora_b.load(at + v * kLanes);
          PITON_UNROLL for (int row = 0; row < kRows; ++row) {
            sums[v][row] = fma(splat(shrunk[row * stride + r]), weights, sums[v][row]);
          }
        }
      }
      PITON_UNROLL for (int row = 0; row < kRows; ++row) {
        const Row out = block_of(args_.out, bundle.first_row + row);
        const Row base = block_of(args_.base, bundle.first_row + row);
        PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
          out.store(at + v * kLanes, base.load(at + v * kLanes) + sums[v][row]);
        }
      }
    }
  }

  static T* data_of(const PitonTensor& tensor) { return static_cast<T*>(tensor.data); }

  PitonRuntime& runtime_;
  const PitonLora& args_;
  const int64_t max_rank_;
  float* const shrunk_;  // [num_tokens, num_slices, max_rank]
  std::vector<Bundle> bundles_;
  std::vector<ColumnBlock> column_blocks_;
};

}  // namespace

void apply_lora(PitonRuntime& runtime, const PitonLora& args, int64_t num_tokens) {
  with_dtype(args.x.dtype, [&]<class T>() { Lora<T>(runtime, args, num_tokens).run(); });
}

}  // namespace piton::PITON_ISA
