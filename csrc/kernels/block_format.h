// The GEMM kernel for a weight of blocks [N, K], which multiplies x [M, K] quantized to int8 with a
// scale for each block. Products are summed exactly over a block, and then scaled into the sums.
//
// It goes along K in pieces. The first tile to visit a piece widens its scales to floats and its
// codes to bytes, so all types share the later tiles' code. A small batch's tiles read the codes
// as they are.
#pragma once

#include "kernels/block_readers.h"
#include "kernels/integer_activations.h"

namespace piton::PITON_ISA {

// One tile's share of one piece.
template <class Element>
struct Piece {
  const std::byte* codes;
  const float* scales;  // [block][1 or 2][32]
  const Element* x;
  const ActScale* act_scales;
  float* sums;
  int64_t chunks, block_chunks;
  bool has_offsets;
};

// Scales one vector of a block's exact sums into `total`.
PITON_INLINE void add_block(Floats sums, Floats scales, bool has_offsets, Floats offsets,
                            const ActScale& act, float* total) {
  Floats product = sums * scales;
  if (has_offsets) product = fma(offsets, splat(act.total), product);
  store(total, fma(product, splat(act.scale), load(total)));
}

template <class Dot, class Codes, class Pass>
class BlockTile {
 public:
  using Element = Dot::Element;

  // kSplit is for blocks of half a chunk.
  template <bool kSplit>
  [[gnu::noinline, gnu::flatten]] static void multiply(const Piece<Element>& first,
                                                       Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;
    Piece<Element> piece = first;
    while (piece.chunks > 0) {
      BlockTile tile(piece);
      if constexpr (kSplit) {
        tile.add_steps<0, kChunkSteps / 2>(piece, ahead);
        tile.flush(piece);
        tile = BlockTile(piece);
        tile.add_steps<kChunkSteps / 2, kChunkSteps>(piece, ahead);
      } else {
        int64_t left = std::min(piece.block_chunks, piece.chunks);
        do tile.add_steps<0, kChunkSteps>(piece, ahead);
        while (--left);
      }
      tile.flush(piece);
    }
    prefetcher = ahead;
  }

 private:
  static constexpr int kRows = Pass::kRows, kPerWord = 4 / sizeof(Element);

  PITON_INLINE explicit BlockTile(const Piece<Element>& piece) {
    Pass::each([&](int row, int v) { sums_[row][v] = piece.act_scales[row].start + Words{}; });
  }

  // After a chunk's last step, `piece` begins at the next chunk.
  template <int kBegin, int kEnd>
  PITON_INLINE void add_steps(Piece<Element>& piece, Prefetcher& ahead) {
    PITON_UNROLL for (int step = kBegin; step < kEnd; ++step) {
      ahead.next<Pass>();
      PITON_UNROLL for (int index = 0; index < Dot::kByteParts; ++index) {
        // A tall tile has no register to keep weights in, so it must load them when it needs them.
        if (kRows > 4) asm volatile("" : "+r"(piece.codes));
        Step parts;
        Pass::each_vector(
            [&](int v) { parts[v] = Dot::byte_part(Codes::word(piece.codes, step, v), index); });
        const Element* x = piece.x + 4 * step + index * kPerWord;
        Pass::each([&](int row, int v) {
          const Words elements = read<uint32_t>(x + row * kPanel) + Words{};
          sums_[row][v] = Dot::add(sums_[row][v], parts[v], elements);
        });
      }
    }
    if constexpr (kEnd == kChunkSteps) {
      piece.codes += Codes::kChunkBytes;
      piece.x += kRows * kPanel;
      --piece.chunks;
    }
  }

  PITON_INLINE void flush(Piece<Element>& piece) const {
    piece.has_offsets ? flush<true>(piece) : flush<false>(piece);
  }

  template <bool kHasOffsets>
  PITON_INLINE void flush(Piece<Element>& piece) const {
    Floats scales[kVectors], offsets[kVectors] = {};
    Pass::each_vector([&](int v) {
      scales[v] = load(piece.scales + v * kLanes);
      if (kHasOffsets) offsets[v] = load(piece.scales + kPanel + v * kLanes);
    });
    Pass::each([&](int row, int v) {
      add_block(Dot::total(sums_[row][v]), scales[v], kHasOffsets, offsets[v],
                piece.act_scales[row], piece.sums + row * kPanel + v * kLanes);
    });
    piece.scales += (1 + kHasOffsets) * kPanel;
    piece.act_scales += kRows;
  }

