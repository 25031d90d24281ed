// Elementary functions and activations on vectors, accurate to a few ULP of a float.
#pragma once

#include "kernels/simd.h"

namespace piton::PITON_ISA {

// Coefficients from the constant term up.
template <class... Rest>
PITON_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return fma(polynomial(x, rest...), x, splat(first));
  }
}

// e^x for x <= 0. Exactly 1 at 0, and exactly 0 below -87.
PITON_INLINE Floats exp(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that with its bias in the low bits.
  const Floats magic = splat(0x1.8p23f + 127);
  const Floats biased = fma(x, splat(1.44269504f), magic);
  const Floats power = biased - magic;
  // ln 2 in two parts, of which the first multiplies exactly.
  const Floats rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));
  const Floats series = polynomial(rest, 1, 1, 0.5f, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720);
  return x < -87.f ? Floats{} : series * Floats(Words(biased) << 23);
}

// 2^(x * scale) for x <= 0, to a relative error of 3e-6, which 16-bit floats do not show. Exactly 1
// at 0, and exactly 0 where it would be subnormal.
PITON_INLINE Floats coarse_exp2(Floats x, float scale) {
  const Floats magic = splat(0x1.8p23f + 127);
  const Floats biased = fma(x, splat(scale), magic);
  const Floats rest = fma(x, splat(scale), magic - biased);
  const Floats series = polynomial(rest, 1, 0.69312419f, 0.24024099f, 0.055906427f, 0.0095828534f);
  return biased < magic - 125 ? Floats{} : series * Floats(Words(biased) << 23);
}

// log((1 + s) / (1 - s)) for |s| <= 0.172.
PITON_INLINE Floats log_ratio(Floats s) {
  return s * polynomial(s * s, 2, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
}

// For positive, normal x.
PITON_INLINE Floats log(Floats x) {
  const Ints power = (Ints(x) - Ints(splat(0.70710678f))) >> 23;
  const Floats near_one = Floats(Words(x) - (Words(power) << 23));
  return fma(to_floats(power), splat(0.69314718f), log_ratio((near_one - 1) / (near_one + 1)));
}

PITON_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }

PITON_INLINE Floats sigmoid(Floats x) {
  const Floats decay = exp(-abs(x));
  return (x < 0 ? decay : 1) / (1 + decay);
}

// log(1 + e^x)
PITON_INLINE Floats softplus(Floats x) {
  const Floats small = exp(-abs(x));
  return max(Floats{}, x) + (small < 0.41f ? log_ratio(small / (2 + small)) : log(1 + small));
}

PITON_INLINE Floats tanh(Floats x) {
  // The sigmoid form cancels near 0.
  const Floats series = x * polynomial(x * x, 1, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
  return abs(x) < 0.25f ? series : 2 * sigmoid(2 * x) - 1;
}

// The standard normal distribution function, by Abramowitz and Stegun's formula 26.2.17.
PITON_INLINE Floats normal_cdf(Floats x) {
  const Floats t = 1 / fma(abs(x), splat(0.2316419f), splat(1));
  const Floats density = 0.39894228f * exp(-0.5f * x * x);
  const Floats tail =
      density * t *
      polynomial(t, 0.319381530f, -0.356563782f, 1.781477937f, -1.821255978f, 1.330274429f);
  return x < 0 ? tail : 1 - tail;
}

PITON_INLINE Floats apply_activation(PitonActivation activation, Floats x) {
  switch (activation) {
    case PITON_SILU:
      return x * sigmoid(x);
    case PITON_GELU:
      return x * normal_cdf(x);
    case PITON_GELU_TANH:
      return x * sigmoid(1.59576912f * x * fma(x * x, splat(0.044715f), splat(1)));
    case PITON_TANH:
      return tanh(x);
    case PITON_QUICK_GELU:
      return x * sigmoid(1.702f * x);
    case PITON_SIGMOID:
      return sigmoid(x);
    case PITON_SOFTPLUS:
      return softplus(x);
    case PITON_RELU:
      return max(Floats{}, x);
    case PITON_RELU2:
      return max(Floats{}, x) * max(Floats{}, x);
    default:
      return x;
  }
}

constexpr bool has_gate_projection(const PitonGate& gate) {
  return gate.activation != PITON_IDENTITY && gate.form != PITON_GATE_NONE;
}

PITON_INLINE Floats apply_gate(const PitonGate& gate, Floats x, Floats up) {
  if (gate.form == PITON_GATE_SOFT_CAP) {
    if (gate.up_limit != 0) up = gate.up_limit * tanh(up / gate.up_limit);
    return gate.limit * tanh(x / gate.limit) * apply_activation(gate.activation, x) * up;
  }
  if (gate.limit != 0 && gate.form == PITON_GATE_CLAMP_INPUT) x = min(splat(gate.limit), x);
  x = apply_activation(gate.activation, x);
  if (gate.form == PITON_GATE_CLAMP_OUTPUT) x = min(splat(gate.limit), x);
  if (gate.up_limit != 0) up = min(splat(gate.up_limit), max(splat(-gate.up_limit), up));
  return x * (gate.shift != 0 ? up + gate.shift : up);
}

}  // namespace piton::PITON_ISA
