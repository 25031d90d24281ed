// Weights of 8-bit or 4-bit integers, which meet rows rounded to int8.
//
// Products are summed exactly over a span of the depth, and then scaled into a float sum. A row
// that must not be rounded becomes two: itself in 8 bits, and what that left over in 8 more. One
// of float32 becomes three.
#pragma once

#include "kernels/format.h"
#include "kernels/hadamard.h"
#include "kernels/integer_dot.h"
#include "kernels/rounding.h"

namespace piton::PITON_ISA {

template <int kBits>
class IntegerFormat {
  using Dot = IntegerDot<kBits>;

  // Of one span of one row of a tile.
  struct Note {
    float scale, total;
    uint32_t start;
  };

  // The spans that are summed before any is scaled.
  static constexpr int64_t kBlockSpans = 8;
  struct Block {
    const std::byte* codes;
    const Dot::Element* x;
    const Note* notes;
    int64_t chunks;
  };

  // Writes each span's exact sums, as [span][row][32].
  struct ExactSink {
    template <class Pass>
    PITON_INLINE void take(const Words (&sums)[Pass::kRows][kVectors], const Note*) {
      Pass::each([&](int row, int v) { out[row * kVectors + v] = sums[row][v]; });
      out += Pass::kRows * kVectors;
    }

    Words* out;
  };

  // Scales each span's sums into the floats [row][32] at once, with the bits of add_scaled().
  struct ScalingSink {
    template <class Pass>
    PITON_INLINE void take(const Words (&sums)[Pass::kRows][kVectors], const Note* notes) {
      Floats scales[kVectors];
      table.read_scales(scales);
      table.skip(unit);
      Pass::each([&](int row, int v) {
        float* total = out + row * kPanel + v * kLanes;
        store(total, fma(Dot::total(sums[row][v]), scales[v] * notes[row].scale, load(total)));
      });
    }

    float* out;
    Scales table;
    int64_t unit;
  };
  // Elsewhere that would spill the tile's registers.
  static constexpr bool kScalesInTile = kHasByteDot && kLanes == 16;

 public:
  using Element = Dot::Element;
  struct Cursor {
    const std::byte* codes;
    Scales scales;
  };
  struct Prepared {
    float* x;
    float scale, offset;  // Unless each span has its own.
    float mean_product;   // With the means that standardizing took from the weights.
  };
  static constexpr int64_t kStepBytes = 4 * kPanel, kChunkBytes = kPanel * kPanel * kBits / 8;

  IntegerFormat(const PitonWeight& weight, PitonType x)
      : planes(planes_for(weight.quantization.rounding, x)),
        unit(span_of(weight) / kPanel),
        note_floats(ceil_div(weight.depth, unit * kPanel) * sizeof(Note) / sizeof(float) + 1),
        weight_(weight) {}

  Cursor open(int64_t panel) const {
    const int64_t chunks = panel * ceil_div(weight_.depth, kPanel);
    return {static_cast<const std::byte*>(weight_.panels) + chunks * kChunkBytes, {weight_, panel}};
  }

  Prepared prepare(Row x, int64_t matrix, float* buffer) const {
    const PitonQuantization& how = weight_.quantization;
    const int64_t depth = padded(weight_.depth);
    gather_row(x, 0, depth, buffer, 1, 0);
    if (how.order) {
      const int32_t* order = how.order + matrix * weight_.depth;
      for (int64_t at = 0; at < depth; ++at) {
        buffer[depth + at] = at < weight_.depth ? buffer[order[at]] : 0;
      }
      buffer += depth;
    }
    if (how.rounding == PITON_ROTATED) {
      const float product = how.moments ? apply_moments(buffer, matrix) : 0;
      hadamard_rotate(buffer, weight_.depth);
      return {.x = buffer, .mean_product = product};
    }
    if (how.rounding == PITON_STATIC) return {buffer, how.inputs[matrix][0], how.inputs[matrix][1]};
    return {buffer, how.rounding == PITON_BY_ROW ? int8_scale({buffer, PITON_FLOAT32, depth}) : 0};
  }

