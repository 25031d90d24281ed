#include <nanobind/stl/vector.h>

#include "bindings/kernels.h"
#include "bindings/weights.h"
#include "weights/pack.h"

namespace piton {
namespace {

Matrix matrix_of(const Array& array) {
  const PitonTensor tensor = input(array, "matrix", {kAny, kAny});
  require_contiguous(array, "matrix");
  return {tensor.data, tensor.type, shape_of(array)[0], tensor.width};
}

Matrix compressible(const Array& array) {
  require_type(array, "matrix", PITON_BFLOAT16);
  const Matrix matrix = matrix_of(array);
  require(matrix.panels() * padded(matrix.depth) / 2 < INT32_MAX, "matrix",
          "have fewer than 2^37 weights");
  return matrix;
}

void pack_plain(Runtime& runtime, Array panels, Array source, bool release) {
  const Matrix matrix = matrix_of(source);
  require_type(source, "matrix", weight({panels}, matrix.columns, matrix.depth).type);
  runtime.exclusively([&](PitonRuntime& own) { pack(own.pool, matrix, panels.data(), release); });
}

int64_t plan(Runtime& runtime, Array headers, Array source) {
  const Matrix matrix = compressible(source);
  auto* planned = reinterpret_cast<PanelHeader*>(
      dense<int32_t>(headers, "headers", {matrix.panels(), sizeof(PanelHeader) / 4}));
  int64_t count = 0;
  runtime.exclusively(
      [&](PitonRuntime& own) { count = plan_compression(own.pool, matrix, planned); });
  return count;
}

void pack_compressed(Runtime& runtime, Array steps, Array headers, Array escapes, Array source,
                     bool release) {
  const Matrix matrix = compressible(source);
  auto* out = reinterpret_cast<CompressedStep*>(dense<uint8_t>(
      steps, "steps", {matrix.panels(), padded(matrix.depth) / 2, sizeof(CompressedStep)}));
  auto* list =
      reinterpret_cast<Escape*>(dense<int32_t>(escapes, "escapes", {kAny, sizeof(Escape) / 4}));
  const int64_t count = escapes.shape(0);
  require(count > 0, "escapes", "have room for the end of the list");
  require_headers(headers, matrix.panels(), count);
  const auto* planned = static_cast<const PanelHeader*>(headers.data());
  runtime.exclusively(
      [&](PitonRuntime& own) { compress(own.pool, matrix, planned, out, list, count, release); });
}

}  // namespace

void bind_packing(nanobind::class_<Runtime, Launcher>& runtime) {
  runtime.def("pack", pack_plain)
      .def("plan_compression", plan)
      .def("pack_compressed", pack_compressed);
}

}  // namespace piton
