// One method for each C entry: it checks the arrays against each other, and launches.
#include "bindings/kernels.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/names.h"
#include "bindings/weights.h"
#include "weights/quantized.h"

namespace piton {
namespace {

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
           int64_t top_k, int64_t groups, int64_t top_groups, std::string_view scoring,
           bool renormalize, float scale, MaybeArray fixed) {
  const PitonTensor given = input(logits, "logits", {kAny, kAny});
  const int64_t rows = logits.shape(0);
  require(0 < top_groups && top_groups <= groups && given.width % groups == 0, "groups",
          "divide the experts, and be no fewer than top_groups");
  require(0 < top_k && top_k <= given.width / groups * top_groups, "top_k",
          "be within the experts of the best groups");
  launcher.launch(
      piton_route,
      {dense<float>(shares, "shares", {rows, top_k}),
       dense<int32_t>(experts, "experts", {rows, top_k}), given,
       vector(correction, "correction", given.width), top_k, groups, top_groups,
       named<PitonScoring>(scoring, "scoring", {"softmax", "sigmoid", "sqrtsoftplus"}), renormalize,
       scale, fixed ? dense<int32_t>(*fixed, "given", {rows, top_k}) : nullptr},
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
  Shape others = shape;
  if (right && right->ndim() && shape_of(*right).back() == 1) others.back() = 1;
  launcher.launch(piton_elementwise,
                  {output(out, "out", shape), given, input(right, "right", others), scalar,
                   named<PitonOperation>(
                       operation, "operation",
                       {"copy", "add", "subtract", "multiply", "divide", "minimum", "maximum"})},
                  shape[0]);
}

void integers(Launcher& launcher, Array out, Array left, MaybeArray right, int64_t scalar,
              std::string_view operation) {
  const int64_t* given = dense<int64_t>(left, "left", {kAny});
  const Shape rows = shape_of(left);
  launcher.launch(
      piton_integers,
      {dense<int64_t>(out, "out", rows), given,
       right ? dense<int64_t>(*right, "right", rows) : nullptr, scalar,
       named<PitonIntegerOperation>(operation, "operation", {"add", "and", "or", "left", "right"})},
      rows[0]);
}

void linear_by_head(Launcher& launcher, Array out, Array x, Parts parts) {
  PitonLinearByHead args{.x = input(x, "x", {kAny, kAny, kAny})};
  const int64_t rows = x.shape(0);
  args.out = output(out, "out", {rows, args.x.heads, kAny});
  args.weight = weight(parts, args.out.width, args.x.width, args.x.heads);
  require_operand(x, "x", args.weight);
  launcher.launch(piton_linear_by_head, args, rows);
}

void low_rank(Launcher& launcher, Array out, Array base, Array x, Array down, Array up, Array ranks,
              Array bounds, Array adapters) {
  PitonLowRank args{.x = input(x, "x", {kAny, kAny}), .up = input(up, "up", {kAny, kAny, kAny})};
  const int64_t rows = x.shape(0);
  require(args.up.heads % 8 == 0, "up", "have a multiple of 8 rows for each adapter");
  args.count = up.shape(0);
  args.bounds = dense<int32_t>(bounds, "bounds", {kAny});
  args.parts = bounds.shape(0) - 1;
  args.out = output(out, "out", {rows, args.up.width});
  args.base = input(base, "base", {rows, args.up.width});
  args.down = input(down, "down", {args.count, args.parts * args.up.heads, args.x.width});
  require_type(down, "down", args.x.type);
  require_type(up, "up", args.x.type);
  args.ranks = dense<int32_t>(ranks, "ranks", {args.count});
  args.adapters = dense<int32_t>(adapters, "adapters", {rows});
  launcher.launch(piton_low_rank, args, rows);
}

void hyper_connection_pre(Launcher& launcher, Array out, Array mixing, Array streams, Array weight,
                          Array scales, Array offsets, float norm_epsilon, float epsilon,
                          int64_t iterations) {
  const PitonTensor given = input(streams, "streams", {kAny, kAny, kAny});
  const int64_t rows = streams.shape(0), count = given.heads, logits = (2 + count) * count;
  launcher.launch(
      piton_hyper_connection_pre,
      {output(out, "out", {rows, given.width}), output(mixing, "mixing", {rows, logits - count}),
       given, input(weight, "weight", {logits, count * given.width}),
       dense<float>(scales, "scales", {3}), dense<float>(offsets, "offsets", {logits}),
       norm_epsilon, epsilon, iterations},
      rows);
}

void hyper_connection_post(Launcher& launcher, Array out, Array streams, Array x, Array mixing) {
  const PitonTensor given = input(streams, "streams", {kAny, kAny, kAny});
  const int64_t rows = streams.shape(0);
  require_type(mixing, "mixing", PITON_FLOAT32);
  launcher.launch(piton_hyper_connection_post,
                  {output(out, "out", shape_of(streams)), given, input(x, "x", {rows, given.width}),
                   input(mixing, "mixing", {rows, (1 + given.heads) * given.heads})},
                  rows);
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
      .def("integers", integers)
      .def("linear_by_head", linear_by_head)
      .def("low_rank", low_rank)
      .def("hyper_connection_pre", hyper_connection_pre)
      .def("hyper_connection_post", hyper_connection_post)
      .def("penalize", penalize)
      .def("sample", sample);
}

}  // namespace piton
