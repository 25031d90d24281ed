// DSA's indexer: scores each entry of a token's context, and keeps the top k.
//
// The scores are a GEMM with M = the indexer's heads, N = entries and K = its head size, followed
// by a ReLU and a weighted sum over M.
#include <numeric>

#include "kernels/functions.h"
#include "kernels/kernels.h"
#include "kernels/staging.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kSegment = 512;
constexpr int64_t kScoresPerThread = 512 << 10;

template <class T>
class Scorer {
 public:
  Scorer(const PitonIndexerTopk& args, float* memory)
      : args_(args),
        staging_{args.cache, false},
        num_heads_(args.query.num_heads),
        tiles_(ceil_div(num_heads_, kTileRows)),
        padded_head_size_(staging_.padded_key_size()),
        weights_(memory),
        queries_(reinterpret_cast<Operand<T>*>(memory + padded(num_heads_))),
        keys_(reinterpret_cast<T*>(memory + padded(num_heads_) + num_heads_ * padded_head_size_)) {}

  static int64_t floats(const PitonIndexerTopk& args) {
    const int64_t num_heads = args.query.num_heads;
    return padded(num_heads) + (num_heads + kPanel + kLanes) * padded(args.cache.key_head_size);
  }

  // Scores the token's entries from `begin` to `end`. It may write up to a panel beyond `end`.
  void score(int64_t token, int64_t begin, int64_t end, float* scores) const {
    gather(token);
    for (int64_t first = begin; first < end; first += kPanel) {
      const auto token_at = [&](int64_t nth) {
        const auto [block, offset] = locate_entry(args_.cache, args_.contexts, token, first + nth);
        return KVCacheEntry(args_.cache, block, 0, offset);
      };
      staging_.stage(token_at, end - first, keys_, nullptr, keys_ + kPanel * padded_head_size_);
      std::fill_n(scores + first, kPanel, 0.f);
      const CacheLocation next =
          locate_entry(args_.cache, args_.contexts, token, std::min(first + kPanel, end - 1));
      Prefetcher ahead(KVCacheEntry(args_.cache, next.block, 0, next.offset).address(kKeys),
                       ceil_div(PanelReader<T>::kStepBytes, tiles_ * passes_for(kTileRows)));
      for (int64_t tile = 0; tile < tiles_; ++tile) {
        const Range heads(num_heads_, tiles_, tile);
        for_each_pass(heads.size(), [&]<class Pass>() { add<Pass>(heads, scores + first, ahead); });
      }
    }
  }

 private:
  void gather(int64_t token) const {
    copy(Row(args_.weights, token), {weights_, PITON_FLOAT32, num_heads_});
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const Range heads(num_heads_, tiles_, tile);
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        gather_row(Row(args_.query, token, head), 0, padded_head_size_,
                   queries_ + heads.begin * padded_head_size_, heads.size(), head - heads.begin);
      }
    }
  }

  template <class Pass>
  [[gnu::noinline, gnu::flatten]] void add(Range heads, float* scores, Prefetcher& ahead) const {
    PanelReader<T> keys(keys_);
    Prefetcher prefetcher = ahead;
    Tile<T, Pass> tile;
    tile.clear();
    tile.multiply(queries_ + heads.begin * padded_head_size_, padded_head_size_ / kPanel, keys,
                  prefetcher);
    Pass::each([&](int head, int v) {
      const Floats weight = splat(weights_[heads.begin + head]);
      float* total = scores + v * kLanes;
      store(total, fma(max(tile.sums[head][v], Floats{}), weight, load(total)));
    });
    ahead = prefetcher;
  }

  const PitonIndexerTopk& args_;
  const Staging<T> staging_;
  const int64_t num_heads_, tiles_, padded_head_size_;
  float* const weights_;
  Operand<T>* const queries_;
  T* const keys_;
};

// Returns integers in the order of the scores. NaN has no order, and counts as minus infinity.
PITON_INLINE Ints ranks_of(Floats scores) {
  const Ints bits = Ints(max(scores + 0.f, splat(-kInfinity)));
  return bits < 0 ? bits ^ INT32_MAX : bits;
}

// Writes the indices of the `top_k` highest scores, of which the first win a tie. `ranks` has room
// for as many as the scores, padded.
void keep_topk(const float* scores, int64_t count, int32_t* ranks, int64_t top_k,
               int32_t* topk_indices) {
  if (count <= top_k) {
    std::iota(topk_indices, topk_indices + count, 0);
    std::fill(topk_indices + count, topk_indices + top_k, -1);
    return;
  }
  for (int64_t at = 0; at < count; at += kLanes) {
    write(ranks + at, lanes() < int32_t(count - at) ? ranks_of(load(scores + at)) : INT32_MIN);
  }
  // At least `top_k` reach `low`, and only `above_high` reach `high`.
  int64_t low = INT32_MIN + 1, high = INT32_MAX, above_high = 0;
  while (high - low > 1 && above_high < top_k) {
    const int32_t middle = std::midpoint(low, high);
    Ints reached{};
    for (int64_t at = 0; at < count; at += kLanes) reached -= read<Ints>(ranks + at) >= middle;
    if (sum_of(reached) > top_k) {
      low = middle;
    } else {
      high = middle;
      above_high = sum_of(reached);
    }
  }
  int64_t ties = top_k - above_high;
  for (int64_t at = 0, kept = 0; kept < top_k; ++at) {
    const bool is_tie = (ranks[at] == low) & (ties > 0);
    topk_indices[kept] = at;
    kept += (ranks[at] >= high) | is_tie;
    ties -= is_tie;
  }
}

template <class T>
void select_topk(PitonRuntime& runtime, const PitonIndexerTopk& args, int64_t num_tokens) {
  const int32_t* lengths = args.contexts.context_lens;
  const int64_t stride = padded(std::max(1, *std::max_element(lengths, lengths + num_tokens)));
  const int64_t wave =
      std::clamp<int64_t>(runtime.pool.threads() * kScoresPerThread / stride, 1, num_tokens);
  const int64_t segments = ceil_div(stride, kSegment);
  const int64_t thread_floats = std::max(Scorer<T>::floats(args), stride);
  float* scores =
      runtime.scratch.take<float>(wave * stride + runtime.pool.threads() * thread_floats);
  const auto memory_of = [&](int thread) {
    return scores + wave * stride + thread * thread_floats;
  };

  for (int64_t first = 0; first < num_tokens; first += wave) {
    const int64_t count = std::min(wave, num_tokens - first);
    runtime.pool.run(count * segments, [&](int64_t task, int thread) {
      const int64_t nth = task / segments, begin = task % segments * kSegment;
      const int64_t length = lengths[first + nth], end = std::min(length, begin + kSegment);
      if (length <= args.top_k || begin >= end) return;
      Scorer<T>(args, memory_of(thread)).score(first + nth, begin, end, scores + nth * stride);
    });
    runtime.pool.run(count, [&](int64_t nth, int thread) {
      keep_topk(scores + nth * stride, lengths[first + nth],
                reinterpret_cast<int32_t*>(memory_of(thread)), args.top_k,
                args.topk_indices + (first + nth) * args.top_k);
    });
  }
}

}  // namespace

void indexer_topk(PitonRuntime& runtime, const PitonIndexerTopk& args, int64_t num_tokens) {
  with_dtype(args.cache.dtype, [&]<class T>() {
    if (args.cache.layout == PITON_KV_ROWS)
      return select_topk<Staged<T>>(runtime, args, num_tokens);
    select_topk<Operand<T>>(runtime, args, num_tokens);
  });
}

}  // namespace piton::PITON_ISA
