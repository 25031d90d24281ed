// The blockwise Hadamard rotation of PITON_ACT_HADAMARD, bit for bit as quant/hadamard.py defines
// it.
//
// It spreads an activation outlier over a block of K, so that the outlier no longer sets the int8
// scale of its neighbors. The weights have had the same orthogonal transform, so the GEMM's result
// is unchanged.
#pragma once

#include <array>
#include <bit>

#include "kernels/simd.h"

namespace piton::PITON_ISA {

template <int kSize>
class HadamardBlocks {
 public:
  // The last block ends with the row, and so may overlap the one before it.
  static void rotate(float* x, int64_t length) {
    for (int64_t at = 0; at < length; at += kSize) block<false>(x + std::min(at, length - kSize));
  }

  static void unrotate(float* x, int64_t length) {
    for (int64_t at = (length - 1) / kSize * kSize; at >= 0; at -= kSize) {
      block<true>(x + std::min(at, length - kSize));
    }
  }

  // Rotates the lanes of `x` each on its own: element k of a lane's row is in x[k].
  static void rotate_lanes(Floats* x, int64_t length) {
    for (int64_t at = 0; at < length; at += kSize) {
      Floats* block = x + std::min(at, length - kSize);
      for (int k = 0; k < kSize; ++k) block[k] *= kFactors[k];
      for (int distance = 1; distance < kSize; distance *= 2) {
        for (int pair = 0; pair < kSize / 2; ++pair) {
          const int k = pair + (pair & -distance);
          const Floats low = block[k], high = block[k + distance];
          block[k] = low + high;
          block[k + distance] = low - high;
        }
      }
    }
  }

 private:
  static constexpr int kCount = kSize / kLanes, kStages = std::countr_zero(unsigned{kCount});

  // kSize^-1/2, with the signs of the Rudin-Shapiro sequence.
  static constexpr std::array<float, kSize> kFactors = [] {
    const float size = kSize == 128 ? 0x1.6a09e6p-4f : kSize == 64 ? 0.125f : 0x1.6a09e6p-3f;
    std::array<float, kSize> factors;
    for (unsigned k = 0; k < kSize; ++k) factors[k] = std::popcount(k & k >> 1) % 2 ? -size : size;
    return factors;
  }();

  // The butterflies between the lanes of one vector.
  template <int kDistance = 1>
  PITON_INLINE static Floats within(Floats x) {
    if constexpr (kDistance == kLanes) {
      return x;
    } else {
      const Floats signs = (lanes() & kDistance) ? splat(-1) : splat(1);
      return within<2 * kDistance>(fma(x, signs, permute<partner<kDistance>>(x)));
    }
  }

  template <bool kInverse>
  PITON_INLINE static void block(float* x) {
    Floats parts[kCount];
    PITON_UNROLL for (int v = 0; v < kCount; ++v) {
      const Floats part = load(x + v * kLanes);
      parts[v] = within(kInverse ? part : part * load(kFactors.data() + v * kLanes));
    }
    PITON_UNROLL for (int stage = 0; stage < kStages; ++stage) {
      PITON_UNROLL for (int v = 0; v < kCount; ++v) {
        if (v >> stage & 1) continue;
        const Floats low = parts[v], high = parts[v | 1 << stage];
        parts[v] = low + high;
        parts[v | 1 << stage] = low - high;
      }
    }
    PITON_UNROLL for (int v = 0; v < kCount; ++v) {
      store(x + v * kLanes, kInverse ? parts[v] * load(kFactors.data() + v * kLanes) : parts[v]);
    }
  }
};

// These functions work in place, and leave a row of fewer than 32 elements unchanged.
inline void hadamard_rotate(float* x, int64_t length) {
  if (length >= 128) return HadamardBlocks<128>::rotate(x, length);
  if (length >= 64) return HadamardBlocks<64>::rotate(x, length);
  if (length >= 32) return HadamardBlocks<32>::rotate(x, length);
}

inline void hadamard_rotate_lanes(Floats* x, int64_t length) {
  if (length >= 128) return HadamardBlocks<128>::rotate_lanes(x, length);
  if (length >= 64) return HadamardBlocks<64>::rotate_lanes(x, length);
  if (length >= 32) return HadamardBlocks<32>::rotate_lanes(x, length);
}

inline void hadamard_unrotate(float* x, int64_t length) {
  if (length >= 128) return HadamardBlocks<128>::unrotate(x, length);
  if (length >= 64) return HadamardBlocks<64>::unrotate(x, length);
  if (length >= 32) return HadamardBlocks<32>::unrotate(x, length);
}

}  // namespace piton::PITON_ISA
