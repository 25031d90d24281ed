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

#include "kernels/attention_bands.h"
#include "kernels/attention_softmax.h"
#include "kernels/kernels.h"
#include "kernels/kv_cache.h"
#include "kernels/matrix_unit.h"
#include "kernels/partial_softmax.h"
#include "kernels/staging.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kSegmentPanels = kSegment / kPanel;

// The panels of one segment that a band sees, numbered from the segment's start.
template <class T>
struct Segment {
  int64_t start;
  const T *keys[kSegmentPanels], *values[kSegmentPanels], *next_keys[kSegmentPanels];
  // How many tokens of this panel exist, if it is the sequence's last and its values have stale
  // slots.
  int64_t last_panel, last_tokens;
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
        padded_key_size_(staging_.padded_key_size()),
        padded_value_size_(padded(args.out.width)),
        partial_floats_(PartialSoftmax::floats(padded_value_size_)),
        bands_(args, num_tokens, runtime.pool.streaming_threads()) {}

  void run() {
    attend_bands();
    if (!batch_.causal) return;
    bands_.keep_by_token(
        [&](const Band& band) { return must_confine_nan(band) && has_nan_output(band); });
    if (!bands_.empty()) attend_bands();
  }

 private:
  // A token's NaN or infinite value spoils the earlier tokens of its band. They are redone one by
  // one if it may be a draft, which must not fail its request. So they are under context
  // parallelism, where a rank's panels do not end where the request's blocks do.
  bool must_confine_nan(const Band& band) const {
    const int32_t* start = batch_.query_start_loc + band.request;
    const int64_t query_len = start[1] - start[0];
    return args_.log_sum_exp.data || (1 < query_len && query_len <= kPanel);
  }

  bool has_nan_output(const Band& band) const {
    Floats zeros{};
    for (int64_t index = 0; index < band.queries; ++index) {
      const Query query = query_of(band, index);
      const Row out(args_.out, query.token, query.head);
      for (int64_t at = 0; at < out.width; at += kLanes) zeros += out.load(at) * 0.f;
    }
    return sum_of(zeros) != 0;
  }

  void attend_bands() {
    const Pieces pieces = bands_.cut_into_pieces();
    tree_tiles_ = pieces.tree_tiles;
    const int64_t threads = runtime_.pool.threads(), thread_floats = workspace_floats();
    float* scratch =
        runtime_.scratch.take<float>(threads * thread_floats + pieces.partials * partial_floats_);
    partials_ = scratch + threads * thread_floats;
    const auto workspace = [&](int thread) { return carve(scratch + thread * thread_floats); };
    pieces.tasks.run(runtime_.pool, bands_.cache_bytes(),
                     [&](int64_t band, int64_t piece, int thread) {
                       attend_piece(bands_[band], piece, workspace(thread));
                     });
    if (pieces.split_bands.empty()) return;
    const int64_t tallest = pieces.tallest_split, count = pieces.split_bands.size() * tallest;
    const int64_t merged_floats = pieces.partial_rows * (padded_value_size_ + 4 * kPanel);
    for_each_index(runtime_, count, merged_floats / count, [&](int64_t nth, int thread) {
      const Band& band = *pieces.split_bands[nth / tallest];
      if (nth % tallest < band.queries) combine(band, nth % tallest, workspace(thread));
    });
  }

  Query query_of(const Band& band, int64_t index) const { return bands_.query_of(band, index); }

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
      Segment<T> segment = locate(band, index, space);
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
    const auto keys_at = [&](const Band& of, int64_t key) {
      return cache.keys(blocks_of(of)[key / block_size], of.kv_head, key % block_size);
    };
    // After a band's last segment, this thread will most likely take the next band's first.
    const bool is_last = index + 1 == band.end_segment;
    const Band& next = is_last ? bands_.after(band) : band;
    const int64_t next_start = (is_last ? next.first_segment : index + 1) * kSegment;

    Segment<T> segment{};
    segment.start = index * kSegment;
    for (int64_t panel = 0; panel < kSegmentPanels; ++panel) {
      const int64_t key = segment.start + panel * kPanel, next_key = next_start + panel * kPanel;
      if (key >= band.end_key) break;
      segment.keys[panel] = keys_at(band, key);
      segment.next_keys[panel] =
          next_key < next.end_key ? keys_at(next, next_key) : segment.keys[panel];
      segment.values[panel] =
          cache.values(blocks[key / block_size], band.kv_head, key % block_size);
      if (band.end_key - key < kPanel) {
        segment.last_panel = panel;
        segment.last_tokens = band.end_key - key;
      }
    }
    return segment;
  }

  Segment<T> stage(const Band& band, int64_t index, const Workspace& space) const {
    const int64_t panel_size = kPanel * (padded_key_size_ + padded_value_size_);
    const int64_t first = query_of(band, 0).first_key;
    const int64_t end = band.end_key;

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

  void attend(const Query* queries, const Band& band, int64_t tile, Segment<T>& segment,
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
    // Not before the scores, which prefetch the values.
    if (segment.last_tokens && segment.last_panel < end) {
      const T*& values = segment.values[segment.last_panel];
      values = zero_padded_values(std::exchange(segment.last_tokens, 0), values, space.panels);
    }
    const int64_t offset = first * rows.size() * kPanel;
    softmax<T>(args_, queries + rows.begin,
               {space.scores + offset, rows.size(), segment.start + first * kPanel, end - first},
               space.weights + offset, out);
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
  const int64_t padded_key_size_, padded_value_size_, partial_floats_;
  Bands bands_;
  // The room, in tiles, that a thread needs for merge_tree().
  int64_t tree_tiles_ = 0;
  float* partials_ = nullptr;
};

void attend(PitonRuntime& runtime, const PitonAttention& args, int64_t num_tokens, bool is_mla,
            const CacheLocation* selected) {
  for (int64_t request = 0; args.batch.query_start_loc[request] < num_tokens; ++request) {
    if (args.batch.seq_lens[request] == 0)
      write_empty_result(args.batch, request, args.out, args.log_sum_exp);
  }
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
