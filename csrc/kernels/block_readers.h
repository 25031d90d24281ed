// Reads the codes and the scales of a weight of blocks. weights/blocks.h has the layout.
#pragma once

#include "kernels/tile.h"
#include "weights/blocks.h"

namespace piton::PITON_ISA {

constexpr int kChunkSteps = 8;

// A reader of codes gives one step's word of a chunk. Each of its bytes is a level plus bias(), and
// has kByteBits bits.
template <int kBits>
struct UniformCodes {
  static constexpr int kByteBits = kBits, kChunkBytes = kPanel * kPanel * kBits / 8;

  // With offsets, narrow codes are unsigned.
  static int bias(const PitonBlocks& blocks) {
    return blocks.has_offsets && kBits < 8 ? 0 : 1 << (kBits - 1);
  }

  PITON_INLINE static Words word(const std::byte* chunk, int step, int v) {
    constexpr int kLow = std::bit_floor(unsigned{kBits}), kHigh = kBits - kLow;
    const Words low = field<kLow, 0>(chunk, step, v);
    if constexpr (kHigh == 0) {
      return low;
    } else {
      return low | field<kHigh, kLow>(chunk + kLow * kVectors * sizeof(Words), step, v);
    }
  }

 private:
  // Returns a field of kWidth bits, moved to bit kTo of each byte.
  template <int kWidth, int kTo>
  PITON_INLINE static Words field(const std::byte* rows, int step, int v) {
    constexpr int kPerByte = 8 / kWidth;
    const Words bytes = read<Words>(rows + (step / kPerByte * kVectors + v) * sizeof(Words));
    const int shift = step % kPerByte * kWidth - kTo;
    return (shift < 0 ? bytes << -shift : bytes >> shift) &
           (((1u << kWidth) - 1) << kTo) * 0x01010101;
  }
};

template <PitonLevels kLevels>
struct TableCodes {
  static constexpr int kByteBits = kLevels == PITON_LEVELS_IQ4_NL ? 8 : 7;
  static constexpr int kChunkBytes = UniformCodes<4>::kChunkBytes, kBias = 1 << (kByteBits - 1);

  static int bias(const PitonBlocks&) { return kBias; }

  PITON_INLINE static Words word(const std::byte* chunk, int step, int v) {
    static constexpr auto kBiased = [] {
      std::array<uint8_t, 16> biased;
      for (int code = 0; code < 16; ++code) biased[code] = levels_of(kLevels)[code] + kBias;
      return biased;
    }();
    return look_up_bytes(kBiased, UniformCodes<4>::word(chunk, step, v));
  }
};

// Calls body.template operator()<Codes>() with the reader of a weight's codes.
template <class Body>
PITON_INLINE auto with_codes(const PitonBlocks& blocks, const Body& body) {
  if (blocks.levels == PITON_LEVELS_IQ4_NL)
    return body.template operator()<TableCodes<PITON_LEVELS_IQ4_NL>>();
  if (blocks.levels == PITON_LEVELS_NORMAL)
    return body.template operator()<TableCodes<PITON_LEVELS_NORMAL>>();
  if (blocks.bits == 2) return body.template operator()<UniformCodes<2>>();
  if (blocks.bits == 3) return body.template operator()<UniformCodes<3>>();
  if (blocks.bits == 4) return body.template operator()<UniformCodes<4>>();
  if (blocks.bits == 5) return body.template operator()<UniformCodes<5>>();
  if (blocks.bits == 6) return body.template operator()<UniformCodes<6>>();
  return body.template operator()<UniformCodes<8>>();
}

// Turns one panel's scales and offsets into floats.
class BlockScales {
 public:
  explicit BlockScales(const PitonWeight& weight)
      : parts(1 + weight.blocks.has_offsets),
        weight_(weight),
        num_groups_(num_groups_of(weight)),
        num_blocks_(num_blocks_of(weight)),
        blocks_per_group_(weight.quantization.group_size / weight.blocks.block_size) {}

  // Writes [count][parts][32] floats, for the blocks from `first` on.
  void widen(int64_t panel, int64_t first, int64_t count, float* to) const {
    with_dtype(weight_.dtype, [&]<class T>() {
      const T* groups =
          static_cast<const T*>(weight_.quantization.scales) + panel * num_groups_ * parts * kPanel;
      const int64_t block = panel * num_blocks_ + first;
      if (!weight_.blocks.factors) return copy(groups + first * parts * kPanel, count * parts, to);
      if (parts == 1) return multiply<1, false>(groups, block, first, count, to);
      if (has_nibble_factors(weight_.blocks))
        return multiply<2, true>(groups, block, first, count, to);
      multiply<2, false>(groups, block, first, count, to);
    });
  }

  const int64_t parts;

 private:
  static constexpr int64_t kAheadBytes = 1024;

  template <class T>
  PITON_INLINE static void copy(const T* from, int64_t rows, float* to) {
    for (; rows > 0; --rows, from += kPanel, to += kPanel) {
      prefetch_at(from, kAheadBytes);
      PITON_UNROLL for (int at = 0; at < kPanel; at += kLanes) store(to + at, load(from + at));
    }
  }

  template <int kParts, bool kNibbles, class T>
  PITON_INLINE void multiply(const T* group, int64_t block, int64_t first, int64_t count,
                             float* to) const {
    constexpr int kBytes = (kNibbles ? 1 : kParts) * kPanel;
    const int8_t* factors = weight_.blocks.factors + block * kBytes;
    const int64_t per_group = blocks_per_group_;
    group += first / per_group * kParts * kPanel;
    for (int64_t left = per_group - first % per_group; count > 0; left = per_group) {
      Floats shared[kParts * kVectors];
      PITON_UNROLL for (int v = 0; v < kParts * kVectors; ++v) {
        shared[v] = load(group + v * kLanes);
      }
      PITON_UNROLL for (size_t at = 0; at < kParts * kPanel * sizeof(T); at += 64) {
        prefetch_at(group, kAheadBytes / 2 + at);
      }
      for (; left > 0 && count > 0; --left, --count, factors += kBytes, to += kParts * kPanel) {
        prefetch_at(factors, kAheadBytes);
        PITON_UNROLL for (int v = 0; v < kParts * kVectors; ++v) {
          const int8_t* from = factors + v * kLanes % kBytes;
          const Floats factor =
              kNibbles ? to_floats(load_ints(from) >> v / kVectors * 4 & 15) : load(from);
          store(to + v * kLanes, shared[v] * factor);
        }
      }
      group += kParts * kPanel;
    }
  }

  const PitonWeight& weight_;
  const int64_t num_groups_, num_blocks_, blocks_per_group_;
};

}  // namespace piton::PITON_ISA
