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
#include "runtime/task_runs.h"

namespace piton::PITON_ISA {
namespace {

constexpr int kMaxStripVectors = 4;

// The sums along the key are two chains, of its even and its odd elements. A narrow strip would
// otherwise wait for each multiply-add.
template <int kStripVectors>
class Recurrence {
 public:
  static constexpr int kStrip = kStripVectors * kLanes;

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
    for (int64_t i = 0; i < key_size_ + key_size_ % 2; ++i) {
      const Row cached = source < 0 || i == key_size_ ? kZeros : row_of(source, i);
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
  using Strip = Floats[kStripVectors];

  template <class Body>
  PITON_INLINE static void each_vector(const Body& body) {
    PITON_UNROLL for (int v = 0; v < kStripVectors; ++v) body(v);
  }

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

  [[gnu::flatten]] void advance(int64_t token) const {
    const int64_t key_head = head_ / (args_.value.num_heads / args_.key.num_heads);
    // The tokens' rows are too far apart for the hardware's prefetcher.
    for (const PitonTensor* keys : {&args_.key, &args_.query}) {
      Row(*keys, token, key_head).prefetch(2 * keys->row_stride);
    }
    for (const PitonTensor* values : {&args_.value, &args_.out}) {
      Row(*values, token, head_).part(first_, kStrip).prefetch(2 * values->row_stride);
    }
    copy(Row(args_.key, token, key_head), {key_, PITON_FLOAT32, padded(key_size_)});
    copy(Row(args_.query, token, key_head), {query_, PITON_FLOAT32, padded(key_size_)});
    const Floats decay = splat(start_decay(Row(args_.log_decay, token, head_)));
    const float beta = args_.beta.data ? Row(args_.beta, token).element(head_) : 1;
    const float *const key = key_, *const query = query_;
    Strip* const state = state_;

    Strip recalled[2] = {}, update, result[2] = {};
    const auto along_key = [&](const auto& body) {
      for (int64_t i = 0; i < key_size_; i += 2) {
        PITON_UNROLL for (int chain = 0; chain < 2; ++chain) body(i + chain, chain);
      }
    };
    if (args_.delta_rule) {
      along_key([&](int64_t i, int chain) {
        each_vector([&](int v) {
          recalled[chain][v] = fma(state[i][v], splat(key[i]), recalled[chain][v]);
        });
      });
    }
    const Row value(args_.value, token, head_), out(args_.out, token, head_);
    each_vector([&](int v) {
      update[v] =
          (value.load(first_ + v * kLanes) - (recalled[0][v] + recalled[1][v]) * decay) * beta;
    });
    along_key([&](int64_t i, int chain) {
      const Floats key_i = splat(key[i]), query_i = splat(query[i]);
      each_vector([&](int v) {
        const Floats updated = state[i][v] = fma(update[v], key_i, state[i][v] * decay);
        result[chain][v] = fma(updated, query_i, result[chain][v]);
      });
    });
    each_vector([&](int v) {
      out.store(first_ + v * kLanes, (result[0][v] + result[1][v]) * args_.scale);
    });
  }

  const PitonSsmScan& args_;
  const int64_t head_, first_, key_size_;
  float *const key_, *const query_, *const decays_;
  Strip* const state_;
};

// Runs on the widest strips that give every thread a task.
template <int kStripVectors>
void scan(PitonRuntime& runtime, const PitonSsmScan& args, int64_t num_reqs) {
  using Strip = Recurrence<kStripVectors>;
  const int64_t num_heads = args.value.num_heads, threads = runtime.pool.threads();
  const int64_t strips = ceil_div(args.value.width, Strip::kStrip);
  if constexpr (kStripVectors > 1) {
    if (num_heads * num_reqs * strips < threads)
      return scan<kStripVectors / 2>(runtime, args, num_reqs);
  }
  const int32_t* starts = args.batch.query_start_loc;
  TaskRuns runs;
  for (int64_t request = 0; request < num_reqs; ++request) {
    // Reading and writing the state take as long as a few tokens.
    const int64_t query_len = starts[request + 1] - starts[request];
    if (query_len > 0) runs.add(request, 0, num_heads * strips, query_len + 4);
  }
  const int64_t floats = Strip::floats(args.key.width);
  float* scratch = runtime.scratch.take<float>(threads * floats);
  const int64_t state_bytes =
      num_heads * args.key.width * args.value.width * size_of(args.state_cache.blocks.dtype);
  runs.run(runtime.pool, 2 * num_reqs * state_bytes,
           [&](int64_t request, int64_t task, int thread) {
             Strip(args, task / strips, task % strips * Strip::kStrip, scratch + thread * floats)
                 .run(starts[request], starts[request + 1]);
           });
}

}  // namespace

void ssm_scan(PitonRuntime& runtime, const PitonSsmScan& args, int64_t num_tokens) {
  int64_t num_reqs = 0;
  while (args.batch.query_start_loc[num_reqs] < num_tokens) ++num_reqs;
  scan<kMaxStripVectors>(runtime, args, num_reqs);
}

}  // namespace piton::PITON_ISA
