#include "bindings/weights.h"

#include <algorithm>

#include "weights/compressed.h"
#include "weights/quantized.h"

namespace piton {
namespace {

template <class T>
const T* unless_empty(const Array& array, const char* name, const Shape& shape) {
  return array.size() == 0 ? nullptr : dense<T>(array, name, shape);
}

void describe_plain(const Parts& parts, int64_t panels, PitonWeight& weight) {
  require_shape(parts[0], "weight", {panels, padded(weight.depth), kPanel});
  require_contiguous(parts[0], "weight");
  weight.storage = PITON_PLAIN;
  weight.type = float_type(parts[0], "weight");
}

void describe_compressed(const Parts& parts, int64_t panels, PitonWeight& weight) {
  dense<uint8_t>(parts[0], "weight", {panels, padded(weight.depth) / 2, sizeof(CompressedStep)});
  const auto* escapes = reinterpret_cast<const Escape*>(
      dense<int32_t>(parts[2], "weight escapes", {kAny, sizeof(Escape) / 4}));
  const int64_t count = parts[2].shape(0);
  require(count > 0 && escapes[count - 1].step == -1, "weight escapes", "end with the step -1");
  require_headers(parts[1], panels, count);
  weight.storage = PITON_COMPRESSED;
  weight.type = PITON_BFLOAT16;
  weight.headers = parts[1].data();
  weight.escapes = escapes;
}

void describe_quantized(const Parts& parts, int64_t panels, PitonWeight& weight) {
  const int32_t* kind = dense<int32_t>(parts[6], "weight kind", {3});
  const int32_t storage = kind[0], group = kind[1], rounding = kind[2];
  require(PITON_INT8 <= storage && storage <= PITON_FLOAT8 && 0 <= rounding &&
              rounding <= PITON_ROTATED,
          "weight kind", "name a quantized storage and a rounding");
  require(group > 0 && group % kPanel == 0, "weight group", "be a multiple of 32");
  weight.storage = PitonStorage(storage);
  PitonQuantization& how = weight.quantization;
  how.group = group;
  how.rounding = PitonRounding(rounding);
  dense<uint8_t>(parts[0], "weight",
                 {panels, padded(weight.depth) / (storage == PITON_INT4 ? 2 : 1), kPanel});

  weight.type = float_type(parts[1], "weight scales");
  const auto table = [&](const Array& array, const char* name) {
    require_shape(array, name, {panels, groups_of(weight), kPanel});
    require_contiguous(array, name);
    require_type(array, name, weight.type);
    return array.data();
  };
  how.scales = table(parts[1], "weight scales");
  how.zeros = parts[2].size() ? table(parts[2], "weight zeros") : nullptr;
  how.bias = unless_empty<float>(parts[3], "weight bias", {panels, kPanel});
  how.order = unless_empty<int32_t>(parts[4], "weight order", {weight.matrices, weight.depth});
  require(std::all_of(how.order, how.order + parts[4].size(),
                      [&](int32_t at) { return 0 <= at && at < weight.depth; }),
          "weight order", "stay within the depth");
  if (rounding == PITON_STATIC) {
    how.inputs = reinterpret_cast<float (*)[2]>(
        dense<float>(parts[5], "weight inputs", {weight.matrices, 2}));
  } else if (rounding == PITON_ROTATED) {
    how.moments =
        unless_empty<float>(parts[5], "weight moments", {weight.matrices, 2, padded(weight.depth)});
  }
  require(storage != PITON_FLOAT8 || (!how.zeros && !how.order && rounding == PITON_UNROUNDED),
          "a float8 weight", "have no zeros, order or rounding");
}

}  // namespace

PitonWeight weight(const Parts& parts, int64_t columns, int64_t depth, int64_t matrices) {
  require(parts.size() == 1 || parts.size() == 3 || parts.size() == 7, "weight",
          "have 1, 3 or 7 parts");
  require(matrices > 0 && columns > 0 && depth > 0, "weight", "have sizes above 0");
  PitonWeight weight{
      .panels = parts[0].data(), .matrices = matrices, .columns = columns, .depth = depth};
  const auto describe = parts.size() == 1   ? describe_plain
                        : parts.size() == 3 ? describe_compressed
                                            : describe_quantized;
  describe(parts, matrices * ceil_div(columns, kPanel), weight);
  return weight;
}

void require_operand(const Array& x, const char* name, const PitonWeight& weight) {
  if (!is_quantized(weight)) require_type(x, name, weight.type);
}

void require_headers(const Array& array, int64_t panels, int64_t escapes) {
  const auto* headers = reinterpret_cast<const PanelHeader*>(
      dense<int32_t>(array, "weight headers", {panels, sizeof(PanelHeader) / 4}));
  const auto within = [=](const PanelHeader& header) {
    return 0 <= header.first_escape && header.first_escape < escapes;
  };
  require(std::all_of(headers, headers + panels, within), "weight headers",
          "point into the escapes");
}

}  // namespace piton
