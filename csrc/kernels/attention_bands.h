// Cuts a step's paged attention into tasks: its queries into bands, and their keys into pieces.
#pragma once

#include <vector>

#include "kernels/tile.h"
#include "runtime/task_runs.h"

namespace piton::PITON_ISA {

// The keys in a segment. Changing it changes the results' bits.
constexpr int64_t kSegment = 256;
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
  int64_t first_segment = 0, end_segment = 0, keys = 0, end_key = 0;
  int64_t level = 32;
  int64_t first_partial = 0;  // Where the results of several pieces are kept, in tiles.
};

struct Query {
  int64_t token, head;
  int64_t first_key, position;  // The query attends to the keys in this range, inclusive.
};

// The tasks of all bands, and the room that their partial results need.
struct Pieces {
  TaskRuns tasks;
  // The bands of several pieces, and the most queries that one of them has.
  std::vector<const Band*> split_bands;
  int64_t tallest_split = 0;
  // The results of their pieces, in tiles and in rows.
  int64_t partials = 0, partial_rows = 0;
  // The tiles that a thread needs for merge_tree().
  int64_t tree_tiles = 0;
};

// The bands of all requests that have keys.
class Bands {
 public:
  Bands(const PitonAttention& args, int64_t num_tokens, int64_t threads)
      : args_(args),
        batch_(args.batch),
        queries_per_kv_(args.query.num_heads / args.cache.num_heads),
        threads_(threads) {
    const int64_t band_queries = choose_band_queries(num_tokens);
    for (int64_t request = 0; batch_.query_start_loc[request] < num_tokens; ++request)
      add_bands(request, band_queries);
  }

  bool empty() const { return bands_.empty(); }
  const Band& operator[](int64_t index) const { return bands_[index]; }
  // Returns the next band, or the last one again.
  const Band& after(const Band& band) const { return *(&band + (&band != &bands_.back())); }
  // What the bands read of the KV cache, each byte counted once.
  int64_t cache_bytes() const { return cache_bytes_; }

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

  Pieces cut_into_pieces() {
    double total_cost = 0;
    for (const Band& band : bands_) total_cost += band.cost();
    // Merging the results of MLA's wide values across threads costs a tenth of a segment's time.
    const int64_t tasks = threads_ * kTasksPerThread / (args_.out.width >= 512 ? 2 : 1);
    const double max_cost = threads_ > 1 ? total_cost / tasks : total_cost;

    Pieces pieces;
    for (Band& band : bands_) {
      const int64_t segments = band.end_segment - band.first_segment;
      if (band.cost() > max_cost) {
        band.level = std::bit_width(uint64_t(segments * max_cost / band.cost()) / 2);
      }
      const Range range = band.pieces();
      pieces.tasks.add(&band - bands_.data(), range.begin, range.end, band.cost() / range.size());
      const int64_t depth = std::bit_width(uint64_t(segments)) + 1;
      pieces.tree_tiles = std::max(pieces.tree_tiles, band.tiles() * depth);
      if (range.size() == 1) continue;
      band.first_partial = pieces.partials;
      pieces.partials += range.size() * band.tiles();
      pieces.partial_rows += range.size() * band.queries;
      pieces.split_bands.push_back(&band);
      pieces.tallest_split = std::max(pieces.tallest_split, band.queries);
    }
    return pieces;
  }

  // Keeps only the bands that are `wanted`, and cuts those into a band for each token.
  template <class Wanted>
  void keep_by_token(const Wanted& wanted) {
    std::vector<Band> kept;
    for (const Band& band : bands_) {
      const int64_t stop = wanted(band) ? band.first_query + band.queries : 0;
      for (int64_t first = band.first_query, end; first < stop; first = end) {
        end = std::min(stop, (first / queries_per_kv_ + 1) * queries_per_kv_);
        kept.push_back(band_of(band.request, band.kv_head, first, end - first));
      }
    }
    bands_ = std::move(kept);
  }

 private:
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
    const int64_t wanted = 2 * threads_ - 1;
    if (0 < segments && segments < wanted) {
      return std::max(ceil_div(tallest, ceil_div(wanted, segments)), kMinBandQueries);
    }
    // Each band of a KV cache of rows would stage the segments again.
    if (args_.cache.layout != PITON_KV_PANELS) return kBandQueries;
    const int64_t bands = 2 * kTasksPerThread * threads_;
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
    if (batch_.seq_lens[request] == 0) return;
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
    band.end_key = last_key + 1;
    band.keys = band.end_key - first_key;
    return band;
  }

  const PitonAttention& args_;
  const PitonBatch& batch_;
  const int64_t queries_per_kv_, threads_;
  std::vector<Band> bands_;
  int64_t cache_bytes_ = 0;
};

}  // namespace piton::PITON_ISA
