// Rounds to the levels of a weight of blocks, for the quantizers that write one.
#pragma once

#include "kernels/simd.h"
#include "weights/blocks.h"

namespace piton::PITON_ISA {

struct Rounded {
  Floats level;
  Ints code;
};

struct UniformGrid {
  PITON_INLINE Rounded round(Floats x) const {
    const Ints code = nearest(min(max(x, splat(lowest)), splat(highest)));
    return {to_floats(code), code};
  }

  float lowest, highest;
};

struct NormalGrid {
  static constexpr Levels kLevels = levels_of(PITON_LEVELS_NORMAL);
  static constexpr float lowest = kLevels.front(), highest = kLevels.back();

  PITON_INLINE Rounded round(Floats x) const {
#if defined(__AVX512F__)
    // A binary search, since one instruction looks each lane up in a table of 16 floats.
    const Floats levels = load(kLevels.data());
    const Floats bounds = 0.5f * (levels + _mm512_permutexvar_ps(__m512i(lanes() - 1), levels));
    Ints found{};
    PITON_UNROLL for (int step = 8; step > 0; step /= 2) {
      found = x > _mm512_permutexvar_ps(__m512i(found + step), bounds) ? found + step : found;
    }
    return {_mm512_permutexvar_ps(__m512i(found), levels), found};
#else
    Rounded result{splat(lowest), Ints{}};
    PITON_UNROLL for (int code = 1; code < 16; ++code) {
      const Ints is_above = x > 0.5f * (kLevels[code - 1] + kLevels[code]);
      result.level = is_above ? splat(kLevels[code]) : result.level;
      result.code -= is_above;
    }
    return result;
#endif
  }
};

// Calls body(grid) with the grid of these levels, which must be uniform or normal.
template <class Body>
void with_grid(const PitonBlocks& blocks, const Body& body) {
  if (blocks.levels == PITON_LEVELS_NORMAL) return body(NormalGrid{});
  const float half = 1 << (blocks.bits - 1);
  body(UniformGrid{-half, half - 1});
}

}  // namespace piton::PITON_ISA
