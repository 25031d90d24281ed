// Paged attention (MHA, GQA and MQA), for prefill and decode.
//
// A query is one head of one token. The queries that share a KV head are the M of two GEMMs on the
// tile of tile.h: scores = Q K^T with N = keys and K = head size, and then weights times V with N =
// head size and K = keys.
//
// Keys are taken in segments at fixed positions, each with its own softmax, and the segments are
// merged in order. So a query gets the same bits in a prefill chunk as in a decode step, and
// whether one thread walks its segments or several share them.
#include "kernels/paged_attention.h"

#include <vector>

#include "kernels/kernels.h"
#include "kernels/kv_cache.h"
#include "kernels/partial_softmax.h"
#include "kernels/staging.h"

namespace piton::PITON_ISA {
namespace {

// The keys in a segment. Changing it changes the results' bits.
constexpr int64_t kSegment = 256;
constexpr int64_t kSegmentPanels = kSegment / kPanel;
// A multiple of kTileRows with room for DeepSeek's 128 heads, so that MLA decode stages each
// segment once.
constexpr int64_t kBandQueries = 132;
// With fewer bands for each thread than this, the threads split each band's segments (split-KV).
constexpr int64_t kBandsPerThread = 8;
constexpr int64_t kMaxSharedFloats = 4 << 20;

// Consecutive queries of one request and one KV head, which reuse a segment while it is in the CPU
// cache. Their positions lie within one panel, so a NaN value cannot reach the tokens of an earlier
// block, which other requests may share.
struct Band {
  int64_t tiles() const { return ceil_div(queries, kTileRows); }
  Range tile(int64_t index) const { return {queries, tiles(), index}; }

  int64_t request, kv_head;
  int64_t first_query, queries;  // Numbered by token in the request, then by head in the GQA group.
  int64_t first_segment, end_segment;
};

struct Query {
  int64_t token, head;
  int64_t first_key, position;  // The query attends to the keys in this range, inclusive.
};

// The panels of one segment that a band sees, numbered from the segment's start.
template <class T>
struct Segment {
  int64_t start;
  const T *keys[kSegmentPanels], *values[kSegmentPanels], *next_keys[kSegmentPanels];
};

template <class T>
class Attention {
 public:
  Attention(PitonRuntime& runtime, const PitonAttention& args, int64_t num_tokens, bool is_mla,
            const CacheLocation* selected)
      : runtime_(runtime),
        args_(args),
        batch_(args.batch),
        selected_(selected),
        staging_{args.cache, is_mla},
        queries_per_kv_(args.query.num_heads / args.cache.num_heads),
        padded_key_size_(staging_.padded_key_size()),
        padded_value_size_(padded(args.out.width)),
        partial_floats_(PartialSoftmax::floats(padded_value_size_)) {
    for (int64_t request = 0; batch_.query_start_loc[request] < num_tokens; ++request)
      add_bands(request);
  }

  void run() {
    attend_bands();
    if (args_.log_sum_exp.data && batch_.causal && split_nan_bands()) attend_bands();
  }

 private:
  // Under context parallelism a rank holds only some of a request's keys, so panels do not end
  // where its blocks do. Bands whose output has a NaN are therefore redone token by token. Returns
  // whether there are any.
  bool split_nan_bands() {
    std::vector<Band> single;
    for (const Band& band : bands_) {
      Floats zeros{};
      for (int64_t index = 0; index < band.queries; ++index) {
        const Query query = query_of(band, index);
        const Row out(args_.out, query.token, query.head);
        for (int64_t at = 0; at < out.width; at += kLanes) zeros += out.load(at) * 0.f;
      }
      const int64_t stop = sum_of(zeros) == 0 ? 0 : band.first_query + band.queries;
      for (int64_t first = band.first_query, end; first < stop; first = end) {
        end = std::min(stop, (first / queries_per_kv_ + 1) * queries_per_kv_);
        single.push_back(band_of(band.request, band.kv_head, first, end - first));
      }
    }
    bands_ = std::move(single);
    return !bands_.empty();
  }

