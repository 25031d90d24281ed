// The methods of Runtime that pack float weights into panels, plain or compressed to 12 bits.
#include "bindings/methods.h"
#include "bindings/weights.h"
#include "weights/pack.h"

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

}  // namespace

void bind_packing(nanobind::class_<Runtime, Launcher>& runtime) {
  using namespace nanobind::literals;
  runtime.def("pack", pack_plain, "panels"_a, "matrix"_a, "release"_a)
      .def("plan_compression", plan, "headers"_a, "matrix"_a)
      .def("pack_compressed", pack_compressed, "steps"_a, "headers"_a, "escapes"_a, "matrix"_a,
           "release"_a);
}

}  // namespace piton
