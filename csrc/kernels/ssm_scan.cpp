// The recurrence of gated delta nets, Mamba 2 and linear attention.
//
// The columns of a state do not meet. So a task takes a strip of one head's state down a request's
// rows, in float32 and in the nearest cache. Rows go one by one, which gives the same bits however
// a sequence is cut into steps, if the states are kept in float32 too.
#include <cmath>

#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

constexpr int kStripVectors = 4, kStrip = kStripVectors * kLanes;
using Strip = Floats[kStripVectors];

template <class Body>
PITON_INLINE void each_vector(const Body& body) {
  PITON_UNROLL for (int v = 0; v < kStripVectors; ++v) body(v);
}

class Recurrence {
 public:
  Recurrence(const PitonRecur& args, int64_t head, int64_t first_column, float* memory)
      : args_(args),
        head_(head),
        first_(first_column),
        depth_(args.key.width),
        key_(memory),
        query_(key_ + padded(depth_)),
        state_(reinterpret_cast<Strip*>(query_ + padded(depth_))) {}

  static int64_t floats(int64_t depth) { return (2 + kStrip) * padded(depth); }

  void run(int64_t begin, int64_t end) const {
    const int64_t source = args_.states.sources[begin];
    for (int64_t i = 0; i < depth_; ++i) {
      const Row kept = source < 0 ? kZeros : row_of(source, i);
      each_vector([&](int v) { state_[i][v] = kept.load(first_ + v * kLanes); });
    }
    for (int64_t row = begin; row < end; ++row) {
      advance(row);
      const int64_t target = args_.states.targets[row];
      for (int64_t i = 0; target >= 0 && i < depth_; ++i) {
        const Row kept = row_of(target, i);
        each_vector([&](int v) { kept.store(first_ + v * kLanes, state_[i][v]); });
      }
    }
  }

 private:
  Row row_of(int64_t block, int64_t i) const {
    const int64_t width = args_.value.width;
    return Row(args_.states.blocks, block).part((head_ * depth_ + i) * width, width);
  }

  void advance(int64_t row) const {
    const int64_t key_head = head_ / (args_.value.heads / args_.key.heads);
    copy(Row(args_.key, row, key_head), {key_, PITON_FLOAT32, padded(depth_)});
    copy(Row(args_.query, row, key_head), {query_, PITON_FLOAT32, padded(depth_)});
    const Floats kept = splat(std::exp(Row(args_.decays, row).element(head_)));
    const float strength = args_.strengths.data ? Row(args_.strengths, row).element(head_) : 1;
    const float *const key = key_, *const query = query_;
    Strip* const state = state_;

    Strip recalled{}, update, result{};
    for (int64_t i = 0; args_.corrects && i < depth_; ++i) {
      each_vector([&](int v) { recalled[v] = fma(state[i][v], splat(key[i]), recalled[v]); });
    }
    const Row value(args_.value, row, head_), out(args_.out, row, head_);
    each_vector([&](int v) {
      update[v] = (value.load(first_ + v * kLanes) - recalled[v] * kept) * strength;
    });
    for (int64_t i = 0; i < depth_; ++i) {
      const Floats own_key = splat(key[i]), own_query = splat(query[i]);
      each_vector([&](int v) {
        state[i][v] = fma(update[v], own_key, state[i][v] * kept);
        result[v] = fma(state[i][v], own_query, result[v]);
      });
    }
    each_vector([&](int v) { out.store(first_ + v * kLanes, result[v] * args_.scale); });
  }

  const PitonRecur& args_;
  const int64_t head_, first_, depth_;
  float *const key_, *const query_;
  Strip* const state_;
};

}  // namespace

void ssm_scan(PitonRuntime& runtime, const PitonRecur& args, int64_t rows) {
  const int32_t* starts = args.batch.query_starts;
  int64_t requests = 0;
  while (starts[requests] < rows) ++requests;
  const int64_t heads = args.value.heads, floats = Recurrence::floats(args.key.width);
  float* scratch = runtime.scratch.take<float>(runtime.pool.threads() * floats);
  runtime.pool.run(heads * requests, [&](int64_t task, int thread) {
    const int32_t* own = starts + task % requests;
    for (int64_t column = 0; own[0] < own[1] && column < args.value.width; column += kStrip) {
      Recurrence(args, task / requests, column, scratch + thread * floats).run(own[0], own[1]);
    }
  });
}

}  // namespace piton::PITON_ISA
