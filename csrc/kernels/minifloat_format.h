// The GEMM kernels for FP8 and FP4 weights [N, K], which multiply x [M, K] without quantizing it.
//
// The weights are widened to bfloat16 for the float tile. Products are summed over a subgroup of K
// in the tile's registers, and then scaled into the float32 sums.
#pragma once

#include "kernels/format.h"
#include "kernels/minifloat_readers.h"

namespace piton::PITON_ISA {

// Adds the products of kCount consecutive subgroups, each of `length` k from `first` on, to
// `slice.sums`. Each subgroup is one chain of sums, so the result does not depend on kCount.
// With kSaves, it also saves the widened weights, for a `DecodedReader`.
template <int kCount, bool kSaves, class Pass, class X, class Reader>
PITON_INLINE void add_subgroups(const TileSlice<X>& slice, Reader reader, uint64_t first,
                                uint64_t length, Scales& table, float correction,
                                Prefetcher& ahead) {
  constexpr int kRows = Pass::kRows;
  Tile<BFloat16, Pass> tiles[kCount];
  PITON_UNROLL for (auto& tile : tiles) tile.clear();
  _Pragma("GCC unroll 1") for (uint64_t run = first; run < first + length; run += kRunK) {
    PITON_UNROLL for (int index = 0; index < kRunSteps; ++index) {
      PITON_UNROLL for (int chain = 0; chain < kCount; ++chain) {
        const uint64_t k = run + chain * length;
        const X* x = slice.x + k / kPanel * (kRows - 1) * kPanel + k;
        const Reader weights{reader.at + k / kRunK * Reader::kRunBytes};
        if (index % 2 == 0) ahead.next<Pass>();
        // A tall tile is one of many, so its x is no longer in the L1 cache.
        if (kRows > 8) prefetch_at(slice.x, 4096 + (k + 2 * index) * kRows * sizeof(X));
        Step step;
        Pass::each_vector([&](int v) { step[v] = weights.vector(index, v); });
        if constexpr (kSaves) {
          Words* saved =
              static_cast<Words*>(slice.saved) + (k / kStepK<BFloat16> + index) * kVectors;
          Pass::each_vector([&](int v) { write(saved + v, step[v]); });
        }
        tiles[chain].add(x + index * kStepK<BFloat16>, step);
      }
    }
  }
  PITON_UNROLL for (auto& tile : tiles) {
    Floats scales[kVectors];
    table.read_scales(scales);
    table.skip(length);
    Pass::each([&](int row, int v) {
      float* total = slice.sums + row * kPanel + v * kLanes;
      store(total, fma(tile.sums[row][v], scales[v] * correction, load(total)));
    });
  }
}

// Adds the product of a slice with a panel to `slice.sums`. The scales are multiplied by
// `correction`. It works on copies of the cursors, which can stay in registers.
template <bool kSaves, class Pass, class X, class Reader>
[[gnu::noinline, gnu::flatten]] void multiply_subgroups(const TileSlice<X> slice, Reader reader,
                                                        Scales table, int64_t subgroup_size,
                                                        float correction, Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  const int64_t size = slice.chunks.size() * kPanel;
  int64_t k = 0;
  // One row has too few sums to hide the latency of the multiply instruction. Two long subgroups
  // would be read too far apart for the prefetcher.
  if constexpr (Pass::kRows == 1) {
    for (; subgroup_size <= kPanel && k + 2 * subgroup_size <= size; k += 2 * subgroup_size) {
      add_subgroups<2, kSaves, Pass>(slice, reader, k, subgroup_size, table, correction, ahead);
    }
  }
  for (; k < size; k += subgroup_size) {
    const int64_t length = std::min(subgroup_size, size - k);
    add_subgroups<1, kSaves, Pass>(slice, reader, k, length, table, correction, ahead);
  }
  prefetcher = ahead;
}

template <class Reader, class X>
class MinifloatFormat {
 public:
  using Element = X;
  struct Cursor {
    const uint8_t* panel;
    Scales scales;
  };
  // The prefetcher advances twice in a run.
  static constexpr int64_t kStepBytes = Reader::kRunBytes / 2;
  static constexpr int64_t kChunkBytes = Reader::kRunBytes * kPanel / kRunK;
  static constexpr int64_t planes = 1, act_scale_floats = 0;

