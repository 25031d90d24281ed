// One method for each C entry: it checks the arrays against each other, and launches.
#include "bindings/kernels.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/weights.h"
#include "weights/quantized.h"

namespace piton {
namespace {

// `names` are in the order of the enumeration.
template <class Enum>
Enum named(std::string_view name, const char* argument,
           std::initializer_list<std::string_view> names) {
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  std::string valid;
  for (std::string_view each : names) valid.append(" ").append(each);
  throw std::invalid_argument(argument + (" must be one of" + valid));
}

PitonActivation activation_named(std::string_view name) {
  return named<PitonActivation>(name, "activation",
                                {"identity", "silu", "gelu", "gelu_tanh", "tanh", "quick_gelu"});
}

PitonTensor logits_of(const Array& logits) {
  require_type(logits, "logits", PITON_FLOAT32);
  return output(logits, "logits", {kAny, kAny});
}

void linear(Launcher& launcher, Array out, Array x, Parts parts, MaybeArray bias,
            std::string_view gate) {
  PitonLinear args{.x = input(x, "x", {kAny, kAny}), .gate = activation_named(gate)};
  const int64_t rows = x.shape(0);
  args.out = output(out, "out", {rows, kAny});
  const bool gated = args.gate != PITON_IDENTITY;
  require(!gated || args.out.width % kPanel == 0, "out",
          "have a width of whole panels to be gated");
  const int64_t columns = args.out.width * (gated ? 2 : 1);
  args.weight = weight(parts, columns, args.x.width);
  args.bias = vector(bias, "bias", columns);
  require_operand(x, "x", args.weight);
  launcher.launch(piton_linear, args, rows);
}

void route(Launcher& launcher, Array shares, Array experts, Array logits, MaybeArray correction,
           int64_t top_k, int64_t groups, int64_t top_groups, bool sigmoid, bool renormalize,
           float scale) {
  const PitonTensor given = input(logits, "logits", {kAny, kAny});
  const int64_t rows = logits.shape(0);
  require(0 < top_groups && top_groups <= groups && given.width % groups == 0, "groups",
          "divide the experts, and be no fewer than top_groups");
  require(0 < top_k && top_k <= given.width / groups * top_groups, "top_k",
          "be within the experts of the best groups");
  launcher.launch(piton_route,
                  {dense<float>(shares, "shares", {rows, top_k}),
                   dense<int32_t>(experts, "experts", {rows, top_k}), given,
                   vector(correction, "correction", given.width), top_k, groups, top_groups,
                   sigmoid, renormalize, scale},
                  rows);
}

void experts(Launcher& launcher, Array out, Array x, Array shares, Array experts, Parts gate_up,
             MaybeArray gate_up_bias, Parts down, MaybeArray down_bias, int64_t count,
             int64_t inner, std::string_view activation, float limit, float shift) {
  PitonExperts args{.x = input(x, "x", {kAny, kAny}),
                    .gate = {activation_named(activation), limit, shift}};
  require(args.gate.activation != PITON_IDENTITY, "activation", "not be identity");
  const int64_t rows = x.shape(0), width = args.x.width;
  args.out = output(out, "out", {rows, width});
  args.shares = dense<float>(shares, "shares", {rows, kAny});
  args.top_k = shares.shape(1);
  args.experts = dense<int32_t>(experts, "experts", {rows, args.top_k});
  args.gate_up = weight(gate_up, 2 * padded(inner), width, count);
  args.down = weight(down, width, inner, count);
  require_operand(x, "x", args.gate_up);
  require_operand(x, "x", args.down);
  args.gate_up_bias = input(gate_up_bias, "gate_up_bias", {count, 2 * padded(inner)});
  args.down_bias = input(down_bias, "down_bias", {count, width});
  launcher.launch(piton_experts, args, rows);
}

void unpack(Launcher& launcher, Array out, Parts parts, int64_t columns, int64_t first_column) {
  const PitonTensor unpacked = output(out, "out", {kAny, kAny});
  require(
      first_column >= 0 && first_column % kPanel == 0 && unpacked.width <= columns - first_column,
      "first_column", "start a panel, and leave out within the weight");
  const PitonWeight packed = weight(parts, columns, out.shape(0));
  require(!is_quantized(packed) && packed.type == PITON_BFLOAT16, "weight", "have type bfloat16");
  launcher.launch(piton_unpack, {unpacked, packed, first_column}, packed.depth);
}

void gather(Launcher& launcher, Array out, Array ids, Array table) {
  PitonEmbedding args{.table = input(table, "table", {kAny, kAny}),
                      .ids = dense<int64_t>(ids, "ids", {kAny}),
                      .vocabulary = shape_of(table)[0]};
  const int64_t rows = ids.shape(0);
  args.out = output(out, "out", {rows, args.table.width});
  require_type(out, "out", args.table.type);
  launcher.launch(piton_embedding, args, rows);
}

void embedding(Launcher& launcher, Array out, Array ids, Parts parts, int64_t vocabulary,
               std::optional<int64_t> first) {
  require(vocabulary > 0, "vocabulary", "be positive");
  PitonEmbedding args{.ids = dense<int64_t>(ids, "ids", {kAny}),
                      .vocabulary = vocabulary,
                      .is_part = first.has_value(),
                      .first = first.value_or(0)};
  const int64_t rows = ids.shape(0);
  args.out = output(out, "out", {rows, kAny});
  args.weight = weight(parts, vocabulary, args.out.width);
  require_operand(out, "out", args.weight);
  const PitonQuantization& how = args.weight.quantization;
  require(args.weight.storage <= PITON_INT8 && !how.zeros && !how.order, "weight",
          "hold floats, or int8 without zeros or an order");
  launcher.launch(piton_embedding, args, rows);
}

void norm(Launcher& launcher, Array out, MaybeArray sum, Array x, MaybeArray residual,
          MaybeArray weight, MaybeArray bias, float epsilon, bool centered) {
  require(sum.has_value() == residual.has_value(), "sum", "come with residual");
  const PitonTensor given = input(x, "x");
  const Shape shape = shape_of(x);
  require_type(out, "out", given.type);
  if (residual) {
    require_type(*residual, "residual", given.type);
    require_type(*sum, "sum", given.type);
  }
  launcher.launch(piton_norm,
                  {output(out, "out", shape), output(sum, "sum", shape), given,
                   input(residual, "residual", shape), vector(weight, "weight", given.width),
                   vector(bias, "bias", given.width), epsilon, centered},
                  shape[0]);
}

void activate(Launcher& launcher, Array out, Array x, MaybeArray up, std::string_view activation) {
  const PitonTensor given = input(x, "x");
  const Shape shape = shape_of(x);
  launcher.launch(
      piton_activate,
      {output(out, "out", shape), given, input(up, "up", shape), activation_named(activation)},
      shape[0]);
}

void elementwise(Launcher& launcher, Array out, Array left, MaybeArray right, float scalar,
                 std::string_view operation) {
  const PitonTensor given = input(left, "left");
  const Shape shape = shape_of(left);
  launcher.launch(piton_elementwise,
                  {output(out, "out", shape), given, input(right, "right", shape), scalar,
                   named<PitonOperation>(operation, "operation",
                                         {"copy", "add", "subtract", "multiply", "divide"})},
                  shape[0]);
}

void penalize(Launcher& launcher, Array logits, Array tokens, Array spans, Array penalties) {
  const PitonTensor given = logits_of(logits);
  const int64_t rows = logits.shape(0);
  launcher.launch(piton_penalize,
                  {given, dense<int32_t>(tokens, "tokens", {kAny}), shape_of(tokens)[0],
                   reinterpret_cast<int32_t (*)[3]>(dense<int32_t>(spans, "spans", {rows, 3})),
                   reinterpret_cast<float (*)[3]>(dense<float>(penalties, "penalties", {rows, 3}))},
                  rows);
}

void sample(Launcher& launcher, Array tokens, Array logits, Array temperature, Array top_k,
            Array top_p, Array min_p, Array seeds, Array positions) {
  const PitonTensor given = logits_of(logits);
  const Shape rows{shape_of(logits)[0]};
  launcher.launch(piton_sample,
                  {.tokens = dense<int64_t>(tokens, "tokens", rows),
                   .logits = given,
                   .temperature = dense<float>(temperature, "temperature", rows),
                   .top_p = dense<float>(top_p, "top_p", rows),
                   .min_p = dense<float>(min_p, "min_p", rows),
                   .top_k = dense<int64_t>(top_k, "top_k", rows),
                   .seeds = dense<int64_t>(seeds, "seeds", rows),
                   .positions = dense<int64_t>(positions, "positions", rows)},
                  rows[0]);
}

}  // namespace

void bind_kernels(nanobind::class_<Launcher>& launcher) {
  launcher.def("linear", linear)
      .def("route", route)
      .def("experts", experts)
      .def("unpack", unpack)
      .def("gather", gather)
      .def("embedding", embedding)
      .def("norm", norm)
      .def("activate", activate)
      .def("elementwise", elementwise)
      .def("penalize", penalize)
      .def("sample", sample);
}

}  // namespace piton
