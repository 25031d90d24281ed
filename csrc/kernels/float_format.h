// The GEMM kernels for weights [N, K] that the float tile multiplies: plain floats and 12-bit
// bfloat16. A reader decodes each step of a panel in registers.
#pragma once

#include "kernels/compressed_reader.h"
#include "kernels/format.h"

namespace piton::PITON_ISA {

// Saves what it reads as a plain panel, so that only a slab's first tile pays for decoding.
template <class Source, class Pass>
struct SavingReader {
  PITON_INLINE void next(Step& step) {
    source.next(step);
    Pass::each_vector([&](int v) { write(saved + 2 * v * kLanes, step[v]); });
    saved += kStepWeights;
  }

  Source source;
  BFloat16* saved;
};

template <class T, class Reader>
class FloatFormat {
  using X = Operand<T>;
  static constexpr bool kPlain = std::is_same_v<Reader, PanelReader<T>>;

 public:
  using Element = X;
  struct Cursor {
    Reader reader, start;  // At the next slice, and at the current one.
    const T* plain;        // The current slice as a plain panel, once the first tile has saved it.
  };
  static constexpr int64_t kStepBytes = Reader::kStepBytes;
  static constexpr int64_t kChunkBytes = kStepBytes * kPanel / kStepK<T>;
  static constexpr int64_t planes = 1, subgroup_chunks = 1, act_scale_floats = 0;
  static constexpr int64_t tile_rows = kOnMatrixUnit<T> ? kMatrixRows : kTileRows;

  FloatFormat(const PitonWeight& weight, PitonDtype) : weight_(weight) {}

  Cursor open(int64_t panel, int64_t chunk) const {
    return {.reader = Reader(weight_, panel, chunk * kPanel)};
  }

  Row prepare(Row x, int64_t, float*) const { return x; }

  void gather(Row x, const TileSlice<X>& slice, int64_t row) const {
    gather_row(x, slice.chunks.begin * kPanel, slice.chunks.size() * kPanel, slice.x, slice.rows,
               row);
  }

  void multiply(const TileSlice<X>& slice, Cursor& cursor, Prefetcher& ahead) const {
    if (slice.visit != Visit::kLater) {
      cursor.start = cursor.reader;
      cursor.plain = static_cast<const T*>(slice.saved);
      if constexpr (kPlain) cursor.plain = cursor.reader.at;
    }
    if constexpr (kOnMatrixUnit<T>) {
      if (slice.visit != Visit::kLater) pass_over(slice, cursor.reader, ahead);
      // A lone tile has prefetched while it decoded.
      const int64_t steps = !kPlain && slice.visit == Visit::kOnly ? 0 : kPanel / kStepK<T>;
      multiply_matrices(slice.x, slice.rows, slice.chunks.size(), cursor.plain, ahead, steps,
                        slice.sums);
    } else {
      multiply_vectors(slice, cursor, ahead);
    }
  }

 private:
  // So few tiles each decode the panel, which on Zen 5 is faster than saving it.
  static constexpr int64_t kMaxDecodingTiles = kLanes == 16 ? 4 : 1;

  // Moves the reader to the slice's end, and saves a compressed panel as a plain one on the way.
  static void pass_over(const TileSlice<X>& slice, Reader& position, Prefetcher& ahead) {
    if constexpr (kPlain) {
      position.at += slice.chunks.size() * kPanel * kPanel;
    } else {
      SavingReader<Reader, Pass<1, 0>> reader{position, static_cast<T*>(slice.saved)};
      for (int64_t left = slice.chunks.size() * kPanel / kStepK<T>; left > 0; --left) {
        Step step;
        reader.next(step);
        if (slice.visit == Visit::kOnly) ahead.next<Pass<1, 0>>();
      }
      position = reader.source;
    }
  }

  void multiply_vectors(const TileSlice<X>& slice, Cursor& cursor, Prefetcher& ahead) const {
    for_each_pass(slice.rows, [&]<class Pass>() {
      if constexpr (!kPlain) {
        if (slice.tiles <= kMaxDecodingTiles) {
          cursor.reader = run<Pass>(slice, cursor.start, ahead);
          return;
        }
        if (slice.visit == Visit::kFirst) {
          const SavingReader<Reader, Pass> saving{cursor.start, static_cast<T*>(slice.saved)};
          cursor.reader = run<Pass>(slice, saving, ahead).source;
          return;
        }
      }
      [[maybe_unused]] const PanelReader<T> end =
          run<Pass>(slice, PanelReader<T>(cursor.plain), ahead);
      if constexpr (kPlain) cursor.reader = end;
    });
  }

  // Returns the reader at the slice's end. It works on copies, which can stay in registers.
  template <class Pass, class Source>
  [[gnu::noinline, gnu::flatten]] Source run(const TileSlice<X>& slice, const Source& start,
                                             Prefetcher& prefetcher) const {
    Source reader = start;
    Prefetcher ahead = prefetcher;
    Tile<T, Pass> tile;
    tile.clear();
    tile.multiply(slice.x, slice.chunks.size(), reader, ahead);
    tile.store_to(slice.sums);
    prefetcher = ahead;
    return Source(reader);
  }

  const PitonWeight& weight_;
};

// The kernels of PITON_WEIGHT_FORMATS, for activations of type X.
template <class X>
using PlainGemm = FloatFormat<X, PanelReader<X>>;
template <class X>
using CompressedGemm = FloatFormat<BFloat16, CompressedReader>;

}  // namespace piton::PITON_ISA
