// The panels of int8, int4, FP8 and FP4 weights [N, K]. A weight is (qweight - zero) * scale, with
// a scale and a zero for each column and quantization group of K.
//
// Integers are stored with half their range added, since the dot-product instructions take one
// operand unsigned. A step holds a 32-bit word for each of the panel's 32 columns: four consecutive
// k in its bytes, or eight in their low and then their high nibbles.
//
// FP8 (E4M3) weights are laid out like bfloat16 ones, with two k for each column in a step. FP4
// (E2M1) weights have a 32-bit word for each column and run of eight k: the even k in the nibbles
// of its low half, and the odd k in those of its high half.
#pragma once

#include <numeric>

#include "weights/panel.h"

namespace piton {

// The groups of FP8 and FP4 weights are multiples of this.
constexpr int64_t kRunK = 8;

constexpr bool is_minifloat(const PitonWeight& weight) {
  return weight.format == PITON_WEIGHT_FP8 || weight.format == PITON_WEIGHT_FP4;
}

constexpr bool is_quantized(const PitonWeight& weight) { return weight.quantization.scales; }

constexpr int64_t num_groups_of(const PitonWeight& weight) {
  return ceil_div(padded(weight.k), weight.quantization.group_size);
}

// The size of a subgroup: the stretch of K over which products are summed before the scales apply.
// It divides a quantization group. With per-group activation quantization, each subgroup of a row
// of x has its own scale.
constexpr int64_t subgroup_size_of(const PitonWeight& weight) {
  const PitonQuantization& quant = weight.quantization;
  const bool one_scale =
      quant.act_quant == PITON_ACT_PER_TOKEN || quant.act_quant == PITON_ACT_STATIC;
  // Without VNNI, int4 products are summed in 16 bits. Only static quantization gives -128.
  const int64_t longest = weight.format != PITON_WEIGHT_INT4    ? (one_scale ? 512 : 128)
                          : quant.act_quant == PITON_ACT_STATIC ? 32
                                                                : 64;
  return num_groups_of(weight) == 1 ? longest : std::gcd(longest, quant.group_size);
}

}  // namespace piton
