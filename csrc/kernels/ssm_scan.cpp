// The SSM scan of gated delta nets, Mamba 2 and linear attention. Each head has an SSM state [key
// head size, value head size].
//
// A state's columns are independent. So a task takes a strip of one head's state through a
// request's tokens, in float32 and in the L1 cache. Tokens go one by one, which gives the same bits
// however a sequence is chunked, provided that the state cache is float32 too.
#include <cmath>

#include "kernels/functions.h"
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
  Recurrence(const PitonSsmScan& args, int64_t head, int64_t first_column, float* memory)
      : args_(args),
        head_(head),
        first_(first_column),
        key_size_(args.key.width),
        key_(memory),
        query_(key_ + padded(key_size_)),
        decays_(query_ + padded(key_size_)),
        state_(reinterpret_cast<Strip*>(decays_ + padded(key_size_))) {}

  static int64_t floats(int64_t key_size) { return (3 + kStrip) * padded(key_size); }

  void run(int64_t begin, int64_t end) const {
    const int64_t source = args_.state_cache.src_blocks[begin];
    for (int64_t i = 0; i < key_size_; ++i) {
      const Row cached = source < 0 ? kZeros : row_of(source, i);
      each_vector([&](int v) { state_[i][v] = cached.load(first_ + v * kLanes); });
    }
    for (int64_t token = begin; token < end; ++token) {
      advance(token);
      const int64_t target = args_.state_cache.dst_blocks[token];
      for (int64_t i = 0; target >= 0 && i < key_size_; ++i) {
        const Row cached = row_of(target, i);
        each_vector([&](int v) { cached.store(first_ + v * kLanes, state_[i][v]); });
      }
    }
  }

 private:
  Row row_of(int64_t block, int64_t i) const {
    const int64_t width = args_.value.width;
    return Row(args_.state_cache.blocks, block).part((head_ * key_size_ + i) * width, width);
  }

  // Returns the factor by which the whole state is yet to decay. If each row of the state has a
  // decay of its own, applies those at once.
  float start_decay(Row log_decay) const {
    if (log_decay.width == 1) return std::exp(log_decay.element(0));
    for (int64_t i = 0; i < key_size_; i += kLanes) store(decays_ + i, exp(log_decay.load(i)));
    for (int64_t i = 0; i < key_size_; ++i) each_vector([&](int v) { state_[i][v] *= decays_[i]; });
    return 1;
  }

  void advance(int64_t token) const {
    const int64_t key_head = head_ / (args_.value.num_heads / args_.key.num_heads);
    copy(Row(args_.key, token, key_head), {key_, PITON_FLOAT32, padded(key_size_)});
    copy(Row(args_.query, token, key_head), {query_, PITON_FLOAT32, padded(key_size_)});
    const Floats decay = splat(start_decay(Row(args_.log_decay, token, head_)));
    const float beta = args_.beta.data ? Row(args_.beta, token).element(head_) : 1;
    const float *const key = key_, *const query = query_;
    Strip* const state = state_;

    Strip recalled{}, update, result{};
    for (int64_t i = 0; args_.delta_rule && i < key_size_; ++i) {
      each_vector([&](int v) { recalled[v] = fma(state[i][v], splat(key[i]), recalled[v]); });
    }
    const Row value(args_.value, token, head_), out(args_.out, token, head_);
    each_vector(
        [&](int v) { update[v] = (value.load(first_ + v * kLanes) - recalled[v] * decay) * beta; });
    for (int64_t i = 0; i < key_size_; ++i) {
      const Floats key_i = splat(key[i]), query_i = splat(query[i]);
      each_vector([&](int v) {
        state[i][v] = fma(update[v], key_i, state[i][v] * decay);
        result[v] = fma(state[i][v], query_i, result[v]);
      });
    }
    each_vector([&](int v) { out.store(first_ + v * kLanes, result[v] * args_.scale); });
  }

  const PitonSsmScan& args_;
  const int64_t head_, first_, key_size_;
  float *const key_, *const query_, *const decays_;
  Strip* const state_;
};

}  // namespace

void ssm_scan(PitonRuntime& runtime, const PitonSsmScan& args, int64_t num_tokens) {
  const int32_t* starts = args.batch.query_start_loc;
  int64_t num_reqs = 0;
  while (starts[num_reqs] < num_tokens) ++num_reqs;
  const int64_t num_heads = args.value.num_heads, floats = Recurrence::floats(args.key.width);
  float* scratch = runtime.scratch.take<float>(runtime.pool.threads() * floats);
  runtime.pool.run(num_heads * num_reqs, [&](int64_t task, int thread) {
    const int32_t* bounds = starts + task % num_reqs;
    for (int64_t column = 0; bounds[0] < bounds[1] && column < args.value.width; column += kStrip) {
      Recurrence(args, task / num_reqs, column, scratch + thread * floats)
          .run(bounds[0], bounds[1]);
    }
  });
}

}  // namespace piton::PITON_ISA