  Words sums_[kRows][kVectors];
};

// Returns which `IntegerDot` takes bytes of this many bits. With VNNI one serves all.
constexpr int dot_bits_for(int byte_bits) {
  if (byte_bits == 8 || (kHasByteDot && !kSignedWeights)) return 8;
  return byte_bits > 4 || kHasByteDot ? 7 : 4;
}

template <class Codes>
class BlockFormat : public IntegerActivations<IntegerDot<dot_bits_for(Codes::kByteBits)>> {
  using Dot = IntegerDot<dot_bits_for(Codes::kByteBits)>;
  using Bytes = UniformCodes<8>;

 public:
  using Element = Dot::Element;
  using Cursor = int64_t;  // The panel.
  static constexpr int64_t kChunkBytes = Codes::kChunkBytes, kStepBytes = kChunkBytes / kChunkSteps;
  static constexpr int64_t subgroup_chunks = kPieceK / kPanel;

  BlockFormat(const PitonWeight& weight, PitonDtype x)
      : IntegerActivations<Dot>(weight, x, weight.blocks.block_size, Codes::bias(weight.blocks)),
        scales_(weight) {}

  Cursor open(int64_t panel, int64_t) const { return panel; }

  void multiply(const TileSlice<Element>& slice, Cursor panel, Prefetcher& ahead) const {
    this->start_sums(slice);
    if (this->planes == 1) return add_slice(slice, panel, ahead, slice.sums);
    alignas(64) float by_plane[kMatrixRows * kPanel];
    const int64_t rows = slice.rows * this->planes;
    std::fill_n(by_plane, rows * kPanel, 0);
    add_slice(slice, panel, ahead, by_plane);
    for (int64_t row = 0; row < rows; ++row) {
      PITON_UNROLL for (int at = 0; at < kPanel; at += kLanes) {
        float* total = slice.sums + row / this->planes * kPanel + at;
        store(total, load(total) + load(by_plane + row * kPanel + at));
      }
    }
  }

 private:
  // A slice's saved bytes, and then its scales, fit in the room that a slab has for them.
  static_assert(kPanel + 2 * kPanel * sizeof(float) / kMinBlockSize <= kSavedBytesPerK);

  // With more rows or tiles, widening the codes costs less than decoding them in each tile.
  // AVX-512's limits are tuned on Zen 5, which decodes on other execution units than it multiplies.
  static constexpr int kMaxDirectRows = kLanes == 16 ? kScalingTileRows : 4;
  static constexpr int kMaxDirectTiles = kLanes == 16 ? 12 : 1;

  // Adds to a row of `sums` for each plane of each row of x.
  void add_slice(const TileSlice<Element>& slice, Cursor panel, Prefetcher& ahead,
                 float* sums) const {
    const PitonWeight& weight = this->weight_;
    const int64_t rows = slice.rows * this->planes, block_size = weight.blocks.block_size;
    const int block_shift = std::countr_zero(uint64_t(block_size));
    const bool is_direct = slice.tiles <= kMaxDirectTiles && rows <= kMaxDirectRows;
    const bool is_first = slice.visit != Visit::kLater, is_only = slice.visit == Visit::kOnly;
    const auto* codes = static_cast<const std::byte*>(weight.panels) +
                        panel * ceil_div(weight.k, kPanel) * kChunkBytes;
    auto* bytes = static_cast<std::byte*>(slice.saved);
    auto* scales = reinterpret_cast<float*>(bytes + slice.chunks.size() * Bytes::kChunkBytes);
    Piece<Element> piece{.x = slice.x,
                         .act_scales = this->act_scales_of(slice),
                         .sums = sums,
                         .block_chunks = block_size / kPanel,
                         .has_offsets = weight.blocks.has_offsets};
    // Widening reads a whole piece before its tile prefetches anything.
    if (is_only && !is_direct) ahead.at += subgroup_chunks * kChunkBytes;
    for (int64_t chunk = slice.chunks.begin; chunk < slice.chunks.end; chunk += piece.chunks) {
      // A later tile has nothing to widen, and so takes the slice as one piece.
      piece.chunks =
          std::min(is_first ? subgroup_chunks : slice.chunks.size(), slice.chunks.end - chunk);
      piece.codes = codes + chunk * kChunkBytes;
      piece.scales = scales;
      const int64_t blocks = (piece.chunks * kPanel + block_size - 1) >> block_shift;
      if (is_first) scales_.widen(panel, chunk * kPanel >> block_shift, blocks, scales);
      if (!is_direct && !std::is_same_v<Codes, Bytes>) {
        if (is_first) widen(piece, reinterpret_cast<Words*>(bytes));
        piece.codes = bytes;
      }
      if (is_direct) {
        multiply_piece<Codes, kMaxDirectRows>(piece, rows, ahead);
      } else {
        multiply_bytes(piece, rows, ahead);
      }
      piece.x += piece.chunks * rows * kPanel;
      piece.act_scales += blocks * rows;
      if (is_only) continue;
      bytes += piece.chunks * Bytes::kChunkBytes;
      scales += blocks * scales_.parts * kPanel;
    }
  }