  void gather(const Prepared& prepared, const Piece<Element>& piece, int64_t row) const {
    const PitonRounding rounding = weight_.quantization.rounding;
    const bool own_scale = rounding != PITON_BY_ROW && rounding != PITON_STATIC;
    const float lowest = rounding == PITON_STATIC ? -128 : -127;
    const int64_t rows = piece.rows * planes;
    Note* notes = notes_of(piece);
    mean_products_of(piece)[row] = prepared.mean_product;
    for (int64_t chunk = piece.chunks.begin; chunk < piece.chunks.end; chunk += unit) {
      const int64_t chunks = std::min(unit, piece.chunks.end - chunk);
      float* x = prepared.x + chunk * kPanel;
      Element* tile = piece.x + (chunk - piece.chunks.begin) * rows * kPanel;
      float scale = own_scale ? int8_scale({x, PITON_FLOAT32, chunks * kPanel}) : prepared.scale;
      for (int64_t into = row * planes; into < (row + 1) * planes; ++into, scale /= 254) {
        Ints totals{};
        for (int64_t nth = 0; nth < chunks; ++nth) {
          PITON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
            float* from = x + nth * kPanel + lane;
            const Ints codes = to_int8(unscaled(load(from), scale) + prepared.offset, lowest);
            Dot::arrange(tile + (nth * rows + into) * kPanel + lane, codes);
            totals += codes;
            if (planes > 1) store(from, fma(to_floats(codes), splat(-scale), load(from)));
          }
        }
        // The padding has the offset for its code. Its weights are 0, but not once a zero is taken.
        const int64_t padding = std::max<int64_t>((chunk + chunks) * kPanel - weight_.depth, 0);
        const int32_t excess = padding * to_int8(splat(prepared.offset))[0];
        notes[into] = {scale, float(sum_of(totals) - excess), Dot::start(totals)};
      }
      notes += rows;
    }
  }

  void multiply(const Piece<Element>& piece, const Cursor& cursor, Prefetcher& ahead) const {
    if (piece.chunks.begin == 0) start_sums(piece);
    const int64_t rows = piece.rows * planes;
    Block block{.codes = cursor.codes + piece.chunks.begin * kChunkBytes,
                .x = piece.x,
                .notes = notes_of(piece)};
    Scales scales = cursor.scales.from(piece.chunks.begin);
    if constexpr (kScalesInTile) {
      if (planes == 1 && !scales.has_zeros()) {
        block.chunks = piece.chunks.size();
        return for_each_pass(rows, [&]<class Pass>() {
          sum_spans<Pass>(block, ScalingSink{piece.sums, scales, unit}, ahead);
        });
      }
    }
    for (int64_t left = piece.chunks.size(); left > 0; left -= block.chunks) {
      alignas(64) Words sums[kBlockSpans * kTileRows * kVectors];
      block.chunks = std::min(left, kBlockSpans * unit);
      for_each_pass(rows, [&]<class Pass>() { sum_spans<Pass>(block, ExactSink{sums}, ahead); });
      const auto add = scales.has_zeros() ? adder<true>() : adder<false>();
      (this->*add)(block, sums, scales, piece);
      block.codes += block.chunks * kChunkBytes;
      block.x += block.chunks * rows * kPanel;
      block.notes += kBlockSpans * rows;
    }
  }

  const int64_t planes, unit, note_floats;

 private:
  static int64_t planes_for(PitonRounding rounding, PitonType x) {
    if (rounding != PITON_UNROUNDED) return 1;
    return x == PITON_FLOAT32 ? 3 : 2;
  }

  template <bool kHasZeros>
  auto adder() const {
    if (planes == 1) return &IntegerFormat::add_scaled<1, kHasZeros>;
    if (planes == 2) return &IntegerFormat::add_scaled<2, kHasZeros>;
    return &IntegerFormat::add_scaled<3, kHasZeros>;
  }

  Note* notes_of(const Piece<Element>& piece) const {
    return reinterpret_cast<Note*>(piece.notes) + piece.chunks.begin / unit * piece.rows * planes;
  }

