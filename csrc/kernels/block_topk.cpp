// The indexer of block-sparse attention: scores each block of a token's context as its best key,
// and keeps the top k for each head.
//
// The scores are a GEMM with M = the heads of a band of tokens, N = keys and K = the head size,
// followed by a maximum over each block's N. A token's own block is never scored, so all scored
// blocks are complete, and there is no causal mask.
#include <numeric>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/staging.h"

namespace piton::PITON_ISA {
namespace {

// Enough tiles that staging a panel of keys is a small part of a prefill's work.
constexpr int64_t kBandRows = 96;
// The keys of a task, rounded up to whole blocks.
constexpr int64_t kSegment = 1024;
constexpr int64_t kMaxScores = 1 << 20;

// Consecutive tokens of one request, which share the staged keys.
struct Band {
  int64_t first_token, num_tokens, num_blocks;
};

int64_t blocks_of(const PitonBlockTopk& args, int64_t token) {
  return ceil_div(args.contexts.context_lens[token], args.block_size);
}

// Returns how many of the token's first blocks need a score: none if it selects all.
int64_t scored_blocks_of(const PitonBlockTopk& args, int64_t token) {
  const int64_t count = blocks_of(args, token);
  return count <= args.top_k ? 0 : count - args.num_local_blocks;
}

template <class T>
class Scorer {
 public:
  Scorer(const PitonBlockTopk& args, const Band& band, float* memory)
      : args_(args),
        band_(band),
        staging_{args.cache, false},
        rows_(band.num_tokens * args.query.num_heads),
        tiles_(ceil_div(rows_, kTileRows)),
        padded_head_size_(staging_.padded_key_size()),
        peaks_(memory),
        queries_(reinterpret_cast<Operand<T>*>(memory + rows_ * kPanel)),
        keys_(reinterpret_cast<T*>(memory + rows_ * (kPanel + padded_head_size_))) {}

  static int64_t floats(const PitonBlockTopk& args) {
    const int64_t rows = std::max(kBandRows, args.query.num_heads);
    return rows * kPanel + (rows + kPanel + kLanes) * padded(args.cache.key_head_size);
  }

  // Scores the blocks from `begin` to `end`. `scores` is [the band's tokens, heads, stride].
  void score(int64_t begin, int64_t end, float* scores, int64_t stride) const {
    gather();
    for (int64_t block = begin; block < end; ++block) {
      std::fill_n(peaks_, rows_ * kPanel, -kInfinity);
      for (int64_t offset = 0; offset < args_.block_size; offset += kPanel) {
        raise_peaks(block * args_.block_size + offset, end * args_.block_size);
      }
      for (int64_t row = 0; row < rows_; ++row) {
        Floats peak = splat(-kInfinity);
        for (int at = 0; at < kPanel; at += kLanes)
          peak = max(load(peaks_ + row * kPanel + at), peak);
        scores[row * stride + block] = max_of(peak);
      }
    }
  }

 private:
  void gather() const {
    const int64_t num_heads = args_.query.num_heads;
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const Range rows(rows_, tiles_, tile);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        gather_row(Row(args_.query, band_.first_token + row / num_heads, row % num_heads), 0,
                   padded_head_size_, queries_ + rows.begin * padded_head_size_, rows.size(),
                   row - rows.begin);
      }
    }
  }

  // Takes in the panel of keys from `first` on. The task's keys stop at `end`.
  void raise_peaks(int64_t first, int64_t end) const {
    const auto key_at = [&](int64_t nth) {
      const auto [block, offset] =
          locate_entry(args_.cache, args_.contexts, band_.first_token, first + nth);
      return KVCacheEntry(args_.cache, block, 0, offset);
    };
    staging_.stage(key_at, kPanel, keys_, nullptr, keys_ + kPanel * padded_head_size_);
    Prefetcher ahead(key_at(first + kPanel < end ? kPanel : 0).address(kKeys),
                     ceil_div(PanelReader<T>::kStepBytes, tiles_));
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const Range rows(rows_, tiles_, tile);
      for_each_pass(rows.size(), [&]<class Pass>() { multiply<Pass>(rows.begin, ahead); });
    }
  }

  template <class Pass>
  [[gnu::noinline, gnu::flatten]] void multiply(int64_t first_row, Prefetcher& ahead) const {
    PanelReader<T> keys(keys_);
    Prefetcher prefetcher = ahead;
    Tile<T, Pass> tile;
    tile.clear();
    tile.multiply(queries_ + first_row * padded_head_size_, padded_head_size_ / kPanel, keys,
                  prefetcher);
    Pass::each([&](int row, int v) {
      float* peak = peaks_ + (first_row + row) * kPanel + v * kLanes;
      store(peak, max(tile.sums[row][v], load(peak)));  // This drops a NaN, which has no order.
    });
    if (Pass::kIsLast) ahead = prefetcher;
  }

  const PitonBlockTopk& args_;
  const Band& band_;
  const Staging<T> staging_;
  const int64_t rows_, tiles_, padded_head_size_;
  float* const peaks_;
  Operand<T>* const queries_;
  T* const keys_;
};

