// The online softmax of attention: partial results over a segment of keys, and how they merge.
#pragma once

#include <cmath>

#include "kernels/functions.h"
#include "kernels/tile.h"

namespace piton::PITON_ISA {

// The unnormalized attention of one tile of queries over some of their keys. It is a view of
// floats(width) floats, in which a row is a query and `width` is the value head size.
struct PartialSoftmax {
  // The peak of a row that has seen no key. It is finite, so that two of them subtract to 0.
  static constexpr float kNoPeak = std::numeric_limits<float>::lowest();
  static_assert(kTileRows <= kLanes);

  static constexpr int64_t floats(int64_t width) {
    return padded(kLanes + kTileRows * (kLanes + padded(width)));
  }

  // Each row's highest score, one to a lane. The totals and sums are relative to it.
  float* peaks() const { return data; }
  // The sum of a row's weights, still spread over the lanes.
  float* total(int64_t row) const { return data + (1 + row) * kLanes; }
  // The weighted sums of the values, in chunks.
  float* sums(int64_t row, int64_t at) const {
    return total(kTileRows) + chunk_index(rows, row, at);
  }

  void clear() const {
    std::fill(total(0), sums(0, padded(width)), 0.f);
    store(peaks(), splat(kNoPeak));
  }

  // Merges `other` into this. A row that has seen no key in `other` keeps its bits.
  void merge(const PartialSoftmax& other) const {
    const Floats this_peaks = load(peaks()), other_peaks = load(other.peaks());
    const Floats peak = max(this_peaks, other_peaks);
    float this_scale[kLanes], other_scale[kLanes];
    store(this_scale, exp(this_peaks - peak));
    store(other_scale, exp(other_peaks - peak));
    store(peaks(), peak);

    const auto blend = [&](int64_t row, float* target, const float* added) {
      store(target, fma(load(added), splat(other_scale[row]), load(target) * this_scale[row]));
    };
    for (int64_t row = 0; row < rows; ++row) blend(row, total(row), other.total(row));
    for (int64_t start = 0; start < width; start += kPanel) {
      float* target = sums(0, start);
      const float* added = other.sums(0, start);
      for (int64_t row = 0; row < rows; ++row, target += kPanel, added += kPanel) {
        PITON_UNROLL for (int at = 0; at < kPanel; at += kLanes)
            blend(row, target + at, added + at);
      }
    }
  }

  // Writes one row's result. The sink is the score of one more key, whose value is zero.
  void finish(int64_t row, float sink, Row out, float* log_sum_exp) const {
    float peak = peaks()[row], weight = sum_of(load(total(row))), rescale = 1;
    if (sink != -kInfinity) {
      peak = std::max(peak, sink);
      rescale = std::exp(peaks()[row] - peak);
      weight = weight * rescale + std::exp(sink - peak);
    }
    const float scale = rescale / weight;
    for (int64_t at = 0; at < width; at += kLanes) out.store(at, load(sums(row, at)) * scale);
    if (log_sum_exp) *log_sum_exp = peak + std::log(weight);
  }

  float* data;
  int64_t rows, width;
};

}  // namespace piton::PITON_ISA
