// Turns the scores of one tile of queries, for some panels of keys, into softmax weights.
#pragma once

#include <numbers>

#include "kernels/attention_bands.h"
#include "kernels/partial_softmax.h"

namespace piton::PITON_ISA {

// A tile's scores [panels][rows][32], for the keys from `first_key` on.
struct Scores {
  // Calls body(offset, key) for each vector of a row.
  template <class Body>
  PITON_INLINE void each_vector(int64_t row, const Body& body) const {
    for (int64_t panel = 0; panel < panels; ++panel) each_vector(row, panel, body);
  }

  template <class Body>
  PITON_INLINE void each_vector(int64_t row, int64_t panel, const Body& body) const {
    PITON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
      body((panel * rows + row) * kPanel + lane, first_key + panel * kPanel + lane);
    }
  }

  float* data;
  int64_t rows, first_key, panels;
};

// Applies the scale, the soft cap and ALiBi.
inline void adjust_scores(const PitonAttention& args, const Query& query, Scores scores,
                          int64_t row) {
  const Row slopes(args.alibi_slopes);
  const float cap = args.soft_cap, slope = slopes ? slopes.load(query.head)[0] : 0;
  scores.each_vector(row, [&](int64_t at, int64_t key) {
    Floats score = load(scores.data + at) * args.scale;
    if (cap != 0) score = cap * tanh(score / cap);
    store(scores.data + at, score + slope * to_floats(lanes() + int32_t(key - query.position)));
  });
}

inline void mask_scores(const Query& query, Scores scores, int64_t row) {
  const uint32_t max_distance = query.position - query.first_key;
  for (int64_t panel = 0, first = scores.first_key; panel < scores.panels;
       ++panel, first += kPanel) {
    if (query.first_key <= first && first + kPanel <= query.position + 1) continue;
    scores.each_vector(row, panel, [&](int64_t at, int64_t key) {
      const Words distance = Words(int32_t(query.position - key) - lanes());
      store(scores.data + at, distance <= max_distance ? load(scores.data + at) : -kInfinity);
    });
  }
}

// Writes the unnormalized weights in the layout of the scores, and their peaks and totals to `out`.
// T is the type of the keys. Each phase covers all rows, so that their latencies overlap.
template <class T>
[[gnu::noinline]] void softmax(const PitonAttention& args, const Query* queries, Scores scores,
                               Operand<T>* weights, PartialSoftmax out) {
  const bool is_adjusted = args.soft_cap != 0 || args.alibi_slopes.data;
  const float scale = is_adjusted ? 1 : args.scale;
  const int64_t end_key = scores.first_key + scores.panels * kPanel;
  float highest[kTileRows];
  store(out.peaks(), splat(PartialSoftmax::kNoPeak));
  for (int64_t row = 0; row < scores.rows; ++row) {
    const Query& query = queries[row];
    if (is_adjusted) adjust_scores(args, query, scores, row);
    if (scores.first_key < query.first_key || query.position + 1 < end_key)
      mask_scores(query, scores, row);
    Floats peaks = splat(-kInfinity);
    scores.each_vector(row,
                       [&](int64_t at, int64_t) { peaks = max(load(scores.data + at), peaks); });
    const float peak = max_of(peaks);
    highest[row] = std::max(peak, PartialSoftmax::kNoPeak);
    out.peaks()[row] = std::max(peak * scale, PartialSoftmax::kNoPeak);
  }
  for (int64_t row = 0; row < scores.rows; ++row) {
    const float peak = out.peaks()[row], peak_score = highest[row];
    Floats total{};
    scores.each_vector(row, [&](int64_t at, int64_t) {
      const Floats score = load(scores.data + at);
      const Floats weight =
          sizeof(T) == 2 ? coarse_exp2(score - peak_score, scale * std::numbers::log2e_v<float>)
                         : exp(fma(score, splat(scale), splat(-peak)));
      total += weight;
      store(weights + at, weight);
    });
    store(out.total(row), total);
  }
}

}  // namespace piton::PITON_ISA