  void attend_bands() const {
    int64_t segments = 0, tiles = 0;
    for (const Band& band : bands_) {
      segments = std::max(segments, band.end_segment - band.first_segment);
      tiles = std::max(tiles, band.tiles());
    }
    const int64_t bands = bands_.size(), threads = runtime_.pool.threads();
    const int64_t band_floats = tiles * partial_floats_;
    const int64_t shared_floats = bands * segments * band_floats;
    const bool shared = threads > 1 && segments > 1 && bands < kBandsPerThread * threads &&
                        shared_floats <= kMaxSharedFloats;

    const int64_t thread_floats = workspace_floats();
    float* scratch = runtime_.scratch.take<float>(threads * thread_floats + shared * shared_floats);
    const auto workspace = [&](int thread) { return carve(scratch + thread * thread_floats); };
    if (!shared) {
      runtime_.pool.run(bands, [&](int64_t b, int thread) { walk(bands_[b], workspace(thread)); });
      return;
    }
    float* partials = scratch + threads * thread_floats;
    runtime_.pool.run(bands * segments, [&](int64_t task, int thread) {
      attend_one_segment(bands_[task / segments], task % segments, workspace(thread),
                         partials + task * band_floats);
    });
    runtime_.pool.run(bands * tiles, [&](int64_t task, int thread) {
      const int64_t b = task / tiles;
      combine(bands_[b], task % tiles, partials + b * segments * band_floats, band_floats,
              workspace(thread));
    });
  }

  struct Workspace {
    Operand<T>*queries, *weights;
    float *scores, *running, *latest;
    // The values of a sequence's last panel, or a whole segment staged from a KV cache of rows.
    T* panels;
  };

  static constexpr int64_t kBandTiles = kBandQueries / kTileRows;
  static constexpr int64_t kStepBytes = PanelReader<T>::kStepBytes;

  bool is_staged() const { return args_.cache.layout != PITON_KV_PANELS; }

  int64_t workspace_floats() const {
    const int64_t panels = is_staged() ? kSegment * (padded_key_size_ + padded_value_size_) +
                                             kLanes * staging_.row_width()
                                       : kPanel * padded_value_size_;
    return kBandQueries * padded_key_size_ + 2 * kTileRows * kSegment +
           (kBandTiles + 1) * partial_floats_ + panels;
  }

  Workspace carve(float* memory) const {
    const auto take = [&](int64_t floats) { return std::exchange(memory, memory + floats); };
    return {.queries = reinterpret_cast<Operand<T>*>(take(kBandQueries * padded_key_size_)),
            .weights = reinterpret_cast<Operand<T>*>(take(kTileRows * kSegment)),
            .scores = take(kTileRows * kSegment),
            .running = take(kBandTiles * partial_floats_),
            .latest = take(partial_floats_),
            .panels = reinterpret_cast<T*>(memory)};
  }

  void add_bands(int64_t request) {
    const int64_t query_len = batch_.query_start_loc[request + 1] - batch_.query_start_loc[request];
    const int64_t first_position = batch_.seq_lens[request] - query_len;
    if (batch_.seq_lens[request] == 0)
      return write_empty_result(batch_, request, args_.out, args_.log_sum_exp);
    for (int64_t head = 0; head < args_.cache.num_heads; ++head) {
      for (int64_t token = 0, end; token < query_len; token = end) {
        end = batch_.causal
                  ? std::min(query_len, padded(first_position + token + 1) - first_position)
                  : query_len;
        const int64_t queries = (end - token) * queries_per_kv_,
                      bands = ceil_div(queries, kBandQueries);
        for (int64_t index = 0; index < bands; ++index) {
          const Range queries_of_band(queries, bands, index);
          bands_.push_back(band_of(request, head, token * queries_per_kv_ + queries_of_band.begin,
                                   queries_of_band.size()));
        }
      }
    }
  }

