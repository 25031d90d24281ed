#include "bindings/arrays.h"

#include <algorithm>
#include <stdexcept>

namespace piton {
namespace {

std::string describe(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kAny ? "*" : std::to_string(size));
  }
  return "[" + text + "]";
}

}  // namespace

void require(bool holds, const char* name, const std::string& requirement) {
  if (!holds) throw std::invalid_argument(name + (" must " + requirement));
}

Shape shape_of(const Array& array) { return {array.shape_ptr(), array.shape_ptr() + array.ndim()}; }

void require_shape(const Array& array, const char* name, const Shape& shape) {
  const Shape actual = shape_of(array);
  const auto fits = [](int64_t expected, int64_t size) {
    return expected == kAny || expected == size;
  };
  if (std::ranges::equal(shape, actual, fits)) return;
  require(false, name, "have shape " + describe(shape) + ", not " + describe(actual));
}

void require_contiguous(const Array& array, const char* name, size_t from_dimension) {
  if (array.size() == 0) return;
  int64_t stride = 1;
  for (size_t dimension = array.ndim(); dimension-- > from_dimension;) {
    if (array.shape(dimension) > 1 && array.stride(dimension) != stride) {
      require(false, name, "be contiguous in dimension " + std::to_string(dimension));
    }
    stride *= array.shape(dimension);
  }
}

PitonDtype float_dtype(const Array& array, const char* name) {
  using Code = nanobind::dlpack::dtype_code;
  const auto is = [&](Code code, uint8_t bits) {
    return array.dtype() == nanobind::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(Code::Bfloat, 16)) return PITON_BFLOAT16;
  if (is(Code::Float, 16)) return PITON_FLOAT16;
  require(is(Code::Float, 32), name, "have dtype float32, float16 or bfloat16");
  return PITON_FLOAT32;
}

void require_dtype(const Array& array, const char* name, PitonDtype dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16"};
  if (float_dtype(array, name) == dtype) return;
  require(false, name, std::string("have dtype ") + kNames[dtype]);
}

PitonTensor input(const Array& array, const char* name) {
  const size_t rank = array.ndim();
  require(rank == 2 || rank == 3, name, "have 2 or 3 dimensions");
  require_contiguous(array, name, rank - 1);
  const PitonTensor tensor{.data = array.data(),
                           .dtype = float_dtype(array, name),
                           .num_heads = rank == 3 ? array.shape_ptr()[1] : 1,
                           .width = array.shape_ptr()[rank - 1],
                           .row_stride = array.stride(0),
                           .head_stride = rank == 3 ? array.stride(1) : 0};
  require(tensor.num_heads > 0 && tensor.width > 0, name, "have rows that are not empty");
  return tensor;
}

PitonTensor input(const MaybeArray& array, const char* name, const Shape& shape) {
  if (!array) return {};
  require_shape(*array, name, shape);
  return input(*array, name);
}

PitonTensor output(const MaybeArray& array, const char* name, const Shape& shape) {
  const PitonTensor tensor = input(array, name, shape);
  for (size_t dimension = 0; array && dimension + 1 < array->ndim(); ++dimension) {
    require(array->shape(dimension) <= 1 || array->stride(dimension) >= tensor.width, name,
            "have strides that keep its rows apart");
  }
  return tensor;
}

PitonTensor vector(const MaybeArray& array, const char* name, int64_t width) {
  if (!array) return {};
  require_shape(*array, name, {width});
  require_contiguous(*array, name);
  return {array->data(), float_dtype(*array, name), 1, width, 0, 0};
}

}  // namespace piton
