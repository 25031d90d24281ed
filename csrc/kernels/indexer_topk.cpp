// The indexer of sparse attention: scores each row's entries, and keeps the best.
#include <numeric>

#include "kernels/functions.h"
#include "kernels/kernels.h"
#include "kernels/staging.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kSegment = 512;
constexpr int64_t kMostScores = 1 << 20;

template <class T>
class Scorer {
 public:
  Scorer(const PitonChooseKeys& args, float* memory)
      : args_(args),
        staging_{args.cache, false},
        heads_(args.query.heads),
        tiles_(ceil_div(heads_, kTileRows)),
        depth_(staging_.key_depth()),
        weights_(memory),
        queries_(reinterpret_cast<Operand<T>*>(memory + padded(heads_))),
        keys_(reinterpret_cast<T*>(memory + padded(heads_) + heads_ * depth_)) {}

  static int64_t floats(const PitonChooseKeys& args) {
    const int64_t heads = args.query.heads;
    return padded(heads) + (heads + kPanel + kLanes) * padded(args.cache.key_width);
  }

  // Of the row's entries from `begin` to `end`, and up to a whole panel beyond.
  void score(int64_t row, int64_t begin, int64_t end, float* scores) const {
    gather(row);
    for (int64_t first = begin; first < end; first += kPanel) {
      const auto token_at = [&](int64_t nth) {
        const auto [block, offset] = place_of(args_.cache, args_.entries, row, first + nth);
        return CachedToken(args_.cache, block, 0, offset);
      };
      staging_.stage(token_at, end - first, keys_, nullptr, keys_ + kPanel * depth_);
      std::fill_n(scores + first, kPanel, 0.f);
      const Place next =
          place_of(args_.cache, args_.entries, row, std::min(first + kPanel, end - 1));
      Prefetcher ahead(CachedToken(args_.cache, next.block, 0, next.offset).address(kKeys),
                       ceil_div(PanelReader<T>::kStepBytes, tiles_ * passes_for(kTileRows)));
      for (int64_t tile = 0; tile < tiles_; ++tile) {
        const Share heads(heads_, tiles_, tile);
        for_each_pass(heads.size(), [&]<class Pass>() { add<Pass>(heads, scores + first, ahead); });
      }
    }
  }

 private:
  void gather(int64_t row) const {
    copy(Row(args_.weights, row), {weights_, PITON_FLOAT32, heads_});
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const Share heads(heads_, tiles_, tile);
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        gather_row(Row(args_.query, row, head), 0, depth_, queries_ + heads.begin * depth_,
                   heads.size(), head - heads.begin);
      }
    }
  }

  template <class Pass>
  [[gnu::noinline, gnu::flatten]] void add(Share heads, float* scores, Prefetcher& ahead) const {
    PanelReader<T> keys(keys_);
    Prefetcher own = ahead;
    Tile<T, Pass> tile;
    tile.clear();
    tile.multiply(queries_ + heads.begin * depth_, depth_ / kPanel, keys, own);
    Pass::each([&](int head, int v) {
      const Floats weight = splat(weights_[heads.begin + head]);
      float* total = scores + v * kLanes;
      store(total, fma(max(tile.sums[head][v], Floats{}), weight, load(total)));
    });
    ahead = own;
  }

  const PitonChooseKeys& args_;
  const Staging<T> staging_;
  const int64_t heads_, tiles_, depth_;
  float* const weights_;
  Operand<T>* const queries_;
  T* const keys_;
};

// `ranked` has room for a copy of the scores.
void keep_best(float* scores, int64_t count, float* ranked, int64_t top_k, int32_t* chosen) {
  if (count <= top_k) {
    std::iota(chosen, chosen + count, 0);
    std::fill(chosen + count, chosen + top_k, -1);
    return;
  }
  for (int64_t at = 0; at < count; at += kLanes) {
    const Floats score = max(load(scores + at), splat(-kInfinity));  // Not NaN, which has no order.
    store(scores + at, score);
    store(ranked + at, score);
  }
  std::nth_element(ranked, ranked + top_k - 1, ranked + count, std::greater());
  const float least = ranked[top_k - 1];
  int64_t ties = std::count(ranked, ranked + top_k, least);
  for (int64_t at = 0; at < count; ++at) {
    if (scores[at] > least || (scores[at] == least && ties-- > 0)) *chosen++ = at;
  }
}

template <class T>
void choose(PitonRuntime& runtime, const PitonChooseKeys& args, int64_t rows) {
  const int32_t* lengths = args.entries.lengths;
  const int64_t stride = padded(std::max(1, *std::max_element(lengths, lengths + rows)));
  const int64_t wave = std::clamp<int64_t>(kMostScores / stride, 1, rows);
  const int64_t segments = ceil_div(stride, kSegment);
  const int64_t own_floats = std::max(Scorer<T>::floats(args), stride);
  float* scores = runtime.scratch.take<float>(wave * stride + runtime.pool.threads() * own_floats);
  const auto memory_of = [&](int thread) { return scores + wave * stride + thread * own_floats; };

  for (int64_t first = 0; first < rows; first += wave) {
    const int64_t count = std::min(wave, rows - first);
    runtime.pool.run(count * segments, [&](int64_t task, int thread) {
      const int64_t nth = task / segments, begin = task % segments * kSegment;
      const int64_t length = lengths[first + nth], end = std::min(length, begin + kSegment);
      if (length <= args.top_k || begin >= end) return;
      Scorer<T>(args, memory_of(thread)).score(first + nth, begin, end, scores + nth * stride);
    });
    runtime.pool.run(count, [&](int64_t nth, int thread) {
      keep_best(scores + nth * stride, lengths[first + nth], memory_of(thread), args.top_k,
                args.chosen + (first + nth) * args.top_k);
    });
  }
}

}  // namespace

void indexer_topk(PitonRuntime& runtime, const PitonChooseKeys& args, int64_t rows) {
  with_type(args.cache.type, [&]<class T>() {
    if (args.cache.layout == PITON_ROWS) return choose<Staged<T>>(runtime, args, rows);
    choose<Operand<T>>(runtime, args, rows);
  });
}

}  // namespace piton::PITON_ISA
