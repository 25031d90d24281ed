// Paged attention (MHA, GQA and MQA), for prefill and decode.
//
// A query is one head of one token. The queries that share a KV head are the M of two GEMMs on the
// tile of tile.h: scores = Q K^T with N = keys and K = head size, and then weights times V with N =
// head size and K = keys.
//
// Keys are taken in segments at fixed positions, each with its own softmax, and the segments are
// merged along a fixed tree. So a query gets the same bits in a prefill chunk as in a decode step,
// and whether one thread walks its segments or several share them.
#include "kernels/paged_attention.h"

#include <vector>

#include "kernels/kernels.h"
#include "kernels/kv_cache.h"
#include "kernels/matrix_unit.h"
#include "kernels/partial_softmax.h"
#include "kernels/staging.h"
#include "runtime/task_runs.h"

namespace piton::PITON_ISA {
namespace {

// The keys in a segment. Changing it changes the results' bits.
constexpr int64_t kSegment = 256;
constexpr int64_t kSegmentPanels = kSegment / kPanel;
// A multiple of kTileRows with room for DeepSeek's 128 heads, so that MLA decode stages each
// segment once.
constexpr int64_t kBandQueries = 132;
// A prefill's bands are cut down to the first of these to avoid split-KV. Any bands are cut down to
// the second if even their segments are too few for the threads.
constexpr int64_t kMinPrefillQueries = 48, kMinBandQueries = 6;
// A band with more work than this part of a thread's share is cut into runs of segments (split-KV).
constexpr int64_t kTasksPerThread = 8;
// Reading a key and a value takes about as long as multiplying them with so many queries.
constexpr int64_t kReadQueries = 8;

// Consecutive queries of one request and one KV head, which reuse a segment while it is in the CPU
// cache. Their positions lie within one panel, so a NaN value cannot reach the tokens of an earlier
// block, which other requests may share.
struct Band {
  int64_t tiles() const { return ceil_div(queries, kTileRows); }
  Range tile(int64_t index) const { return {queries, tiles(), index}; }

  double cost() const { return double(queries + kReadQueries) * keys; }

  // A piece is an aligned run of 2^level segments, and one task.
  Range pieces() const {
    return Range::between(first_segment >> level, ((end_segment - 1) >> level) + 1);
  }
  Range segments_of(int64_t piece) const {
    return Range::between(std::max(piece << level, first_segment),
                          std::min((piece + 1) << level, end_segment));
  }

  int64_t request, kv_head;
  int64_t first_query, queries;  // Numbered by token in the request, then by head in the GQA group.
  int64_t first_segment = 0, end_segment = 0, keys = 0;
  int64_t level = 32;
  int64_t first_partial = 0;  // Where the results of several pieces are kept, in tiles.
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
    const int64_t band_queries = choose_band_queries(num_tokens);
    for (int64_t request = 0; batch_.query_start_loc[request] < num_tokens; ++request)
      add_bands(request, band_queries);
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

