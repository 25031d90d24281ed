// One method for each C entry: it checks the arrays against each other, and launches.
#include "bindings/kernels.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/arrays.h"
#include "weights/panel.h"

namespace piton {
namespace {

// `names` are in the order of the enumeration.
template <class Enum>
Enum named(std::string_view name, const char* argument,
           std::initializer_list<std::string_view> names) {
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  std::string valid;
  for (std::string_view each : names) valid += " " + std::string(each);
  throw std::invalid_argument(argument + (" must be one of" + valid));
}

PitonActivation activation_named(std::string_view name) {
  return named<PitonActivation>(name, "activation",
                                {"identity", "silu", "gelu", "gelu_tanh", "tanh"});
}

PitonRotation rotation(const MaybeArray& positions, const MaybeArray& cos_sin, bool interleaved,
                       const Array& x) {
  require(positions.has_value() == cos_sin.has_value(), "positions", "come with cos_sin");
  if (!positions) return {};
  require_type(*cos_sin, "cos_sin", float_type(x, "x"));
  const PitonTensor table = input(cos_sin, "cos_sin", {kAny, kAny});
  require(table.width % 2 == 0 && table.width <= shape_of(x).back(), "cos_sin",
          "have an even width of at most the head size");
  return {dense<int64_t>(*positions, "positions", {shape_of(x)[0]}), table, shape_of(*cos_sin)[0],
          interleaved};
}

PitonTensor logits_of(const Array& logits) {
  require_type(logits, "logits", PITON_FLOAT32);
  return output(logits, "logits", {kAny, kAny});
}

void linear(Launcher& launcher, Array out, Array x, std::vector<Array> parts, MaybeArray bias,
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
  require_type(x, "x", args.weight.type);
  launcher.launch(piton_linear, args, rows);
}

void unpack(Launcher& launcher, Array out, std::vector<Array> parts, int64_t columns,
            int64_t first_column) {
  const PitonTensor unpacked = output(out, "out", {kAny, kAny});
  require(
      first_column >= 0 && first_column % kPanel == 0 && unpacked.width <= columns - first_column,
      "first_column", "start a panel, and leave out within the weight");
  const PitonWeight packed = weight(parts, columns, out.shape(0));
  require(packed.type == PITON_BFLOAT16, "weight", "have type bfloat16");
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

void embedding(Launcher& launcher, Array out, Array ids, std::vector<Array> parts,
               int64_t vocabulary) {
  require(vocabulary > 0, "vocabulary", "be positive");
  PitonEmbedding args{.ids = dense<int64_t>(ids, "ids", {kAny}), .vocabulary = vocabulary};
  const int64_t rows = ids.shape(0);
  args.out = output(out, "out", {rows, kAny});
  args.weight = weight(parts, vocabulary, args.out.width);
  require_type(out, "out", args.weight.type);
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

void rotary(Launcher& launcher, Array out, Array x, Array positions, Array cos_sin,
            bool interleaved) {
  const PitonTensor given = input(x, "x", {kAny, kAny, kAny});
  require_type(out, "out", given.type);
  launcher.launch(
      piton_rotary,
      {output(out, "out", shape_of(x)), given, rotation(positions, cos_sin, interleaved, x)},
      x.shape(0));
}

void write_cache(Launcher& launcher, Array key_cache, Array value_cache, Array key, Array value,
                 Array slots, MaybeArray positions, MaybeArray cos_sin, bool interleaved) {
  PitonWriteCache args{.key = input(key, "key", {kAny, kAny, kAny})};
  const int64_t rows = key.shape(0);
  args.value = input(value, "value", {rows, args.key.heads, kAny});
  args.cache = cache(key_cache, value_cache, args.key.width, args.value.width);
  require(args.key.heads == args.cache.heads, "key", "have as many heads as the cache");
  require_type(key, "key", args.cache.type);
  require_type(value, "value", args.cache.type);
  args.rotation = rotation(positions, cos_sin, interleaved, key);
  args.slots = dense<int64_t>(slots, "slots", {rows});
  launcher.launch(piton_write_cache, args, rows);
}

void attention(Launcher& launcher, Array out, MaybeArray log_sum_exp, Array query, Array key_cache,
               Array value_cache, Array query_starts, Array seq_lens, Array block_table,
               float scale, int64_t window, float soft_cap, MaybeArray sinks,
               MaybeArray alibi_slopes) {
  require(scale > 0, "scale", "be positive");
  require(window >= 0, "window", "not be negative");
  PitonAttention args{.query = input(query, "query", {kAny, kAny, kAny}),
                      .seq_lens = dense<int32_t>(seq_lens, "seq_lens", {kAny}),
                      .requests = shape_of(seq_lens)[0],
                      .scale = scale,
                      .soft_cap = soft_cap,
                      .window = window};
  const int64_t rows = query.shape(0), heads = args.query.heads;
  args.out = output(out, "out", {rows, heads, kAny});
  if (log_sum_exp) args.log_sum_exp = dense<float>(*log_sum_exp, "log_sum_exp", {rows, heads});
  args.cache = cache(key_cache, value_cache, args.query.width, args.out.width);
  require(heads % args.cache.heads == 0, "query", "have a multiple of the cache's heads");
  require_type(query, "query", args.cache.type);
  args.query_starts = dense<int32_t>(query_starts, "query_starts", {args.requests + 1});
  args.block_table = dense<int32_t>(block_table, "block_table", {args.requests, kAny});
  args.table_width = block_table.shape(1);
  args.sinks = vector(sinks, "sinks", heads);
  args.alibi_slopes = vector(alibi_slopes, "alibi_slopes", heads);
  launcher.launch(piton_attention, args, rows);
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
      .def("unpack", unpack)
      .def("gather", gather)
      .def("embedding", embedding)
      .def("norm", norm)
      .def("activate", activate)
      .def("elementwise", elementwise)
      .def("rotary", rotary)
      .def("write_cache", write_cache)
      .def("attention", attention)
      .def("penalize", penalize)
      .def("sample", sample);
}

}  // namespace piton
