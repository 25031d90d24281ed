// The GEMM kernels for int8 and int4 weights [N, K], which multiply x [M, K] quantized to int8.
//
// Products are summed exactly in int32 over a subgroup of K, and then scaled into a float32
// accumulator. For weight-only quantization a row of x becomes several planes: the row in int8, and
// its quantization error in int8 again. A 16-bit row takes two planes, and a float32 row three.
#pragma once

#include "kernels/format.h"
#include "kernels/hadamard.h"
#include "kernels/integer_dot.h"
#include "kernels/quantize.h"

namespace piton::PITON_ISA {

template <int kBits>
class IntegerFormat {
  using Dot = IntegerDot<kBits>;

  // The quantization of one subgroup of one row of a tile: its scale, the sum of its int8 values,
  // and the accumulator's initial value.
  struct ActScale {
    float scale, total;
    uint32_t start;
  };

  // How many subgroups are summed before any is scaled.
  static constexpr int64_t kBlockSubgroups = 8;
  struct Block {
    const std::byte* qweight;
    const Dot::Element* x;
    const ActScale* act_scales;
    int64_t chunks;
  };

  // Writes each subgroup's exact sums, as [subgroup][row][32].
  struct ExactSink {
    template <class Pass>
    PITON_INLINE void take(const Words (&sums)[Pass::kRows][kVectors], const ActScale*) {
      Pass::each([&](int row, int v) { out[row * kVectors + v] = sums[row][v]; });
      out += Pass::kRows * kVectors;
    }

    Words* out;
  };

  // Scales each subgroup's sums into the floats [row][32] at once, with the bits of add_scaled().
  struct ScalingSink {
    template <class Pass>
    PITON_INLINE void take(const Words (&sums)[Pass::kRows][kVectors], const ActScale* act_scales) {
      Floats scales[kVectors];
      table.read_scales(scales);
      table.skip(subgroup_chunks * kPanel);
      Pass::each([&](int row, int v) {
        float* total = out + row * kPanel + v * kLanes;
        store(total, fma(Dot::total(sums[row][v]), scales[v] * act_scales[row].scale, load(total)));
      });
    }

    float* out;
    Scales table;
    int64_t subgroup_chunks;
  };
  // Only AVX-512 VNNI has the registers for ScalingSink. Elsewhere it would spill the tile.
  static constexpr bool kScalesInTile = kHasByteDot && kLanes == 16;

 public:
  using Element = Dot::Element;
  struct Cursor {
    const std::byte* qweight;
    Scales scales;
  };
  struct Prepared {
    float* x;
    float scale, offset;  // Unused if each subgroup has its own scale.
    float mean_product;   // The dot product with the means that standardizing removed.
  };
  static constexpr int64_t kStepBytes = 4 * kPanel, kChunkBytes = kPanel * kPanel * kBits / 8;

  IntegerFormat(const PitonWeight& weight, PitonDtype x)
      : planes(planes_for(weight.quantization.act_quant, x)),
        subgroup_chunks(subgroup_size_of(weight) / kPanel),
        act_scale_floats(
            ceil_div(weight.k, subgroup_chunks * kPanel) * sizeof(ActScale) / sizeof(float) + 1),
        weight_(weight) {}

  Cursor open(int64_t panel) const {
    const int64_t chunks = panel * ceil_div(weight_.k, kPanel);
    return {static_cast<const std::byte*>(weight_.panels) + chunks * kChunkBytes, {weight_, panel}};
  }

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
    if (quant.act_quant == PITON_ACT_HADAMARD) {
      const float product = quant.moments ? apply_moments(buffer, matrix) : 0;
      hadamard_rotate(buffer, weight_.k);
      return {.x = buffer, .mean_product = product};
    }
    if (quant.act_quant == PITON_ACT_STATIC)
      return {buffer, quant.input_scale_offset[matrix][0], quant.input_scale_offset[matrix][1]};
    return {buffer, quant.act_quant == PITON_ACT_PER_TOKEN
                        ? int8_scale({buffer, PITON_FLOAT32, padded_k})
                        : 0};
  }