  void attend_bands() {
    const int64_t threads = runtime_.pool.threads();
    double total_cost = 0;
    for (const Band& band : bands_) total_cost += band.cost();
    const double max_cost = threads > 1 ? total_cost / (kTasksPerThread * threads) : total_cost;

    TaskRuns pieces;
    std::vector<const Band*> split_bands;
    int64_t partials = 0, tallest = 0, merged_floats = 0;
    for (Band& band : bands_) {
      const int64_t segments = band.end_segment - band.first_segment;
      if (band.cost() > max_cost) {
        band.level = std::bit_width(uint64_t(segments * max_cost / band.cost()) / 2);
      }
      const Range range = band.pieces();
      pieces.add(&band - bands_.data(), range.begin, range.end, band.cost() / range.size());
      tree_tiles_ =
          std::max<int64_t>(tree_tiles_, band.tiles() * (std::bit_width(uint64_t(segments)) + 1));
      if (range.size() == 1) continue;
      band.first_partial = std::exchange(partials, partials + range.size() * band.tiles());
      split_bands.push_back(&band);
      tallest = std::max(tallest, band.queries);
      merged_floats += band.queries * range.size() * (padded_value_size_ + 4 * kPanel);
    }

    const int64_t thread_floats = workspace_floats();
    float* scratch =
        runtime_.scratch.take<float>(threads * thread_floats + partials * partial_floats_);
    partials_ = scratch + threads * thread_floats;
    const auto workspace = [&](int thread) { return carve(scratch + thread * thread_floats); };
    pieces.run(runtime_.pool, cache_bytes_, [&](int64_t band, int64_t piece, int thread) {
      attend_piece(bands_[band], piece, workspace(thread));
    });
    if (split_bands.empty()) return;
    const int64_t count = split_bands.size() * tallest;
    for_each_index(runtime_, count, merged_floats / count, [&](int64_t nth, int thread) {
      const Band& band = *split_bands[nth / tallest];
      if (nth % tallest < band.queries) combine(band, nth % tallest, workspace(thread));
    });
  }

  struct Workspace {
    Operand<T>*queries, *weights;
    float *scores, *tree, *latest;
    // The values of a sequence's last panel, or a whole segment staged from a KV cache of rows.
    T* panels;
  };

  static constexpr int64_t kStepBytes = PanelReader<T>::kStepBytes,
                           kChunkSteps = kPanel / kStepK<T>;

  bool is_staged() const { return args_.cache.layout != PITON_KV_PANELS; }

  int64_t workspace_floats() const {
    const int64_t panels = is_staged() ? kSegment * (padded_key_size_ + padded_value_size_) +
                                             kLanes * staging_.row_width()
                                       : kPanel * padded_value_size_;
    return kBandQueries * padded_key_size_ + 2 * kTileRows * kSegment +
           (tree_tiles_ + 1) * partial_floats_ + panels;
  }

  Workspace carve(float* memory) const {
    const auto take = [&](int64_t floats) { return std::exchange(memory, memory + floats); };
    return {.queries = reinterpret_cast<Operand<T>*>(take(kBandQueries * padded_key_size_)),
            .weights = reinterpret_cast<Operand<T>*>(take(kTileRows * kSegment)),
            .scores = take(kTileRows * kSegment),
            .tree = take(tree_tiles_ * partial_floats_),
            .latest = take(partial_floats_),
            .panels = reinterpret_cast<T*>(memory)};
  }

  int64_t choose_band_queries(int64_t num_tokens) const {
    int64_t segments = 0, tallest = 1;
    for (const int32_t* start = batch_.query_start_loc; *start < num_tokens; ++start) {
      const int64_t queries = (start[1] - start[0]) * queries_per_kv_;
      const int64_t seq_len = batch_.seq_lens[start - batch_.query_start_loc];
      const int64_t keys = args_.window ? std::min(seq_len, args_.window) : seq_len;
      segments +=
          args_.cache.num_heads * ceil_div(queries, kBandQueries) * ceil_div(keys, kSegment);
      tallest = std::clamp(queries, tallest, kBandQueries);
    }
    const int64_t wanted = 2 * runtime_.pool.threads() - 1;
    if (0 < segments && segments < wanted) {
      return std::max(ceil_div(tallest, ceil_div(wanted, segments)), kMinBandQueries);
    }
    // Each band of a KV cache of rows would stage the segments again.
    if (is_staged()) return kBandQueries;
    const int64_t bands = 2 * kTasksPerThread * runtime_.pool.threads();
    const int64_t tiles = ceil_div(num_tokens * args_.query.num_heads, bands * kTileRows);
    return std::clamp(tiles * kTileRows, kMinPrefillQueries, kBandQueries);
  }

  int64_t token_bytes() const {
    const PitonKVCache& cache = args_.cache;
    const bool is_float = cache.layout == PITON_KV_PANELS || cache.layout == PITON_KV_ROWS;
    return cache.num_heads * (cache.key_head_size + cache.value_head_size) *
           (is_float ? size_of(cache.dtype) : 1);
  }

