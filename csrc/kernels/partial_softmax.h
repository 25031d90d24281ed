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

  // Makes this, which has one row, a copy of a row of `other`.
  void copy_row(const PartialSoftmax& other, int64_t row) const {
    store(peaks(), splat(other.peaks()[row]));
    store(total(0), load(other.total(row)));
    for (int64_t at = 0; at < padded(width); at += kLanes)
      store(sums(0, at), load(other.sums(row, at)));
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

// Merges the partial results from `begin` to `end` into `into`, along the binary tree of their
// indices. Any aligned run of 2^n of them is a subtree, so it can be merged beforehand by another
// thread, and the result keeps its bits.
//
// leaf(index, to, merges) writes a partial result to `to`, or merges it into that. merge(to, from)
// merges two results. Each takes `stride` floats, and `spare` has room for bit_width(end - begin).
template <class Leaf, class Merge>
void merge_tree(int64_t begin, int64_t end, float* into, float* spare, int64_t stride,
                const Leaf& leaf, const Merge& merge) {
  if (begin + 1 == end) return leaf(begin, into, false);
  const int64_t middle = (end - 1) & -int64_t(std::bit_floor(uint64_t(begin ^ (end - 1))));
  merge_tree(begin, middle, into, spare, stride, leaf, merge);
  if (middle + 1 == end) return leaf(middle, into, true);
  merge_tree(middle, end, spare, spare + stride, stride, leaf, merge);
  merge(into, spare);
}

}  // namespace piton::PITON_ISA