  void gather(const Prepared& prepared, const TileSlice<Element>& slice, int64_t row) const {
    const PitonActQuant act_quant = weight_.quantization.act_quant;
    const bool scale_per_subgroup =
        act_quant != PITON_ACT_PER_TOKEN && act_quant != PITON_ACT_STATIC;
    const float lowest = act_quant == PITON_ACT_STATIC ? -128 : -127;
    const int64_t rows = slice.rows * planes;
    ActScale* act_scales = act_scales_of(slice);
    mean_products_of(slice)[row] = prepared.mean_product;
    for (int64_t chunk = slice.chunks.begin; chunk < slice.chunks.end; chunk += subgroup_chunks) {
      const int64_t chunks = std::min(subgroup_chunks, slice.chunks.end - chunk);
      float* x = prepared.x + chunk * kPanel;
      Element* tile = slice.x + (chunk - slice.chunks.begin) * rows * kPanel;
      float scale =
          scale_per_subgroup ? int8_scale({x, PITON_FLOAT32, chunks * kPanel}) : prepared.scale;
      for (int64_t into = row * planes; into < (row + 1) * planes; ++into, scale /= 254) {
        Ints totals{};
        for (int64_t nth = 0; nth < chunks; ++nth) {
          PITON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
            float* from = x + nth * kPanel + lane;
            const Ints quantized = to_int8(unscaled(load(from), scale) + prepared.offset, lowest);
            Dot::arrange(tile + (nth * rows + into) * kPanel + lane, quantized);
            totals += quantized;
            if (planes > 1) store(from, fma(to_floats(quantized), splat(-scale), load(from)));
          }
        }
        // Padding is quantized to the offset. Its weights are 0, but not once a zero point is
        // subtracted.
        const int64_t padding = std::max<int64_t>((chunk + chunks) * kPanel - weight_.k, 0);
        const int32_t excess = padding * to_int8(splat(prepared.offset))[0];
        act_scales[into] = {scale, float(sum_of(totals) - excess), Dot::start(totals)};
      }
      act_scales += rows;
    }
  }

  void multiply(const TileSlice<Element>& slice, const Cursor& cursor, Prefetcher& ahead) const {
    if (slice.chunks.begin == 0) start_sums(slice);
    const int64_t rows = slice.rows * planes;
    Block block{.qweight = cursor.qweight + slice.chunks.begin * kChunkBytes,
                .x = slice.x,
                .act_scales = act_scales_of(slice)};
    Scales scales = cursor.scales.from(slice.chunks.begin * kPanel);
    if constexpr (kScalesInTile) {
      if (planes == 1 && !scales.has_zeros()) {
        block.chunks = slice.chunks.size();
        return for_each_pass(rows, [&]<class Pass>() {
          sum_subgroups<Pass>(block, ScalingSink{slice.sums, scales, subgroup_chunks}, ahead);
        });
      }
    }
    for (int64_t left = slice.chunks.size(); left > 0; left -= block.chunks) {
      alignas(64) Words sums[kBlockSubgroups * kTileRows * kVectors];
      block.chunks = std::min(left, kBlockSubgroups * subgroup_chunks);
      for_each_pass(rows,
                    [&]<class Pass>() { sum_subgroups<Pass>(block, ExactSink{sums}, ahead); });
      const auto add = scales.has_zeros() ? adder<true>() : adder<false>();
      (this->*add)(block, sums, scales, slice);
      block.qweight += block.chunks * kChunkBytes;
      block.x += block.chunks * rows * kPanel;
      block.act_scales += kBlockSubgroups * rows;
    }
  }

  const int64_t planes, subgroup_chunks, act_scale_floats;

 private:
  static int64_t planes_for(PitonActQuant act_quant, PitonDtype x) {
    if (act_quant != PITON_ACT_NONE) return 1;
    return x == PITON_FLOAT32 ? 3 : 2;
  }

  template <bool kHasZeros>
  auto adder() const {
    if (planes == 1) return &IntegerFormat::add_scaled<1, kHasZeros>;
    if (planes == 2) return &IntegerFormat::add_scaled<2, kHasZeros>;
    return &IntegerFormat::add_scaled<3, kHasZeros>;
  }

  ActScale* act_scales_of(const TileSlice<Element>& slice) const {
    return reinterpret_cast<ActScale*>(slice.act_scales) +
           slice.chunks.begin / subgroup_chunks * slice.rows * planes;
  }

  // One float for each row of the tile, after the scales of all its subgroups.
  float* mean_products_of(const TileSlice<Element>& slice) const {
    return slice.act_scales + slice.rows * planes * (act_scale_floats - 1);
  }

  PITON_INLINE void start_sums(const TileSlice<Element>& slice) const {
    const float* products = mean_products_of(slice);
    for (int64_t row = 0; row < slice.rows; ++row) {
      const Floats start = splat(products[row]);
      PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(slice.sums + row * kPanel + v * kLanes, start);
      }
    }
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

  template <class Pass, class Sink>
  [[gnu::noinline, gnu::flatten]] void sum_subgroups(const Block& block, const Sink& first,
                                                     Prefetcher& prefetcher) const {
    constexpr int kRows = Pass::kRows, kPerWord = 4 / sizeof(Element);
    Prefetcher ahead = prefetcher;
    Sink sink = first;
    auto [qweight, x, act_scales, left] = block;
    for (const int64_t stride = subgroup_chunks; left > 0; left -= stride, act_scales += kRows) {
      Words sums[kRows][kVectors];
      Pass::each([&](int row, int v) { sums[row][v] = act_scales[row].start + Words{}; });
      const std::byte* const end = qweight + std::min(stride, left) * kChunkBytes;
      do {
        PITON_UNROLL for (int step = 0; step < kChunkBytes / kStepBytes; ++step) {
          ahead.next<Pass>();
          PITON_UNROLL for (int index = 0; index < Dot::kParts; ++index, x += kPerWord) {
            // Reloads the weights for each part, since no register is free to keep them.
            asm("" : "+r"(qweight));
            Step parts;
            Pass::each_vector([&](int v) {
              parts[v] = Dot::part(read<Words>(qweight + v * sizeof(Words)), index);
            });
            Pass::each([&](int row, int v) {
              const Words elements = read<uint32_t>(x + row * kPanel) + Words{};
              sums[row][v] = Dot::add(sums[row][v], parts[v], elements);
            });
          }
          qweight += kStepBytes;
        }
        x += (kRows - 1) * kPanel;
      } while (qweight != end);
      sink.template take<Pass>(sums, act_scales);
    }
    prefetcher = ahead;
  }

  template <int kPlanes, bool kHasZeros>
  [[gnu::flatten]] void add_scaled(const Block& block, const Words* sums, Scales& table,
                                   const TileSlice<Element>& slice) const {
    Floats scales[kBlockSubgroups][kVectors], zeros[kBlockSubgroups][kVectors];
    int64_t num_subgroups = 0;
    for (; num_subgroups * subgroup_chunks < block.chunks;
         ++num_subgroups, table.skip(subgroup_chunks * kPanel)) {
      table.read_scales(scales[num_subgroups]);
      if (kHasZeros) table.read_zeros(zeros[num_subgroups]);
    }
    const int64_t rows = slice.rows * kPlanes;
    for (int64_t row = 0; row < slice.rows; ++row) {
      float* out = slice.sums + row * kPanel;
      Floats totals[kVectors];
      PITON_UNROLL for (int v = 0; v < kVectors; ++v) totals[v] = load(out + v * kLanes);
      for (int64_t subgroup = 0, at = row * kPlanes; subgroup < num_subgroups;
           ++subgroup, at += rows) {
        PITON_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
          const ActScale& act = block.act_scales[at + plane];
          PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
            Floats product = Dot::total(sums[(at + plane) * kVectors + v]);
            if (kHasZeros) product = fma(-zeros[subgroup][v], splat(act.total), product);
            totals[v] = fma(product, scales[subgroup][v] * act.scale, totals[v]);
          }
        }
      }
      PITON_UNROLL for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, totals[v]);
    }
  }

  const PitonWeight& weight_;
};

// The kernels of PITON_WEIGHT_FORMATS. They quantize activations of any type.
template <class X>
using Int8Gemm = IntegerFormat<8>;
template <class X>
using Int4Gemm = IntegerFormat<4>;

}  // namespace piton::PITON_ISA
