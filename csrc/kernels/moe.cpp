// A layer of routed experts.
//
// The choices are sorted by expert, and go through both projections in waves that are small enough
// to stay in cache between them. A row's experts are so added in the order of their numbers,
// whatever else is in the batch.
#include <numeric>
#include <vector>

#include "kernels/gemm.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kWaveChoices = 2 * kSlabRows;
constexpr int64_t kMostSums = 8 << 20;
constexpr int64_t kTaskColumns = 256;

class Experts {
 public:
  Experts(PitonRuntime& runtime, const PitonExperts& args, Share rows)
      : runtime_(runtime), args_(args), rows_(rows), width_(padded(args.out.width)) {
    sort_choices();
    const int64_t wave = std::min<int64_t>(kWaveChoices, picks_.size());
    float* memory =
        runtime.staging.take<float>((rows.size() + wave) * width_ + wave * args.down.depth);
    sums_ = memory;
    results_ = rows_at(memory + rows.size() * width_, PITON_FLOAT32, 1, width_);
    hidden_ = rows_at(memory + (rows.size() + wave) * width_, args.x.type, 1, args.down.depth);
  }

  void run() {
    for_each_part([&](int64_t row, int64_t at) { store(sum_of_row(row) + at, Floats{}); });
    for (int64_t expert = 0; expert < args_.down.matrices; ++expert) {
      const int64_t count = starts_[expert + 1] - starts_[expert];
      const int64_t slabs = ceil_div(count, kSlabRows);
      for (int64_t slab = 0; slab < slabs; ++slab) enlist(expert, Share(count, slabs, slab).size());
    }
    if (enlisted_ > 0) run_wave();
    for_each_part([&](int64_t row, int64_t at) {
      Row(args_.out, row).store(at, load(sum_of_row(row) + at));
    });
  }

 private:
  void sort_choices() {
    const int64_t first = rows_.begin * args_.top_k, end = rows_.end * args_.top_k;
    starts_.assign(args_.down.matrices + 1, 0);
    for (int64_t i = first; i < end; ++i) starts_[args_.experts[i] + 1] += args_.experts[i] >= 0;
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    picks_.resize(starts_.back());
    shares_.resize(starts_.back());
    std::vector<int32_t> next = starts_;
    for (int64_t i = first; i < end; ++i) {
      if (args_.experts[i] < 0) continue;
      const int32_t place = next[args_.experts[i]]++;
      picks_[place] = i / args_.top_k;
      shares_[place] = args_.shares[i];
    }
  }

  // Adds the next `count` choices, all of one expert, to the wave.
  void enlist(int64_t expert, int64_t count) {
    if (enlisted_ + count > kWaveChoices) run_wave();
    const PitonTensor hidden = starting_at(hidden_, enlisted_);
    ups_.push_back({expert, count, hidden, args_.x, starting_at(args_.gate_up_bias, expert),
                    picks_.data() + done_ + enlisted_});
    downs_.push_back({expert, count, starting_at(results_, enlisted_), hidden,
                      starting_at(args_.down_bias, expert)});
    enlisted_ += count;
  }

  void run_wave() {
    multiply(runtime_, args_.gate_up, ups_, args_.gate);
    multiply(runtime_, args_.down, downs_);
    const int64_t tasks = enlisted_ < 16 ? 1 : ceil_div(width_, kTaskColumns);
    runtime_.pool.run(tasks, [&](int64_t task, int) {
      const Share panels(width_ / kPanel, tasks, task);
      for (int64_t i = 0; i < enlisted_; ++i) {
        const float* result = static_cast<float*>(results_.data) + i * width_;
        float* sum = sum_of_row(picks_[done_ + i]);
        const Floats share = splat(shares_[done_ + i]);
        for (int64_t at = panels.begin * kPanel; at < panels.end * kPanel; at += kLanes) {
          store(sum + at, fma(load(result + at), share, load(sum + at)));
        }
      }
    });
    done_ += std::exchange(enlisted_, 0);
    ups_.clear();
    downs_.clear();
  }

  float* sum_of_row(int64_t row) const { return sums_ + (row - rows_.begin) * width_; }

  // Calls body(row, column) for each vector of the sums.
  void for_each_part(const auto& body) const {
    for_each_head(runtime_, args_.out, rows_.size(), [&](int64_t row, int64_t) {
      for (int64_t at = 0; at < width_; at += kLanes) body(rows_.begin + row, at);
    });
  }

  PitonRuntime& runtime_;
  const PitonExperts& args_;
  const Share rows_;
  const int64_t width_;
  std::vector<int32_t> starts_, picks_;
  std::vector<float> shares_;

  float* sums_;
  PitonTensor hidden_, results_;
  std::vector<Product> ups_, downs_;
  int64_t done_ = 0, enlisted_ = 0;
};

}  // namespace

void experts(PitonRuntime& runtime, const PitonExperts& args, int64_t rows) {
  const int64_t parts = std::min(rows, ceil_div(rows * args.out.width, kMostSums));
  for (int64_t part = 0; part < parts; ++part) Experts(runtime, args, {rows, parts, part}).run();
}

}  // namespace piton::PITON_ISA