  Band band_of(int64_t request, int64_t head, int64_t first_query, int64_t queries) const {
    Band band{request, head, first_query, queries, 0, 0};
    band.first_segment = query_of(band, 0).first_key / kSegment;
    band.end_segment = query_of(band, queries - 1).position / kSegment + 1;
    return band;
  }

  Query query_of(const Band& band, int64_t index) const {
    const int64_t number = band.first_query + index;
    const int64_t token = batch_.query_start_loc[band.request] + number / queries_per_kv_;
    const int64_t seq_len = batch_.seq_lens[band.request];
    const int64_t query_position = seq_len - (batch_.query_start_loc[band.request + 1] - token);
    const int64_t first_key =
        args_.window ? std::max<int64_t>(0, query_position + 1 - args_.window) : 0;
    const int64_t end =
        args_.two_sided ? std::min(seq_len, query_position + args_.window) : seq_len;
    const int64_t position = batch_.causal ? query_position : end - 1;
    return {token, band.kv_head * queries_per_kv_ + number % queries_per_kv_, first_key, position};
  }

  PartialSoftmax partial_of(const Band& band, int64_t tile, float* memory) const {
    return {memory + tile * partial_floats_, band.tile(tile).size(), args_.out.width};
  }

  void walk(const Band& band, const Workspace& space) const {
    Query queries[kBandQueries];
    gather(band, queries, space);
    for (int64_t tile = 0; tile < band.tiles(); ++tile) {
      partial_of(band, tile, space.running).clear();
    }
    for (int64_t index = band.first_segment; index < band.end_segment; ++index) {
      const Segment<T> segment = locate(band, index, space);
      for (int64_t tile = 0; tile < band.tiles(); ++tile) {
        const PartialSoftmax running = partial_of(band, tile, space.running);
        const PartialSoftmax latest{space.latest, running.rows, running.width};
        attend(queries, band, tile, segment, space, latest);
        running.merge(latest);
      }
    }
    for (int64_t tile = 0; tile < band.tiles(); ++tile) {
      finish(band, tile, partial_of(band, tile, space.running));
    }
  }

  void attend_one_segment(const Band& band, int64_t nth, const Workspace& space,
                          float* partials) const {
    if (band.first_segment + nth >= band.end_segment) return;
    Query queries[kBandQueries];
    gather(band, queries, space);
    const Segment<T> segment = locate(band, band.first_segment + nth, space);
    for (int64_t tile = 0; tile < band.tiles(); ++tile) {
      attend(queries, band, tile, segment, space, partial_of(band, tile, partials));
    }
  }

  void combine(const Band& band, int64_t tile, float* partials, int64_t stride,
               const Workspace& space) const {
    if (tile >= band.tiles()) return;
    const PartialSoftmax running{space.running, band.tile(tile).size(), args_.out.width};
    running.clear();
    for (int64_t nth = 0; nth < band.end_segment - band.first_segment; ++nth) {
      running.merge(partial_of(band, tile, partials + nth * stride));
    }
    finish(band, tile, running);
  }

  void gather(const Band& band, Query* queries, const Workspace& space) const {
    for (int64_t tile = 0; tile < band.tiles(); ++tile) {
      const Range rows = band.tile(tile);
      for (int64_t index = rows.begin; index < rows.end; ++index) {
        const Query& query = queries[index] = query_of(band, index);
        gather_row(Row(args_.query, query.token, query.head), 0, padded_key_size_,
                   space.queries + rows.begin * padded_key_size_, rows.size(), index - rows.begin);
      }
    }
  }

  const int32_t* blocks_of(const Band& band) const {
    return batch_.block_table + band.request * batch_.block_table_stride +
           band.kv_head * batch_.kv_head_stride;
  }

