// Weights that the float tile multiplies: plain, compressed and float8.
#pragma once

#include "kernels/compressed_reader.h"
#include "kernels/format.h"

namespace piton::PITON_ISA {

// Gives the steps of a float8 panel in bfloat16, exactly, but 256 times too small.
struct Float8Reader {
  static constexpr int64_t kStepBytes = 2 * kPanel;
  static constexpr float kShortfall = 256;

  Float8Reader() = default;
  Float8Reader(const PitonWeight& weight, int64_t panel)
      : at(static_cast<const uint8_t*>(weight.panels) + panel * kPanel * padded(weight.depth)) {}

  PITON_INLINE void next(Step& step) {
    // With one more exponent bit, a code in the high byte is a float16, subnormals included.
    const auto decode = [](Halves codes) {
      using Signed [[gnu::vector_size(sizeof codes)]] = int16_t;
      return Words(from_float16(Halves(Signed(codes) >> 1) & 0xbf80));
    };
    PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Halves pairs = read<Halves>(at + 2 * v * kLanes);
      step[v] = decode(pairs << 8) >> 16 | decode(pairs);
    }
    at += kStepBytes;
  }

  const uint8_t* at;
};

// Keeps what it reads as a plain panel, so that only a slab's first tile pays for restoring it.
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
  static constexpr bool kScaled = std::is_same_v<Reader, Float8Reader>;

 public:
  using Element = X;
  struct Cursor {
    Reader reader;
    const T* plain;  // The current piece, for the tiles after the first.
    Scales scales;
  };
  static constexpr int64_t kStepBytes = Reader::kStepBytes;
  static constexpr int64_t kChunkBytes = kStepBytes * kPanel / kStepDepth<T>;
  static constexpr int64_t planes = 1, note_floats = 0;

  FloatFormat(const PitonWeight& weight, PitonType)
      : unit(kScaled ? span_of(weight) / kPanel : 1), weight_(weight) {}

  Cursor open(int64_t panel) const {
    return {Reader(weight_, panel), nullptr, kScaled ? Scales(weight_, panel) : Scales{}};
  }

  Row prepare(Row x, int64_t, float*) const { return x; }

  void gather(Row x, const Piece<X>& piece, int64_t row) const {
    gather_row(x, piece.chunks.begin * kPanel, piece.chunks.size() * kPanel, piece.x, piece.rows,
               row);
  }

  void multiply(const Piece<X>& piece, Cursor& cursor, Prefetcher& ahead) const {
    if (piece.turn != Turn::kLater) {
      cursor.plain = static_cast<const T*>(piece.saved);
      if constexpr (kPlain) cursor.plain = cursor.reader.at;
    }
    for_each_pass(piece.rows, [&]<class Pass>() {
      if (piece.turn == Turn::kLater) {
        run<Pass>(piece, PanelReader<T>(cursor.plain), cursor.scales, ahead);
        return;
      }
      if constexpr (!kPlain) {
        if (piece.turn == Turn::kFirst) {
          const SavingReader<Reader, Pass> saving{cursor.reader, static_cast<T*>(piece.saved)};
          const Reader end = run<Pass>(piece, saving, cursor.scales, ahead).source;
          if (Pass::kIsLast) cursor.reader = end;
          return;
        }
      }
      const Reader end = run<Pass>(piece, cursor.reader, cursor.scales, ahead);
      if (Pass::kIsLast) cursor.reader = end;
    });
  }

  const int64_t unit;

 private:
  // Returns the reader at the piece's end. It works on copies, which can stay in registers.
  template <class Pass, class Source>
  [[gnu::noinline, gnu::flatten]] Source run(const Piece<X>& piece, const Source& start,
                                             const Scales& panel_scales,
                                             Prefetcher& prefetcher) const {
    Source reader = start;
    Prefetcher ahead = prefetcher;
    Tile<T, Pass> tile;
    piece.chunks.begin > 0 ? tile.load_from(piece.sums) : tile.clear();
    if constexpr (kScaled) {
      tile.store_to(piece.sums);
      Scales scales = panel_scales.from(piece.chunks.begin);
      for (int64_t chunk = piece.chunks.begin; chunk < piece.chunks.end;
           chunk += unit, scales.skip(unit)) {
        tile.clear();
        tile.multiply(piece.x + (chunk - piece.chunks.begin) * Pass::kRows * kPanel,
                      std::min(unit, piece.chunks.end - chunk), reader, ahead);
        alignas(64) float span_sums[Pass::kRows * kPanel];
        tile.store_to(span_sums);
        add_scaled<Pass>(span_sums, scales, piece.sums);
      }
    } else {
      tile.multiply(piece.x, piece.chunks.size(), reader, ahead);
      tile.store_to(piece.sums);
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
      store(to + at, fma(load(from + at), scales[v] * Reader::kShortfall, load(to + at)));
    });
  }

  const PitonWeight& weight_;
};

}  // namespace piton::PITON_ISA
