// The GEMM kernels for weights [N, K] that the float tile multiplies: plain floats, 12-bit bfloat16
// and FP8. A reader decodes each step of a panel in registers.
#pragma once

#include "kernels/compressed_reader.h"
#include "kernels/format.h"

namespace piton::PITON_ISA {

// Reads the steps of an FP8 panel as bfloat16, exactly but 256 times too small.
struct Fp8Reader {
  static constexpr int64_t kStepBytes = 2 * kPanel;
  static constexpr float kScaleCorrection = 256;

  Fp8Reader() = default;
  Fp8Reader(const PitonWeight& weight, int64_t panel)
      : at(static_cast<const uint8_t*>(weight.panels) + panel * kPanel * padded(weight.k)) {}

  PITON_INLINE void next(Step& step) {
    // With one more exponent bit, an FP8 value in the high byte is a float16, subnormals included.
    const auto decode = [](Halves bits) {
      using Signed [[gnu::vector_size(sizeof bits)]] = int16_t;
      return Words(from_float16(Halves(Signed(bits) >> 1) & 0xbf80));
    };
    PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Halves pairs = read<Halves>(at + 2 * v * kLanes);
      step[v] = decode(pairs << 8) >> 16 | decode(pairs);
    }
    at += kStepBytes;
  }

  const uint8_t* at;
};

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

template <class T, class Reader, class X = Operand<T>>
class FloatFormat {
  static constexpr bool kPlain = std::is_same_v<Reader, PanelReader<T>>;
  static constexpr bool kScaled = std::is_same_v<Reader, Fp8Reader>;

 public:
  using Element = X;
  struct Cursor {
    Reader reader;
    const T* plain;  // The decoded slice of the panel, for the tiles after the first.
    Scales scales;
  };
  static constexpr int64_t kStepBytes = Reader::kStepBytes;
  static constexpr int64_t kChunkBytes = kStepBytes * kPanel / kStepK<T>;
  static constexpr int64_t planes = 1, act_scale_floats = 0;

  FloatFormat(const PitonWeight& weight, PitonDtype)
      : subgroup_chunks(kScaled ? subgroup_size_of(weight) / kPanel : 1), weight_(weight) {}

  Cursor open(int64_t panel) const {
    return {Reader(weight_, panel), nullptr, kScaled ? Scales(weight_, panel) : Scales{}};
  }

  Row prepare(Row x, int64_t, float*) const { return x; }

  void gather(Row x, const TileSlice<X>& slice, int64_t row) const {
    gather_row(x, slice.chunks.begin * kPanel, slice.chunks.size() * kPanel, slice.x, slice.rows,
               row);
  }

  void multiply(const TileSlice<X>& slice, Cursor& cursor, Prefetcher& ahead) const {
    if (slice.visit != Visit::kLater) {
      cursor.plain = static_cast<const T*>(slice.saved);
      if constexpr (kPlain) cursor.plain = cursor.reader.at;
    }
    for_each_pass(slice.rows, [&]<class Pass>() {
      if (slice.visit == Visit::kLater) {
        run<Pass>(slice, PanelReader<T>(cursor.plain), cursor.scales, ahead);
        return;
      }
      if constexpr (!kPlain) {
        if (slice.visit == Visit::kFirst) {
          const SavingReader<Reader, Pass> saving{cursor.reader, static_cast<T*>(slice.saved)};
          const Reader end = run<Pass>(slice, saving, cursor.scales, ahead).source;
          if (Pass::kIsLast) cursor.reader = end;
          return;
        }
      }
      const Reader end = run<Pass>(slice, cursor.reader, cursor.scales, ahead);
      if (Pass::kIsLast) cursor.reader = end;
    });
  }

  const int64_t subgroup_chunks;

 private:
  // Returns the reader at the slice's end. It works on copies, which can stay in registers.
  template <class Pass, class Source>
  [[gnu::noinline, gnu::flatten]] Source run(const TileSlice<X>& slice, const Source& start,
                                             const Scales& panel_scales,
                                             Prefetcher& prefetcher) const {
    Source reader = start;
    Prefetcher ahead = prefetcher;
    Tile<T, Pass> tile;
    slice.chunks.begin > 0 ? tile.load_from(slice.sums) : tile.clear();
    if constexpr (kScaled) {
      tile.store_to(slice.sums);
      Scales scales = panel_scales.from(slice.chunks.begin);
      for (int64_t chunk = slice.chunks.begin; chunk < slice.chunks.end;
           chunk += subgroup_chunks, scales.skip(subgroup_chunks)) {
        tile.clear();
        tile.multiply(slice.x + (chunk - slice.chunks.begin) * Pass::kRows * kPanel,
                      std::min(subgroup_chunks, slice.chunks.end - chunk), reader, ahead);
        alignas(64) float subgroup_sums[Pass::kRows * kPanel];
        tile.store_to(subgroup_sums);
        add_scaled<Pass>(subgroup_sums, scales, slice.sums);
      }
    } else {
      tile.multiply(slice.x, slice.chunks.size(), reader, ahead);
      tile.store_to(slice.sums);
    }
    prefetcher = ahead;
    return Source(reader);
  }

  template <class Pass>
  [[gnu::noinline]] static void add_scaled(const float* from, const Scales& table, float* to) {
    Floats scales[kVectors];
    table.read_scales(scales);
    Pass::each([&](int row, int v) {
      const int at = row * kPanel + v * kLanes;
      store(to + at, fma(load(from + at), scales[v] * Reader::kScaleCorrection, load(to + at)));
    });
  }

  const PitonWeight& weight_;
};

// The kernels of PITON_WEIGHT_FORMATS, for activations of type X.
template <class X>
using PlainGemm = FloatFormat<X, PanelReader<X>>;
template <class X>
using CompressedGemm = FloatFormat<BFloat16, CompressedReader>;
template <class X>
using Fp8Gemm = FloatFormat<BFloat16, Fp8Reader, Operand<X>>;

}  // namespace piton::PITON_ISA
