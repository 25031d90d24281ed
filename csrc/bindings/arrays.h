// Describes DLPack arrays to the kernels. Whatever does not fit raises ValueError, naming the
// argument.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <string>
#include <vector>

#include "piton.h"

namespace piton {

using Array = nanobind::ndarray<nanobind::device::cpu>;
using MaybeArray = std::optional<Array>;
using Shape = std::vector<int64_t>;

// In a shape to expect, any size.
constexpr int64_t kAny = -1;

void require(bool holds, const char* name, const std::string& requirement);

Shape shape_of(const Array& array);
void require_shape(const Array& array, const char* name, const Shape& shape);
void require_contiguous(const Array& array, const char* name, size_t from_dimension = 0);

PitonType float_type(const Array& array, const char* name);
void require_type(const Array& array, const char* name, PitonType type);

// A contiguous array of T.
template <class T>
T* dense(const Array& array, const char* name, const Shape& shape) {
  constexpr auto dtype = nanobind::dtype<T>();
  const char* kind = std::is_floating_point_v<T> ? "float" : std::is_signed_v<T> ? "int" : "uint";
  require(array.dtype() == dtype, name, "have type " + (kind + std::to_string(dtype.bits)));
  require_shape(array, name, shape);
  require_contiguous(array, name);
  return static_cast<T*>(array.data());
}

// [rows, width] or [rows, heads, width].
PitonTensor input(const Array& array, const char* name);
PitonTensor input(const MaybeArray& array, const char* name, const Shape& shape);
PitonTensor output(const MaybeArray& array, const char* name, const Shape& shape);
// [width], as one row.
PitonTensor vector(const MaybeArray& array, const char* name, int64_t width);

}  // namespace piton