  void add_bands(int64_t request, int64_t band_queries) {
    const int64_t query_len = batch_.query_start_loc[request + 1] - batch_.query_start_loc[request];
    const int64_t first_position = batch_.seq_lens[request] - query_len;
    if (batch_.seq_lens[request] == 0)
      return write_empty_result(batch_, request, args_.out, args_.log_sum_exp);
    const int64_t skipped =
        args_.window ? std::max<int64_t>(first_position + 1 - args_.window, 0) : 0;
    cache_bytes_ += (batch_.seq_lens[request] - skipped) * token_bytes();
    const size_t first_band = bands_.size();
    for (int64_t token = 0, end; token < query_len; token = end) {
      end = batch_.causal ? std::min(query_len, padded(first_position + token + 1) - first_position)
                          : query_len;
      const int64_t queries = (end - token) * queries_per_kv_,
                    bands = ceil_div(queries, band_queries);
      for (int64_t index = 0; index < bands; ++index) {
        const Range part(queries, bands, index);
        bands_.push_back(band_of(request, 0, token * queries_per_kv_ + part.begin, part.size()));
      }
    }
    // Each further KV head has the same bands.
    const size_t per_head = bands_.size() - first_band;
    for (size_t left = per_head * (args_.cache.num_heads - 1); left > 0; --left) {
      bands_.push_back(bands_[bands_.size() - per_head]);
      ++bands_.back().kv_head;
    }
  }

