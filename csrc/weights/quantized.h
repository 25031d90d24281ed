// Panels of 8-bit and 4-bit codes. A weight is (code - zero) * scale.
//
// Integer codes are stored with half their range added, since the dot-product instructions take one
// side unsigned. A step holds a word for each column: four consecutive depths in its bytes, or
// eight in their low and then their high halves.
//
// Float8 codes (E4M3) lie like bfloat16 weights, two depths to a column.
#pragma once

#include <numeric>

#include "weights/panel.h"

namespace piton {

constexpr bool is_quantized(const PitonWeight& weight) { return weight.storage >= PITON_INT8; }

constexpr int64_t groups_of(const PitonWeight& weight) {
  return ceil_div(weight.depth, weight.quantization.group);
}

// The depth over which codes are summed before their scales apply. It divides a group.
constexpr int64_t span_of(const PitonWeight& weight) {
  const PitonQuantization& how = weight.quantization;
  const bool one_scale = how.rounding == PITON_BY_ROW || how.rounding == PITON_STATIC;
  // Without VNNI, 4-bit products are summed in 16 bits. Only static rounding gives -128.
  const int64_t longest = weight.storage != PITON_INT4   ? (one_scale ? 512 : 128)
                          : how.rounding == PITON_STATIC ? 32
                                                         : 64;
  return groups_of(weight) == 1 ? longest : std::gcd(longest, how.group);
}

}  // namespace piton
