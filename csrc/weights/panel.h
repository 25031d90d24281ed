// The layout that the multiply reads, the same for every instruction set.
//
// A matrix [columns, depth] is cut into panels of 32 columns, and both sizes are padded with zeros
// to multiples of 32. A panel is a run of steps down the depth. A step holds one element of each
// column, or in bfloat16 two neighbouring ones, which is what the dot-product instruction takes.
#pragma once

#include <cstdint>
#include <type_traits>

#include "piton.h"

namespace piton {

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

// Calls body.template operator()<T>() with the element type that `type` names.
template <class Body>
[[gnu::always_inline]] inline auto with_type(PitonType type, const Body& body) {
  if (type == PITON_BFLOAT16) return body.template operator()<BFloat16>();
  if (type == PITON_FLOAT16) return body.template operator()<Float16>();
  return body.template operator()<float>();
}

template <class T>
constexpr PitonType kTypeOf = std::is_same_v<T, BFloat16>  ? PITON_BFLOAT16
                              : std::is_same_v<T, Float16> ? PITON_FLOAT16
                                                           : PITON_FLOAT32;

constexpr int64_t size_of(PitonType type) { return type == PITON_FLOAT32 ? 4 : 2; }

constexpr int64_t kPanel = 32;

constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
constexpr int64_t padded(int64_t count) { return ceil_div(count, kPanel) * kPanel; }

template <class T>
constexpr int64_t kStepDepth = std::is_same_v<T, BFloat16> ? 2 : 1;

template <class T>
constexpr int64_t panel_index(int64_t column, int64_t depth) {
  return (depth / kStepDepth<T> * kPanel + column) * kStepDepth<T> + depth % kStepDepth<T>;
}

}  // namespace piton
