// Checks DLPack arrays, and describes them to the kernels. An array that does not fit raises
// ValueError, which names the argument.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <string>
#include <vector>

#include "piton.h"

namespace piton {

using Array = nanobind::ndarray<nanobind::pytorch, nanobind::device::cpu>;
using MaybeArray = std::optional<Array>;
using Shape = std::vector<int64_t>;

// Matches any size in an expected shape.
constexpr int64_t kAny = -1;

// Raises "<name> must <requirement>" unless the condition holds.
void require(bool holds, const char* name, const std::string& requirement);

Shape shape_of(const Array& array);
void require_shape(const Array& array, const char* name, const Shape& shape);
void require_contiguous(const Array& array, const char* name, size_t from_dimension = 0);

PitonDtype float_dtype(const Array& array, const char* name);
void require_dtype(const Array& array, const char* name, PitonDtype dtype);

// Checks that the array is contiguous and holds T, and returns its data.
template <class T>
T* dense(const Array& array, const char* name, const Shape& shape) {
  constexpr auto dtype = nanobind::dtype<T>();
  const char* kind = std::is_floating_point_v<T> ? "float" : std::is_signed_v<T> ? "int" : "uint";
  require(array.dtype() == dtype, name, "have dtype " + (kind + std::to_string(dtype.bits)));
  require_shape(array, name, shape);
  require_contiguous(array, name);
  return static_cast<T*>(array.data());
}

// These describe a float array [rows, width] or [rows, num_heads, width]. An output's rows must not
// overlap.
PitonTensor input(const Array& array, const char* name);
PitonTensor input(const MaybeArray& array, const char* name, const Shape& shape);
PitonTensor output(const MaybeArray& array, const char* name, const Shape& shape);
// Describes a float array [width] as one row.
PitonTensor vector(const MaybeArray& array, const char* name, int64_t width);

}  // namespace piton