  MinifloatFormat(const PitonWeight& weight, PitonDtype)
      : subgroup_chunks(ceil_div(subgroup_size_of(weight), kPanel)),
        tile_rows(kOnMatrixUnit<X> && subgroup_size_of(weight) >= kMinMatrixDepth ? kMatrixRows
                                                                                  : kTileRows),
        subgroup_size_(subgroup_size_of(weight)),
        weight_(weight) {}

  Cursor open(int64_t panel, int64_t) const {
    const int64_t chunks = panel * ceil_div(weight_.k, kPanel);
    return {static_cast<const uint8_t*>(weight_.panels) + chunks * kChunkBytes, {weight_, panel}};
  }

  Row prepare(Row x, int64_t, float*) const { return x; }

  void gather(Row x, const TileSlice<X>& slice, int64_t row) const {
    gather_row(x, slice.chunks.begin * kPanel, slice.chunks.size() * kPanel, slice.x, slice.rows,
               row);
  }

  void multiply(const TileSlice<X>& slice, const Cursor& cursor, Prefetcher& ahead) const {
    const Reader reader{cursor.panel + slice.chunks.begin * kChunkBytes};
    const Scales scales = cursor.scales.from(slice.chunks.begin * kPanel);
    std::fill_n(slice.sums, slice.rows * kPanel, 0);
    if constexpr (kOnMatrixUnit<X>) {
      if (tile_rows == kMatrixRows) return multiply_on_matrix_unit(slice, reader, scales, ahead);
    }
    // Only the first of a slab's tiles pays for decoding.
    for_each_pass(slice.rows, [&]<class Pass>() {
      const auto run = [&]<bool kSaves>(auto source) {
        multiply_subgroups<kSaves, Pass>(slice, source, scales, subgroup_size_,
                                         Reader::kScaleCorrection, ahead);
      };
      if (slice.visit == Visit::kOnly) return run.template operator()<false>(reader);
      if (slice.visit == Visit::kFirst) return run.template operator()<true>(reader);
      run.template operator()<false>(DecodedReader{static_cast<const uint8_t*>(slice.saved)});
    });
  }

  const int64_t subgroup_chunks, tile_rows;

 private:
  void multiply_on_matrix_unit(const TileSlice<X>& slice, Reader reader, Scales table,
                               Prefetcher& ahead) const {
    for (int64_t chunk = 0; chunk < slice.chunks.size(); chunk += subgroup_chunks) {
      const int64_t chunks = std::min(subgroup_chunks, slice.chunks.size() - chunk);
      // Only later tiles need a subgroup again.
      X* decoded =
          static_cast<X*>(slice.saved) + (slice.visit != Visit::kOnly) * chunk * kPanel * kPanel;
      if (slice.visit != Visit::kLater) decode({reader.at + chunk * kChunkBytes}, chunks, decoded);
      Floats sums[kMatrixRows * kVectors], scales[kVectors];
      multiply_matrices(slice.x + chunk * slice.rows * kPanel, slice.rows, chunks, decoded, ahead,
                        kChunkBytes / kStepBytes, sums);
      table.read_scales(scales);
      table.skip(chunks * kPanel);
      for (int64_t v = 0; v < slice.rows * kVectors; ++v) {
        float* total = slice.sums + v * kLanes;
        store(total, fma(sums[v], scales[v % kVectors] * Reader::kScaleCorrection, load(total)));
      }
    }
  }

  static void decode(Reader reader, int64_t chunks, void* decoded) {
    Words* to = static_cast<Words*>(decoded);
    for (int64_t k = 0; k < chunks * kPanel; k += kRunK) {
      PITON_UNROLL for (int step = 0; step < kRunSteps; ++step) {
        PITON_UNROLL for (int v = 0; v < kVectors; ++v) write(to++, reader.vector(step, v));
      }
      reader.at += Reader::kRunBytes;
    }
  }

  const int64_t subgroup_size_;
  const PitonWeight& weight_;
};

// The kernels of PITON_WEIGHT_FORMATS, for activations of type X.
template <class X>
using Fp8Gemm = MinifloatFormat<Fp8Reader, Operand<X>>;
template <class X>
using Fp4Gemm = MinifloatFormat<Fp4Reader, Operand<X>>;

}  // namespace piton::PITON_ISA