  Segment<T> locate(const Band& band, int64_t index, const Workspace& space) const {
    if constexpr (std::is_same_v<T, Staged<T>>) {
      if (is_staged()) return stage(band, index, space);
    }
    const KVCachePanels<T> cache{args_.cache};
    const int32_t* blocks = blocks_of(band);
    const int64_t block_size = args_.cache.block_size;
    const int64_t end = query_of(band, band.queries - 1).position + 1;
    const auto keys_at = [&](int64_t key) {
      return cache.keys(blocks[key / block_size], band.kv_head, key % block_size);
    };

    Segment<T> segment{};
    segment.start = index * kSegment;
    for (int64_t panel = 0; panel < kSegmentPanels; ++panel) {
      const int64_t key = segment.start + panel * kPanel;
      if (key >= end) break;
      segment.keys[panel] = keys_at(key);
      segment.next_keys[panel] = keys_at(key + kSegment < end ? key + kSegment : key);
      const T* values = cache.values(blocks[key / block_size], band.kv_head, key % block_size);
      segment.values[panel] =
          end - key < kPanel ? zero_padded_values(end - key, values, space.panels) : values;
    }
    return segment;
  }

  Segment<T> stage(const Band& band, int64_t index, const Workspace& space) const {
    const int64_t panel_size = kPanel * (padded_key_size_ + padded_value_size_);
    const int64_t first = query_of(band, 0).first_key;
    const int64_t end = query_of(band, band.queries - 1).position + 1;

    Segment<T> segment{};
    segment.start = index * kSegment;
    for (int64_t panel = 0; panel < kSegmentPanels; ++panel) {
      const int64_t key = segment.start + panel * kPanel;
      if (key + kPanel <= first || key >= end) continue;
      T *keys = space.panels + panel * panel_size, *values = keys + kPanel * padded_key_size_;
      T* rows = space.panels + kSegmentPanels * panel_size;
      segment.keys[panel] = segment.next_keys[panel] = keys;
      segment.values[panel] = values;
      if (selected_) {
        stage_selected(selected_ + band.request * batch_.block_table_stride + key, end - key, keys,
                       values, rows);
        continue;
      }
      const auto [block, offset] = locate_key(band, key);
      const auto token_at = [&](int64_t nth) {
        return KVCacheEntry(args_.cache, block, band.kv_head, offset + nth);
      };
      staging_.stage(token_at, end - key, keys, values, rows);
      const CacheLocation next = locate_key(band, key + kSegment < end ? key + kSegment : key);
      const KVCacheEntry later(args_.cache, next.block, band.kv_head, next.offset);
      segment.next_keys[panel] = static_cast<const T*>(later.address(kKeys));
    }
    return segment;
  }

  CacheLocation locate_key(const Band& band, int32_t key) const {
    const int32_t size = args_.cache.block_size;
    return {blocks_of(band)[key / size], key % size};
  }

  void stage_selected(const CacheLocation* selected, int64_t count, T* keys, T* values,
                      T* rows) const {
    constexpr int64_t kAhead = 8;
    const auto entry_at = [&](int64_t nth) {
      return KVCacheEntry(args_.cache, selected[nth].block, 0, selected[nth].offset);
    };
    const auto token_at = [&](int64_t nth) {
      if (nth + kAhead < count) entry_at(nth + kAhead).prefetch();
      return entry_at(nth);
    };
    staging_.stage(token_at, count, keys, values, rows);
  }

  // Copies a values panel, with zeros after its first `tokens`. Slots past a sequence's end hold
  // stale data, and a weight of 0 does not cancel a NaN.
  const T* zero_padded_values(int64_t tokens, const T* values, T* copy) const {
    const int64_t kept = ceil_div(tokens, kStepK<T>) * kStepK<T>;
    for (int64_t start = 0; start < padded_value_size_ * kPanel; start += kPanel * kPanel) {
      std::memcpy(copy + start, values + start, kept * kPanel * sizeof(T));
      std::memset(copy + start + kept * kPanel, 0, (kPanel - kept) * kPanel * sizeof(T));
      if (kept == tokens) continue;
      for (int64_t at = 0; at < kPanel; ++at) copy[start + panel_index<T>(at, tokens)] = T{};
    }
    return copy;
  }