  // One for each row of the tile, after the notes of all its spans.
  float* mean_products_of(const Piece<Element>& piece) const {
    return piece.notes + piece.rows * planes * (note_floats - 1);
  }

  PITON_INLINE void start_sums(const Piece<Element>& piece) const {
    const float* products = mean_products_of(piece);
    for (int64_t row = 0; row < piece.rows; ++row) {
      const Floats start = splat(products[row]);
      PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(piece.sums + row * kPanel + v * kLanes, start);
      }
    }
  }

  // Multiplies x by the weights' standard deviations. Returns its dot product with their means.
  float apply_moments(float* x, int64_t matrix) const {
    const int64_t depth = padded(weight_.depth);
    const float* means = weight_.quantization.moments + matrix * 2 * depth;
    Floats sum{};
    for (int64_t at = 0; at < depth; at += kLanes) {
      sum = fma(load(x + at), load(means + at), sum);
      store(x + at, load(x + at) * load(means + depth + at));
    }
    return sum_of(sum);
  }

  template <class Pass, class Sink>
  [[gnu::noinline, gnu::flatten]] void sum_spans(const Block& block, const Sink& first,
                                                 Prefetcher& prefetcher) const {
    constexpr int kRows = Pass::kRows, kPerWord = 4 / sizeof(Element);
    Prefetcher ahead = prefetcher;
    Sink sink = first;
    auto [codes, x, notes, left] = block;
    for (const int64_t span = unit; left > 0; left -= span, notes += kRows) {
      Words sums[kRows][kVectors];
      Pass::each([&](int row, int v) { sums[row][v] = notes[row].start + Words{}; });
      const std::byte* const end = codes + std::min(span, left) * kChunkBytes;
      do {
        PITON_UNROLL for (int step = 0; step < kChunkBytes / kStepBytes; ++step) {
          ahead.next<Pass>();
          PITON_UNROLL for (int index = 0; index < Dot::kParts; ++index, x += kPerWord) {
            // Reads the codes again for each part, since no register is free to keep them.
            asm("" : "+r"(codes));
            Step parts;
            Pass::each_vector([&](int v) {
              parts[v] = Dot::part(read<Words>(codes + v * sizeof(Words)), index);
            });
            Pass::each([&](int row, int v) {
              const Words elements = read<uint32_t>(x + row * kPanel) + Words{};
              sums[row][v] = Dot::add(sums[row][v], parts[v], elements);
            });
          }
          codes += kStepBytes;
        }
        x += (kRows - 1) * kPanel;
      } while (codes != end);
      sink.template take<Pass>(sums, notes);
    }
    prefetcher = ahead;
  }

  template <int kPlanes, bool kHasZeros>
  [[gnu::flatten]] void add_scaled(const Block& block, const Words* sums, Scales& table,
                                   const Piece<Element>& piece) const {
    Floats scales[kBlockSpans][kVectors], zeros[kBlockSpans][kVectors];
    int64_t spans = 0;
    for (; spans * unit < block.chunks; ++spans, table.skip(unit)) {
      table.read_scales(scales[spans]);
      if (kHasZeros) table.read_zeros(zeros[spans]);
    }
    const int64_t rows = piece.rows * kPlanes;
    for (int64_t row = 0; row < piece.rows; ++row) {
      float* out = piece.sums + row * kPanel;
      Floats totals[kVectors];
      PITON_UNROLL for (int v = 0; v < kVectors; ++v) totals[v] = load(out + v * kLanes);
      for (int64_t span = 0, at = row * kPlanes; span < spans; ++span, at += rows) {
        PITON_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
          const Note& note = block.notes[at + plane];
          PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
            Floats product = Dot::total(sums[(at + plane) * kVectors + v]);
            if (kHasZeros) product = fma(-zeros[span][v], splat(note.total), product);
            totals[v] = fma(product, scales[span][v] * note.scale, totals[v]);
          }
        }
      }
      PITON_UNROLL for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, totals[v]);
    }
  }

  const PitonWeight& weight_;
};

}  // namespace piton::PITON_ISA
