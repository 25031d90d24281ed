// LoRA: each row goes down to its adapter's rank and up again. Neighbours with the same adapter
// share their reads of it, and each sum is the same chain with or without them.
#include <vector>

#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

constexpr int kBundleRows = 4, kSums = 8;
constexpr int64_t kTaskColumns = 384;

struct Bundle {
  int64_t first_row, rows, adapter, rank;
};

template <class T>
class LowRank {
 public:
  LowRank(PitonRuntime& runtime, const PitonLowRank& args, int64_t rows)
      : runtime_(runtime),
        args_(args),
        most_(args.up.heads),
        narrow_(runtime.scratch.take<float>(rows * args.parts * most_)) {
    for (int64_t row = 0; row < rows; row += bundles_.back().rows) {
      const int32_t* own = args.adapters + row;
      const bool whole =
          row + kBundleRows <= rows && std::count(own, own + kBundleRows, *own) == kBundleRows;
      bundles_.push_back({row, whole ? kBundleRows : 1, *own, *own < 0 ? 0 : args.ranks[*own]});
    }
    for (int64_t part = 0; part < args.parts; ++part) {
      for (int64_t at = args.bounds[part]; at < args.bounds[part + 1]; at += kTaskColumns) {
        pieces_.push_back({part, at, std::min(kTaskColumns, args.bounds[part + 1] - at)});
      }
    }
  }

  void run() const {
    const int64_t steps = most_ / kSums;
    for_each_bundle(args_.parts * steps, [&]<int kRows>(const Bundle& bundle, int64_t task) {
      const int64_t first = task % steps * kSums;
      for (int64_t at = first; at < std::min(first + kSums, bundle.rank); at += kSums / kRows) {
        go_down<kRows>(bundle, task / steps, at);
      }
    });
    for_each_bundle(pieces_.size(), [&]<int kRows>(const Bundle& bundle, int64_t task) {
      go_up<kRows>(bundle, pieces_[task]);
    });
  }

 private:
  struct Piece {
    int64_t part, first, width;
  };

  template <class Body>
  void for_each_bundle(int64_t tasks, const Body& body) const {
    runtime_.pool.run(bundles_.size() * tasks, [&](int64_t task, int) {
      const Bundle& bundle = bundles_[task / tasks];
      if (bundle.rows == 1) return body.template operator()<1>(bundle, task % tasks);
      body.template operator()<kBundleRows>(bundle, task % tasks);
    });
  }

  float* narrow_of(int64_t row, int64_t part) const {
    return narrow_ + (row * args_.parts + part) * most_;
  }

  template <int kRows>
  [[gnu::flatten]] void go_down(const Bundle& bundle, int64_t part, int64_t first) const {
    constexpr int kRanks = kSums / kRows;
    const PitonTensor x = starting_at(args_.x, bundle.first_row);
    const PitonTensor down = starting_at(args_.down, bundle.adapter, part * most_ + first);
    Floats sums[kRanks][kRows] = {};
    const auto add = [&](const auto& read) {
      Floats own[kRows];
      PITON_UNROLL for (int row = 0; row < kRows; ++row) own[row] = read(x, row * x.row_stride);
      PITON_UNROLL for (int r = 0; r < kRanks; ++r) {
        const Floats weights = read(down, r * down.head_stride);
        PITON_UNROLL for (int row = 0; row < kRows; ++row) {
          sums[r][row] = fma(own[row], weights, sums[r][row]);
        }
      }
    };
    int64_t at = 0;
    for (; at + kLanes <= x.width; at += kLanes) {
      add([&](const PitonTensor& from, int64_t start) { return load(data_of(from) + start + at); });
    }
    if (at < x.width) {
      add([&](const PitonTensor& from, int64_t start) {
        return Row(data_of(from) + start, from.type, from.width).load(at);
      });
    }
    PITON_UNROLL for (int row = 0; row < kRows; ++row) {
      float* narrow = narrow_of(bundle.first_row + row, part) + first;
      PITON_UNROLL for (int r = 0; r < kRanks; ++r) narrow[r] = sum_of(sums[r][row]);
    }
  }

  template <int kRows>
  [[gnu::flatten]] void go_up(const Bundle& bundle, const Piece& piece) const {
    constexpr int kVectors = kSums / kRows;
    const auto own = [&](const PitonTensor& tensor, int64_t row, int64_t head = 0) {
      return Row(tensor, row, head).part(piece.first, piece.width);
    };
    const float* narrow = narrow_of(bundle.first_row, piece.part);
    const int64_t stride = args_.parts * most_;
    // A row on its own finds them in memory, in too many short runs for the CPU to foresee.
    for (int64_t r = 0; kRows == 1 && r < bundle.rank; ++r) {
      const auto* up = static_cast<const T*>(own(args_.up, bundle.adapter, r).data);
      for (int64_t at = 0; at < piece.width; at += 64 / sizeof(T)) __builtin_prefetch(up + at);
    }
    for (int64_t at = 0; at < piece.width; at += kVectors * kLanes) {
      Floats sums[kVectors][kRows] = {};
      for (int64_t r = 0; r < bundle.rank; ++r) {
        const Row up = own(args_.up, bundle.adapter, r).template of<T>();
        PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Floats weights = up.load(at + v * kLanes);
          PITON_UNROLL for (int row = 0; row < kRows; ++row) {
            sums[v][row] = fma(splat(narrow[row * stride + r]), weights, sums[v][row]);
          }
        }
      }
      PITON_UNROLL for (int row = 0; row < kRows; ++row) {
        const Row out = own(args_.out, bundle.first_row + row);
        const Row base = own(args_.base, bundle.first_row + row);
        PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
          out.store(at + v * kLanes, base.load(at + v * kLanes) + sums[v][row]);
        }
      }
    }
  }

  static T* data_of(const PitonTensor& tensor) { return static_cast<T*>(tensor.data); }

  PitonRuntime& runtime_;
  const PitonLowRank& args_;
  const int64_t most_;
  float* const narrow_;  // [rows, parts, most]
  std::vector<Bundle> bundles_;
  std::vector<Piece> pieces_;
};

}  // namespace

void low_rank(PitonRuntime& runtime, const PitonLowRank& args, int64_t rows) {
  with_type(args.x.type, [&]<class T>() { LowRank<T>(runtime, args, rows).run(); });
}

}  // namespace piton::PITON_ISA
