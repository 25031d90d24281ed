// Quantizes x [M, K] to int8 and packs it into tiles, for the GEMMs of integer weights.
//
// Each subgroup of K gets an `ActScale`. For weight-only quantization a row of x becomes several
// planes: the row in int8, and its quantization error in int8 again. A 16-bit row takes two planes,
// and a float32 row three.
#pragma once

#include "kernels/format.h"
#include "kernels/hadamard.h"
#include "kernels/integer_dot.h"
#include "kernels/quantize.h"

namespace piton::PITON_ISA {

// The quantization of one subgroup of one row of a tile: its scale, the sum of its int8 values,
// and the accumulator's initial value.
struct ActScale {
  float scale, total;
  uint32_t start;
};

// The half of a `Format` that packs x. `Dot` is an `IntegerDot`.
template <class Dot>
class IntegerActivations {
 public:
  using Element = Dot::Element;
  struct Prepared {
    float* x;
    float scale, offset;  // Unused if each subgroup has its own scale.
    float mean_product;   // The dot product with the means that standardizing removed.
  };

  // `subgroup_size` is 16 or a multiple of 32. Packing has added `bias` to each weight.
  IntegerActivations(const PitonWeight& weight, PitonDtype x, int64_t subgroup_size, uint32_t bias)
      : planes(planes_for(weight.quantization.act_quant, x)),
        act_scale_floats(
            ceil_div(padded(weight.k), subgroup_size) * sizeof(ActScale) / sizeof(float) + 1),
        tile_rows(tile_rows_for(subgroup_size, planes)),
        weight_(weight),
        subgroup_size_(subgroup_size),
        bias_(bias) {}

  Prepared prepare(Row x, int64_t matrix, float* buffer) const {
    const PitonQuantization& quant = weight_.quantization;
    const int64_t padded_k = padded(weight_.k);
    gather_row(x, 0, padded_k, buffer, 1, 0);
    if (quant.perm) {
      const int32_t* perm = quant.perm + matrix * weight_.k;
      for (int64_t at = 0; at < padded_k; ++at) {
        buffer[padded_k + at] = at < weight_.k ? buffer[perm[at]] : 0;
      }
      buffer += padded_k;
    }
    Prepared prepared{.x = buffer};
    if (quant.moments) prepared.mean_product = apply_moments(buffer, matrix);
    if (quant.act_quant == PITON_ACT_HADAMARD) hadamard_rotate(buffer, weight_.k);
    if (quant.act_quant == PITON_ACT_PER_TOKEN)
      prepared.scale = int8_scale({buffer, PITON_FLOAT32, padded_k});
    if (quant.act_quant == PITON_ACT_STATIC) {
      prepared.scale = quant.input_scale_offset[matrix][0];
      prepared.offset = quant.input_scale_offset[matrix][1];
    }
    return prepared;
  }

  void gather(const Prepared& prepared, const TileSlice<Element>& slice, int64_t row) const {
    const PitonActQuant act_quant = weight_.quantization.act_quant;
    const bool scale_per_subgroup =
        act_quant != PITON_ACT_PER_TOKEN && act_quant != PITON_ACT_STATIC;
    const float lowest = act_quant == PITON_ACT_STATIC ? -128 : -127;
    const uint64_t rows = slice.rows * planes, length = slice.chunks.size() * kPanel;
    const int64_t first = slice.chunks.begin * kPanel;
    ActScale* act_scales = act_scales_of(slice);
    mean_products_of(slice)[row] = prepared.mean_product;
    float* x = prepared.x + first;
    for (uint64_t start = 0; start < length; start += subgroup_size_, act_scales += rows) {
      const int64_t count = std::min<int64_t>(subgroup_size_, length - start);
      float scale =
          scale_per_subgroup ? int8_scale({x + start, PITON_FLOAT32, count}) : prepared.scale;
      for (int64_t into = row * planes; into < (row + 1) * planes; ++into, scale /= 254) {
        Ints totals{};
        for (uint64_t at = start; at < start + count; at += kLanes) {
          const Ints quantized = to_int8(unscaled(load(x + at), scale) + prepared.offset, lowest);
          Dot::arrange(slice.x + (at / kPanel * rows + into) * kPanel + at % kPanel, quantized);
          totals += quantized;
          if (planes > 1) store(x + at, fma(to_floats(quantized), splat(-scale), load(x + at)));
        }
        // Padding is quantized to the offset. Its weights are 0, but not once a zero point is
        // subtracted.
        const int64_t padding = std::max<int64_t>(first + start + count - weight_.k, 0);
        const int32_t excess = padding * to_int8(splat(prepared.offset))[0];
        act_scales[into] = {scale, float(sum_of(totals) - excess), Dot::start(totals, bias_)};
      }
    }
  }

  const int64_t planes, act_scale_floats, tile_rows;

 protected:
  // Returns the scales [subgroup][row] of a slice.
  ActScale* act_scales_of(const TileSlice<Element>& slice) const {
    return reinterpret_cast<ActScale*>(slice.act_scales) +
           slice.chunks.begin * kPanel / subgroup_size_ * slice.rows * planes;
  }

  PITON_INLINE void start_sums(const TileSlice<Element>& slice) const {
    const float* products = mean_products_of(slice);
    for (int64_t row = 0; row < slice.rows; ++row) {
      const Floats start = splat(slice.chunks.begin == 0 ? products[row] : 0);
      PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(slice.sums + row * kPanel + v * kLanes, start);
      }
    }
  }

  // Writes one subgroup's sums [row][32], with the values that a vector tile would have. They are
  // exact, so a tile may use the matrix unit whenever it has the rows for it.
  static void sum_on_matrix_unit(const Element* x, int64_t rows, int64_t chunks, const void* bytes,
                                 const ActScale* act_scales, Prefetcher& ahead,
                                 int64_t prefetch_steps, Words* sums) {
    multiply_matrices<Dot::kFlipsSign>(x, rows, chunks, bytes, ahead, prefetch_steps, sums);
    for (int64_t row = 0; row < rows; ++row) {
      PITON_UNROLL for (int v = 0; v < kVectors; ++v)* sums++ += act_scales[row].start;
    }
  }

  const PitonWeight& weight_;
  const int64_t subgroup_size_;

 private:
  static int64_t planes_for(PitonActQuant act_quant, PitonDtype x) {
    if (act_quant != PITON_ACT_NONE) return 1;
    return x == PITON_FLOAT32 ? 3 : 2;
  }

  static int64_t tile_rows_for(int64_t subgroup_size, int64_t planes) {
    if (kHasMatrixUnit && subgroup_size >= kMinMatrixDepth) return kMatrixRows;
    return planes == 1 && subgroup_size <= 128 ? kScalingTileRows : kTileRows;
  }

  // One float for each row of the tile, after the scales of all its subgroups.
  float* mean_products_of(const TileSlice<Element>& slice) const {
    return slice.act_scales + slice.rows * planes * (act_scale_floats - 1);
  }

  // Multiplies x by the weights' standard deviations. Returns its dot product with their means.
  float apply_moments(float* x, int64_t matrix) const {
    const int64_t padded_k = padded(weight_.k);
    const float* means = weight_.quantization.moments + matrix * 2 * padded_k;
    Floats sum{};
    for (int64_t at = 0; at < padded_k; at += kLanes) {
      sum = fma(load(x + at), load(means + at), sum);
      store(x + at, load(x + at) * load(means + padded_k + at));
    }
    return sum_of(sum);
  }

  const uint32_t bias_;
};

}  // namespace piton::PITON_ISA
