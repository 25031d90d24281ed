// The methods of Runtime that quantize weights to 8 bits, and pack weights into panels.
#include <algorithm>

#include "bindings/methods.h"
#include "bindings/weights.h"
#include "weights/pack.h"
#include "weights/pack_fields.h"
#include "weights/quantize.h"

namespace piton {
namespace {

Matrix matrix_of(const Array& array) {
  const PitonTensor tensor = input(array, "matrix", {kAny, kAny});
  require_contiguous(array, "matrix");
  return {tensor.data, tensor.dtype, shape_of(array)[0], tensor.width};
}

Matrix compressible(const Array& array) {
  require_dtype(array, "matrix", PITON_BFLOAT16);
  const Matrix matrix = matrix_of(array);
  require(matrix.panels() * padded(matrix.k) / 2 < INT32_MAX, "matrix",
          "have fewer than 2^37 weights");
  return matrix;
}

void pack_plain(Runtime& runtime, Array panels, Array source, bool release) {
  const Matrix matrix = matrix_of(source);
  require_dtype(source, "matrix", require_plain_panels(panels, matrix.panels(), matrix.k));
  runtime.exclusively(
      [&](PitonRuntime& locked) { pack(locked.pool, matrix, panels.data(), release); });
}

int64_t plan(Runtime& runtime, Array headers, Array source) {
  const Matrix matrix = compressible(source);
  auto* planned = reinterpret_cast<PanelHeader*>(
      dense<int32_t>(headers, "headers", {matrix.panels(), sizeof(PanelHeader) / 4}));
  int64_t count = 0;
  runtime.exclusively(
      [&](PitonRuntime& locked) { count = plan_compression(locked.pool, matrix, planned); });
  return count;
}

void pack_compressed(Runtime& runtime, Array steps, Array headers, Array escapes, Array source,
                     bool release) {
  const Matrix matrix = compressible(source);
  auto* out = reinterpret_cast<CompressedStep*>(dense<uint8_t>(
      steps, "steps", {matrix.panels(), padded(matrix.k) / 2, sizeof(CompressedStep)}));
  auto* list =
      reinterpret_cast<Escape*>(dense<int32_t>(escapes, "escapes", {kAny, sizeof(Escape) / 4}));
  const int64_t count = escapes.shape(0);
  require(count > 0, "escapes", "have room for the end of the list");
  require_headers(headers, matrix.panels(), count);
  const auto* planned = static_cast<const PanelHeader*>(headers.data());
  runtime.exclusively([&](PitonRuntime& locked) {
    compress(locked.pool, matrix, planned, out, list, count, release);
  });
}

std::span<const int64_t> indices_of(const Array& array, const char* name, int64_t size) {
  const std::span<const int64_t> indices(dense<int64_t>(array, name, {size}), array.size());
  require(!indices.empty() && std::ranges::min(indices) >= 0, name, "not be empty or negative");
  return indices;
}

void pack_quantized(Runtime& runtime, Array panels, int bits, bool is_minifloat, Array targets,
                    Array bytes, int field_bits, bool is_signed, Array row_offsets,
                    Array column_offsets) {
  require((bits == 4 || bits == 8) && (field_bits == bits || field_bits == 8), "bits",
          "be 4 or 8, in fields of as many bits or of 8");
  const StoredFields stored{dense<uint8_t>(bytes, "bytes", {kAny}), field_bits, is_signed,
                            indices_of(row_offsets, "row_offsets", kAny),
                            indices_of(column_offsets, "column_offsets", kAny)};
  const int64_t num_fields = bytes.size() * 8 / field_bits;
  require(
      std::ranges::max(stored.row_offsets) < num_fields - std::ranges::max(stored.column_offsets),
      "row_offsets", "keep each field within `bytes`");
  const int64_t column_bytes = padded(column_offsets.size()) * bits / 8;
  uint8_t* out = dense<uint8_t>(panels, "panels", {kAny, column_bytes, kPanel});
  const std::span<const int64_t> columns = indices_of(targets, "targets", row_offsets.size());
  require(std::ranges::max(columns) < shape_of(panels)[0] * kPanel, "targets",
          "be within the panels");
  runtime.exclusively([&](PitonRuntime& locked) {
    pack_fields(locked.pool, stored, columns.data(), bits, is_minifloat, out);
  });
}

void to_int8(Runtime& runtime, Array qweight, Array scales, Array source, MaybeArray moments) {
  const PitonTensor weight = input(source, "weight", {kAny, kAny});
  const int64_t n = source.shape(0), k = weight.width;
  uint8_t* codes = dense<uint8_t>(qweight, "qweight", {n, k});
  float* out = dense<float>(scales, "scales", {n, ceil_div(k, kInt8Group)});
  const float* standard = moments ? dense<float>(*moments, "moments", {2, k}) : nullptr;
  runtime.exclusively(
      [&](PitonRuntime& locked) { quantize_int8(locked.pool, weight, n, standard, codes, out); });
}

void to_fp8(Runtime& runtime, Array qweight, Array scales, Array source) {
  const PitonTensor weight = input(source, "weight", {kAny, kAny});
  const int64_t n = source.shape(0);
  uint8_t* codes = dense<uint8_t>(qweight, "qweight", {n, weight.width});
  float* out = dense<float>(scales, "scales", {n, 1});
  runtime.exclusively(
      [&](PitonRuntime& locked) { quantize_fp8(locked.pool, weight, n, codes, out); });
}

}  // namespace

void bind_packing(nanobind::class_<Runtime, Launcher>& runtime) {
  using namespace nanobind::literals;
  runtime.def("pack", pack_plain, "panels"_a, "matrix"_a, "release"_a)
      .def("plan_compression", plan, "headers"_a, "matrix"_a)
      .def("pack_compressed", pack_compressed, "steps"_a, "headers"_a, "escapes"_a, "matrix"_a,
           "release"_a)
      .def("pack_quantized", pack_quantized, "panels"_a, "bits"_a, "is_minifloat"_a, "targets"_a,
           "bytes"_a, "field_bits"_a, "is_signed"_a, "row_offsets"_a, "column_offsets"_a)
      .def("quantize_int8", to_int8, "qweight"_a, "scales"_a, "weight"_a, "moments"_a.none())
      .def("quantize_fp8", to_fp8, "qweight"_a, "scales"_a, "weight"_a);
}

}  // namespace piton