  void attend(const Query* queries, const Band& band, int64_t tile, const Segment<T>& segment,
              const Workspace& space, const PartialSoftmax& out) const {
    const Range rows = band.tile(tile);
    const int64_t first_key = std::max<int64_t>(queries[rows.begin].first_key - segment.start, 0);
    const int64_t end_key = std::min(queries[rows.end - 1].position + 1 - segment.start, kSegment);
    if (first_key >= end_key) return out.clear();
    const int64_t first = first_key / kPanel, end = ceil_div(end_key, kPanel);
    // A band's first tile prefetches the values. All its tiles share the prefetch of the next keys.
    const int64_t pace = tile == 0 ? kStepBytes : 0;
    const Range fetched(kStepBytes, band.tiles(), tile);

    for_each_pass(rows.size(), [&]<class Pass>() {
      score<Pass>(space.queries + rows.begin * padded_key_size_, segment, first, end, pace,
                  space.scores);
    });
    store(out.peaks(), splat(PartialSoftmax::kNoPeak));
    for (int64_t row = 0; row < rows.size(); ++row) {
      const int64_t offset = chunk_index(rows.size(), row, first * kPanel);
      softmax_row(queries[rows.begin + row], segment.start + first * kPanel, end - first,
                  space.scores + offset, space.weights + offset, out, row);
    }
    for_each_pass(rows.size(), [&]<class Pass>() {
      sum_values<Pass>(space.weights, segment, first, end, fetched, out);
    });
  }

  template <class Pass>
  [[gnu::noinline, gnu::flatten]] void score(const Operand<T>* queries, const Segment<T>& segment,
                                             int64_t first, int64_t end, int64_t pace,
                                             float* scores) const {
    for (int64_t panel = first; panel < end; ++panel) {
      PanelReader<T> keys(segment.keys[panel]);
      Prefetcher ahead(segment.values[panel], pace);
      Tile<T, Pass> tile;
      tile.clear();
      tile.multiply(queries, padded_key_size_ / kPanel, keys, ahead);
      tile.store_to(scores + panel * Pass::kRows * kPanel);
    }
  }

  // Turns one query's scores for `panels` panels, from the key `start` on, into unnormalized
  // softmax weights. Applies the soft cap, ALiBi and the mask.
  void softmax_row(const Query& query, int64_t start, int64_t panels, float* scores,
                   Operand<T>* weights, const PartialSoftmax& out, int64_t row) const {
    const int64_t stride = out.rows * kPanel;
    const auto each_vector = [&](const auto& body) {
      for (int64_t panel = 0; panel < panels; ++panel) {
        PITON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
          body(panel * stride + lane, start + panel * kPanel + lane);
        }
      }
    };
    const float cap = args_.soft_cap;
    const Row slopes(args_.alibi_slopes);
    const bool sees_all = query.first_key <= start && start + panels * kPanel <= query.position + 1;
    const bool adjusted = cap != 0 || slopes;
    const float scale = adjusted ? 1 : args_.scale;

    if (adjusted) {
      const float slope = slopes ? slopes.load(query.head)[0] : 0;
      each_vector([&](int64_t at, int64_t key) {
        Floats score = load(scores + at) * args_.scale;
        if (cap != 0) score = cap * tanh(score / cap);
        store(scores + at, score + slope * to_floats(lanes() + int32_t(key - query.position)));
      });
    }
    if (!sees_all) {
      each_vector([&](int64_t at, int64_t key) {
        const Words distance = Words(int32_t(query.position - key) - lanes());
        const uint32_t max_distance = query.position - query.first_key;
        store(scores + at, distance <= max_distance ? load(scores + at) : -kInfinity);
      });
    }
    Floats highest = splat(-kInfinity), total{};
    each_vector([&](int64_t at, int64_t) { highest = max(load(scores + at), highest); });
    const float peak = std::max(max_of(highest) * scale, PartialSoftmax::kNoPeak);
    each_vector([&](int64_t at, int64_t) {
      const Floats weight = exp(fma(load(scores + at), splat(scale), splat(-peak)));
      total += weight;
      store(weights + at, weight);
    });
    out.peaks()[row] = peak;
    store(out.total(row), total);
  }

