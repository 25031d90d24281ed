// The methods for the entries that carry a state from row to row.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "bindings/kernels.h"
#include "bindings/kv_cache.h"
#include "bindings/names.h"

namespace piton {
namespace {

PitonStates states(const Array& blocks, int64_t size, const Array& sources, const Array& targets,
                   int64_t rows) {
  return {output(blocks, "states", {kAny, size}), shape_of(blocks)[0],
          dense<int32_t>(sources, "sources", {rows}), dense<int32_t>(targets, "targets", {rows})};
}

void causal_conv1d(Launcher& launcher, Array out, Array x, Array taps, MaybeArray bias,
                   Array blocks, Array depths, Array sources, Array targets,
                   std::string_view activation) {
  const PitonTensor given = input(x, "x", {kAny, kAny});
  const int64_t rows = x.shape(0);
  PitonTensor each = input(taps, "taps", {kAny, given.width});
  each.heads = taps.shape(0);
  each.head_stride = each.row_stride;
  launcher.launch(piton_causal_conv1d,
                  {output(out, "out", shape_of(x)), given, each, vector(bias, "bias", given.width),
                   states(blocks, (each.heads - 1) * given.width, sources, targets, rows),
                   dense<int32_t>(depths, "depths", {rows}), activation_named(activation)},
                  rows);
}

void ssm_scan(Launcher& launcher, Array out, Array query, Array key, Array value, Array decays,
              MaybeArray strengths, Array blocks, Array query_starts, Array sources, Array targets,
              float scale, bool corrects) {
  const PitonTensor keys = input(key, "key", {kAny, kAny, kAny});
  const int64_t rows = key.shape(0);
  const PitonTensor values = input(value, "value", {rows, kAny, kAny});
  require(values.heads % keys.heads == 0, "value", "have a multiple of the key's heads");
  launcher.launch(piton_ssm_scan,
                  {output(out, "out", shape_of(value)), input(query, "query", shape_of(key)), keys,
                   values, input(decays, "decays", {rows, values.heads}),
                   input(strengths, "strengths", {rows, values.heads}),
                   states(blocks, values.heads * keys.width * values.width, sources, targets, rows),
                   batch(query_starts), scale, corrects},
                  rows);
}

}  // namespace

void bind_states(nanobind::class_<Launcher>& launcher) {
  launcher.def("causal_conv1d", causal_conv1d).def("ssm_scan", ssm_scan);
}

}  // namespace piton
