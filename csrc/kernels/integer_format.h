// The GEMM kernels for int8 and int4 weights [N, K], which multiply x [M, K] quantized to int8.
//
// Products are summed exactly in int32 over a subgroup of K, and then scaled into a float32
// accumulator.
#pragma once

#include "kernels/integer_activations.h"

namespace piton::PITON_ISA {

template <int kBits>
class IntegerFormat : public IntegerActivations<IntegerDot<kBits>> {
  using Dot = IntegerDot<kBits>;
  using Activations = IntegerActivations<Dot>;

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
  using Activations::planes;
  static constexpr int64_t kStepBytes = 4 * kPanel, kChunkBytes = kPanel * kPanel * kBits / 8;

  IntegerFormat(const PitonWeight& weight, PitonDtype x)
      : Activations(weight, x, subgroup_size_of(weight), 1 << (kBits - 1)),
        subgroup_chunks(subgroup_size_of(weight) / kPanel) {}

  Cursor open(int64_t panel, int64_t) const {
    const PitonWeight& weight = this->weight_;
    const int64_t chunks = panel * ceil_div(weight.k, kPanel);
    return {static_cast<const std::byte*>(weight.panels) + chunks * kChunkBytes, {weight, panel}};
  }

  void multiply(const TileSlice<Element>& slice, const Cursor& cursor, Prefetcher& ahead) const {
    this->start_sums(slice);
    const int64_t rows = slice.rows * planes;
    Block block{.qweight = cursor.qweight + slice.chunks.begin * kChunkBytes,
                .x = slice.x,
                .act_scales = this->act_scales_of(slice)};
    Scales scales = cursor.scales.from(slice.chunks.begin * kPanel);
    if constexpr (kHasMatrixUnit) {
      if (rows > kTileRows) return multiply_on_matrix_unit(block, scales, slice, ahead);
    }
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

  const int64_t subgroup_chunks;

 private:
  void multiply_on_matrix_unit(Block block, Scales scales, const TileSlice<Element>& slice,
                               Prefetcher& ahead) const {
    const int64_t rows = slice.rows * planes;
    const auto add = scales.has_zeros() ? adder<true>() : adder<false>();
    Words* widened = static_cast<Words*>(slice.saved);
    for (int64_t left = slice.chunks.size(); left > 0; left -= block.chunks) {
      block.chunks = std::min(left, subgroup_chunks);
      if (kBits == 4 && slice.visit != Visit::kLater) widen(block, widened);
      Words sums[kMatrixRows * kVectors];
      const void* bytes = kBits == 4 ? static_cast<const void*>(widened) : block.qweight;
      this->sum_on_matrix_unit(block.x, rows, block.chunks, bytes, block.act_scales, ahead,
                               kChunkBytes / kStepBytes, sums);
      (this->*add)(block, sums, scales, slice);
      block.qweight += block.chunks * kChunkBytes;
      block.x += block.chunks * rows * kPanel;
      block.act_scales += rows;
      // Only later tiles need a subgroup again.
      if (slice.visit != Visit::kOnly) widened += block.chunks * kPanel * kPanel / sizeof(Words);
    }
  }

  static void widen(const Block& block, Words* bytes) {
    for (int64_t at = 0; at < block.chunks * kChunkBytes; at += kStepBytes) {
      PITON_UNROLL for (int i = 0; i < Dot::kParts * kVectors; ++i) {
        *bytes++ =
            Dot::part(read<Words>(block.qweight + at + i % kVectors * sizeof(Words)), i / kVectors);
      }
    }
  }

  template <bool kHasZeros>
  auto adder() const {
    if (planes == 1) return &IntegerFormat::add_scaled<1, kHasZeros>;
    if (planes == 2) return &IntegerFormat::add_scaled<2, kHasZeros>;
    return &IntegerFormat::add_scaled<3, kHasZeros>;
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
};

// The kernels of PITON_WEIGHT_FORMATS. They quantize activations of any type.
template <class X>
using Int8Gemm = IntegerFormat<8>;
template <class X>
using Int4Gemm = IntegerFormat<4>;

}  // namespace piton::PITON_ISA