  PITON_INLINE void multiply_bytes(const Piece<Element>& piece, int64_t rows,
                                   Prefetcher& ahead) const {
    if constexpr (kHasMatrixUnit) {
      if (rows > kTileRows) return multiply_on_matrix_unit(piece, rows, ahead);
    }
    multiply_piece<Bytes, kTileRows>(piece, rows, ahead);
  }

  static void widen(const Piece<Element>& piece, Words* to) {
    const std::byte* const end = piece.codes + piece.chunks * kChunkBytes;
    for (const std::byte* chunk = piece.codes; chunk != end; chunk += kChunkBytes) {
      PITON_UNROLL for (int step = 0; step < kChunkSteps; ++step) {
        PITON_UNROLL for (int v = 0; v < kVectors; ++v)* to++ = Codes::word(chunk, step, v);
      }
    }
  }

  // The piece's codes must be bytes.
  void multiply_on_matrix_unit(Piece<Element> piece, int64_t rows, Prefetcher& ahead) const {
    for (; piece.chunks > 0; piece.chunks -= piece.block_chunks) {
      const int64_t chunks = std::min(piece.block_chunks, piece.chunks);
      Words sums[kMatrixRows * kVectors];
      this->sum_on_matrix_unit(piece.x, rows, chunks, piece.codes, piece.act_scales, ahead,
                               kChunkSteps, sums);
      for (int64_t v = 0; v < rows * kVectors; ++v) {
        const float* scales = piece.scales + v % kVectors * kLanes;
        const Floats offsets = piece.has_offsets ? load(scales + kPanel) : Floats{};
        add_block(Dot::total(sums[v]), load(scales), piece.has_offsets, offsets,
                  piece.act_scales[v / kVectors], piece.sums + v * kLanes);
      }
      piece.codes += chunks * Bytes::kChunkBytes;
      piece.x += chunks * rows * kPanel;
      piece.scales += (1 + piece.has_offsets) * kPanel;
      piece.act_scales += rows;
    }
  }

  template <class Reader, int kMaxRows>
  PITON_INLINE static void multiply_piece(const Piece<Element>& piece, int64_t rows,
                                          Prefetcher& ahead) {
    for_each_pass<kMaxRows>(rows, [&]<class Pass>() {
      using Tile = BlockTile<Dot, Reader, Pass>;
      if (piece.block_chunks) return Tile::template multiply<false>(piece, ahead);
      Tile::template multiply<true>(piece, ahead);
    });
  }

  const BlockScales scales_;
};

// The kernel of PITON_WEIGHT_FORMATS. It quantizes activations of any type.
struct AnyBlockFormat {
  template <class Body>
  static void with_format(const PitonWeight& weight, const Body& body) {
    with_codes(weight.blocks,
               [&]<class Codes>() { body.template operator()<BlockFormat<Codes>>(); });
  }
};
template <class X>
using BlockGemm = AnyBlockFormat;

}  // namespace piton::PITON_ISA
