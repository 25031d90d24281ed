// The packed weight layout that the GEMM reads, which is the same for every instruction set.
//
// A matrix [N, K] is padded with zeros to multiples of 32 on both sides, and cut into panels of 32
// output columns. A panel is a sequence of steps along K. A step holds one k of each column, or in
// bfloat16 two neighboring ones, which is what the dot-product instruction takes. So a float panel
// is [K, 32], and a bfloat16 panel is [K / 2, 32, 2].
#pragma once

#include <cstdint>
#include <type_traits>

#include "piton.h"

namespace piton {

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

// Calls body.template operator()<T>() with the element type that `dtype` names.
template <class Body>
[[gnu::always_inline]] inline auto with_dtype(PitonDtype dtype, const Body& body) {
  if (dtype == PITON_BFLOAT16) return body.template operator()<BFloat16>();
  if (dtype == PITON_FLOAT16) return body.template operator()<Float16>();
  return body.template operator()<float>();
}

template <class T>
constexpr PitonDtype kDtypeOf = std::is_same_v<T, BFloat16>  ? PITON_BFLOAT16
                                : std::is_same_v<T, Float16> ? PITON_FLOAT16
                                                             : PITON_FLOAT32;

constexpr int64_t size_of(PitonDtype dtype) { return dtype == PITON_FLOAT32 ? 4 : 2; }

// The columns of a panel: two AVX-512 vectors of floats.
constexpr int64_t kPanel = 32;

constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t padded(int64_t count) { return ceil_div(count, kPanel) * kPanel; }

// How much of K a step holds.
template <class T>
constexpr int64_t kStepK = std::is_same_v<T, BFloat16> ? 2 : 1;

// The offset of an element within its panel.
template <class T>
constexpr int64_t panel_index(int64_t column, int64_t k) {
  return (k / kStepK<T> * kPanel + column) * kStepK<T> + k % kStepK<T>;
}

}  // namespace piton