// Writes one head's selection. `ranked` has room for an index for each score.
void keep_topk(const PitonBlockTopk& args, int64_t token, const float* scores, int32_t* ranked,
               int32_t* selected) {
  const int64_t num_scored = scored_blocks_of(args, token);
  const int64_t num_best = num_scored ? args.top_k - args.num_local_blocks : 0;
  std::iota(ranked, ranked + num_scored, 0);
  std::partial_sort(ranked, ranked + num_best, ranked + num_scored, [&](int32_t a, int32_t b) {
    return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
  });
  std::sort(selected, std::copy_n(ranked, num_best, selected));
  int32_t* const end = selected + num_best + blocks_of(args, token) - num_scored;
  std::iota(selected + num_best, end, num_scored);
  std::fill(end, selected + args.top_k, -1);
}

std::vector<Band> bands_of(const PitonBlockTopk& args, int64_t first, int64_t end) {
  const int64_t max_tokens = std::max<int64_t>(1, kBandRows / args.query.num_heads);
  const int32_t* requests = args.contexts.req_indices;
  std::vector<Band> bands;
  for (int64_t token = first; token < end; ++token) {
    if (token == first || requests[token] != requests[token - 1] ||
        bands.back().num_tokens == max_tokens) {
      bands.push_back({token, 0, 0});
    }
    ++bands.back().num_tokens;
    bands.back().num_blocks = std::max(bands.back().num_blocks, scored_blocks_of(args, token));
  }
  return bands;
}

template <class T>
void select_blocks(PitonRuntime& runtime, const PitonBlockTopk& args, int64_t num_tokens) {
  const int32_t* lengths = args.contexts.context_lens;
  const int64_t longest = std::max_element(lengths, lengths + num_tokens) - lengths;
  const int64_t num_scored = scored_blocks_of(args, longest), num_heads = args.query.num_heads;
  const int64_t stride = padded(num_scored + 1), token_floats = num_heads * stride;
  const int64_t wave = std::clamp<int64_t>(kMaxScores / token_floats, 1, num_tokens);
  const int64_t task_blocks = ceil_div(kSegment, args.block_size);
  const int64_t segments = ceil_div(num_scored, task_blocks);
  const int64_t thread_floats = std::max(Scorer<T>::floats(args), stride);
  float* scores =
      runtime.scratch.take<float>(wave * token_floats + runtime.pool.threads() * thread_floats);
  const auto memory_of = [&](int thread) {
    return scores + wave * token_floats + thread * thread_floats;
  };

  for (int64_t first = 0; first < num_tokens; first += wave) {
    const int64_t count = std::min(wave, num_tokens - first);
    const std::vector<Band> bands = bands_of(args, first, first + count);
    runtime.pool.run(std::ssize(bands) * segments, [&](int64_t task, int thread) {
      const Band& band = bands[task / segments];
      const int64_t begin = task % segments * task_blocks;
      const int64_t end = std::min(band.num_blocks, begin + task_blocks);
      if (begin >= end) return;
      Scorer<T>(args, band, memory_of(thread))
          .score(begin, end, scores + (band.first_token - first) * token_floats, stride);
    });
    runtime.pool.run(count, [&](int64_t nth, int thread) {
      for (int64_t row = nth * num_heads; row < (nth + 1) * num_heads; ++row) {
        keep_topk(args, first + nth, scores + row * stride,
                  reinterpret_cast<int32_t*>(memory_of(thread)),
                  args.topk_blocks + (first * num_heads + row) * args.top_k);
      }
    });
  }
}

}  // namespace

void block_topk(PitonRuntime& runtime, const PitonBlockTopk& args, int64_t num_tokens) {
  with_dtype(args.cache.dtype, [&]<class T>() {
    if (args.cache.layout == PITON_KV_ROWS)
      return select_blocks<Staged<T>>(runtime, args, num_tokens);
    select_blocks<Operand<T>>(runtime, args, num_tokens);
  });
}

}  // namespace piton::PITON_ISA