  template <class Pass>
  [[gnu::noinline, gnu::flatten]] void sum_values(const Operand<T>* weights,
                                                  const Segment<T>& segment, int64_t first,
                                                  int64_t end, Range fetched,
                                                  const PartialSoftmax& out) const {
    for (int64_t start = 0; start < padded_value_size_; start += kPanel) {
      Tile<T, Pass> tile;
      tile.clear();
      for (int64_t panel = first; panel < end; ++panel) {
        PanelReader<T> values(segment.values[panel] + start * kPanel);
        Prefetcher ahead(segment.next_keys[panel], fetched.size());
        ahead.at += start * kPanel * sizeof(T) + fetched.begin * kPanel / kStepK<T>;
        tile.multiply(weights + panel * Pass::kRows * kPanel, 1, values, ahead);
      }
      tile.store_to(out.sums(0, start));
    }
  }

  void finish(const Band& band, int64_t tile, const PartialSoftmax& result) const {
    const Row sinks(args_.sinks);
    for (int64_t row = 0, first = band.tile(tile).begin; row < result.rows; ++row) {
      const Query query = query_of(band, first + row);
      result.finish(row, sinks ? sinks.load(query.head)[0] : -kInfinity,
                    Row(args_.out, query.token, query.head),
                    starting_at(args_.log_sum_exp, query.token, query.head).data);
    }
  }

  PitonRuntime& runtime_;
  const PitonAttention& args_;
  const PitonBatch& batch_;
  const CacheLocation* const selected_;
  const Staging<Staged<T>> staging_;
  const int64_t queries_per_kv_, padded_key_size_, padded_value_size_, partial_floats_;
  std::vector<Band> bands_;
};

void attend(PitonRuntime& runtime, const PitonAttention& args, int64_t num_tokens, bool is_mla,
            const CacheLocation* selected) {
  with_dtype(args.cache.dtype, [&]<class T>() {
    if (args.cache.layout == PITON_KV_PANELS)
      return Attention<T>(runtime, args, num_tokens, is_mla, selected).run();
    if (args.cache.layout == PITON_KV_ROWS)
      return Attention<Staged<T>>(runtime, args, num_tokens, is_mla, selected).run();
    Attention<Operand<T>>(runtime, args, num_tokens, is_mla, selected).run();
  });
}

}  // namespace

void write_empty_result(const PitonBatch& batch, int64_t request, const PitonTensor& out,
                        PitonLogSumExp log_sum_exp) {
  for (int64_t token = batch.query_start_loc[request]; token < batch.query_start_loc[request + 1];
       ++token) {
    if (log_sum_exp.data)
      std::fill_n(starting_at(log_sum_exp, token).data, out.num_heads, -kInfinity);
    for (int64_t head = 0; head < out.num_heads; ++head) {
      std::memset(Row(out, token, head).data, 0, out.width * size_of(out.dtype));
    }
  }
}

void paged_attention(PitonRuntime& runtime, const PitonAttention& args, int64_t num_tokens) {
  attend(runtime, args, num_tokens, false, nullptr);
}

void latent_paged_attention(PitonRuntime& runtime, const PitonAttention& args, int64_t num_tokens,
                            const CacheLocation* selected) {
  attend(runtime, args, num_tokens, true, selected);
}

}  // namespace piton::PITON_ISA
