// Symmetric quantization of floats to int8 or FP8, for activations and the KV cache.
#pragma once

#include "kernels/functions.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {

// Returns a row's largest magnitude, or NaN if the row holds a NaN.
PITON_INLINE float peak_of(Row x) {
  // As integers, magnitudes keep their order and NaN is above them all.
  const auto higher = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints peak{};
  for (int64_t at = 0; at < x.width; at += kLanes) peak = higher(peak, Ints(abs(x.load(at))));
  return std::bit_cast<float>(reduce(peak, higher));
}

PITON_INLINE float int8_scale(Row x) { return peak_of(x) / 127; }

// Returns the power of two that maps a row's largest magnitude to [128, 256).
PITON_INLINE float fp8_scale(Row x) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(peak_of(x)) & 0x7f800000) / 128;
}

// Zeros stay zeros when their scale is 0.
PITON_INLINE Floats unscaled(Floats x, float scale) { return x / (scale == 0 ? 1 : scale); }

PITON_INLINE Ints to_int8(Floats x, float lowest = -128) {
  return nearest(min(max(x, splat(lowest)), splat(127)));
}

// The bits of the nearest FP8 (E4M3) value, ties to even, for |x| <= 448.
PITON_INLINE Ints to_fp8(Floats x) {
  const Words bits = Words(abs(x));
  // The last place of 2^14 is the smallest FP8 value, so adding it rounds a subnormal.
  const Words subnormal = Words(abs(x) + 0x1p14f) - Words(splat(0x1p14f));
  const Words normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return Ints((abs(x) < 0x1p-6f ? subnormal : normal) | (Words(x) >> 24 & 0x80));
}

}  // namespace piton::PITON_ISA