  Band band_of(int64_t request, int64_t head, int64_t first_query, int64_t queries) const {
    Band band{request, head, first_query, queries};
    const int64_t first_key = query_of(band, 0).first_key,
                  last_key = query_of(band, queries - 1).position;
    band.first_segment = first_key / kSegment;
    band.end_segment = last_key / kSegment + 1;
    band.keys = last_key + 1 - first_key;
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

  float* partials_of(const Band& band, int64_t piece) const {
    return partials_ +
           (band.first_partial + (piece - band.pieces().begin) * band.tiles()) * partial_floats_;
  }

  // Writes the band's output if this is its only piece, and otherwise the piece's partial result.
  void attend_piece(const Band& band, int64_t piece, const Workspace& space) const {
    Query queries[kBandQueries];
    gather(band, queries, space);
    const auto attend_segment = [&](int64_t index, float* to, bool merges) {
      const Segment<T> segment = locate(band, index, space);
      for (int64_t tile = 0; tile < band.tiles(); ++tile) {
        const PartialSoftmax target = partial_of(band, tile, to);
        const PartialSoftmax latest{space.latest, target.rows, target.width};
        attend(queries, band, tile, segment, space, merges ? latest : target);
        if (merges) target.merge(latest);
      }
    };
    const auto merge = [&](float* to, float* from) {
      for (int64_t tile = 0; tile < band.tiles(); ++tile) {
        partial_of(band, tile, to).merge(partial_of(band, tile, from));
      }
    };
    const bool is_whole = band.pieces().size() == 1;
    float* result = is_whole ? space.tree : partials_of(band, piece);
    const int64_t stride = band.tiles() * partial_floats_;
    const Range segments = band.segments_of(piece);
    merge_tree(segments.begin, segments.end, result, space.tree + stride, stride, attend_segment,
               merge);
    for (int64_t tile = 0; is_whole && tile < band.tiles(); ++tile) {
      const PartialSoftmax partial = partial_of(band, tile, result);
      for (int64_t row = 0, first = band.tile(tile).begin; row < partial.rows; ++row) {
        finish(queries[first + row], partial, row);
      }
    }
  }

  // Merges the pieces of one query of a band, and writes its output.
  void combine(const Band& band, int64_t index, const Workspace& space) const {
    const int64_t tile = ((index + 1) * band.tiles() - 1) / band.queries;
    const int64_t row = index - band.tile(tile).begin;
    const auto one_row = [&](float* memory) { return PartialSoftmax{memory, 1, args_.out.width}; };
    const auto merge = [&](float* to, float* from) { one_row(to).merge(one_row(from)); };
    const auto fetch = [&](int64_t piece, float* to, bool merges) {
      one_row(merges ? space.latest : to)
          .copy_row(partial_of(band, tile, partials_of(band, piece)), row);
      if (merges) merge(to, space.latest);
    };
    const Range pieces = band.pieces();
    merge_tree(pieces.begin, pieces.end, space.tree, space.tree + partial_floats_, partial_floats_,
               fetch, merge);
    finish(query_of(band, index), one_row(space.tree), 0);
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

    const Operand<T>* tile_queries = space.queries + rows.begin * padded_key_size_;
    if constexpr (kOnMatrixUnit<T>) {
      for (int64_t panel = first; panel < end; ++panel) {
        Prefetcher ahead(segment.values[panel], pace);
        multiply_matrices(tile_queries, rows.size(), padded_key_size_ / kPanel, segment.keys[panel],
                          ahead, kChunkSteps, space.scores + panel * rows.size() * kPanel);
      }
    } else {
      for_each_pass(rows.size(), [&]<class Pass>() {
        score<Pass>(tile_queries, segment, first, end, pace, space.scores);
      });
    }
    store(out.peaks(), splat(PartialSoftmax::kNoPeak));
    for (int64_t row = 0; row < rows.size(); ++row) {
      const int64_t offset = chunk_index(rows.size(), row, first * kPanel);
      softmax_row(queries[rows.begin + row], segment.start + first * kPanel, end - first,
                  space.scores + offset, space.weights + offset, out, row);
    }
    if constexpr (kOnMatrixUnit<T>) {
      for (int64_t start = 0; start < padded_value_size_; start += kPanel) {
        const auto values_of = [&](int64_t nth) {
          return segment.values[first + nth] + start * kPanel;
        };
        const auto prefetch = [&](int64_t nth) {
          next_keys(segment, first + nth, start, fetched).skip(kChunkSteps);
        };
        multiply_matrices(space.weights + first * rows.size() * kPanel, rows.size(), end - first,
                          values_of, prefetch, out.sums(0, start));
      }
    } else {
      for_each_pass(rows.size(), [&]<class Pass>() {
        sum_values<Pass>(space.weights, segment, first, end, fetched, out);
      });
    }
  }

  // Returns the prefetcher of a tile's part of the next segment's keys, for one chunk of values.
  PITON_INLINE static Prefetcher next_keys(const Segment<T>& segment, int64_t panel, int64_t start,
                                           Range fetched) {
    Prefetcher ahead(segment.next_keys[panel], fetched.size());
    ahead.at += start * kPanel * sizeof(T) + fetched.begin * kChunkSteps;
    return ahead;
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
        Prefetcher ahead = next_keys(segment, panel, start, fetched);
        tile.multiply(weights + panel * Pass::kRows * kPanel, 1, values, ahead);
      }
      tile.store_to(out.sums(0, start));
    }
  }

  void finish(const Query& query, const PartialSoftmax& result, int64_t row) const {
    const Row sinks(args_.sinks);
    result.finish(row, sinks ? sinks.load(query.head)[0] : -kInfinity,
                  Row(args_.out, query.token, query.head),
                  starting_at(args_.log_sum_exp, query.token, query.head).data);
  }

  PitonRuntime& runtime_;
  const PitonAttention& args_;
  const PitonBatch& batch_;
  const CacheLocation* const selected_;
  const Staging<Staged<T>> staging_;
  const int64_t queries_per_kv_, padded_key_size_, padded_value_size_, partial_floats_;
  std::vector<Band> bands_;
  int64_t cache_bytes_ = 0;
  // The room, in tiles, that a thread needs for merge_tree().
  int64_t tree_tiles_ = 0;
  float* partials_ = nullptr;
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
