// Symmetric quantization of floats to int8, for activations and the KV cache.
#pragma once

#include <bit>

#include "kernels/functions.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {

// Returns the scale that maps a row's largest magnitude to 127, or NaN if the row holds a NaN.
PITON_INLINE float int8_scale(Row x) {
  // As integers, magnitudes keep their order and NaN is above them all.
  const auto higher = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints peak{};
  for (int64_t at = 0; at < x.width; at += kLanes) peak = higher(peak, Ints(abs(x.load(at))));
  return std::bit_cast<float>(reduce(peak, higher)) / 127;
}

// Zeros stay zeros when their scale is 0.
PITON_INLINE Floats unscaled(Floats x, float scale) { return x / (scale == 0 ? 1 : scale); }

PITON_INLINE Ints to_int8(Floats x, float lowest = -128) {
  return nearest(min(max(x, splat(lowest)), splat(127)));
}

}  // namespace piton::PITON_ISA
