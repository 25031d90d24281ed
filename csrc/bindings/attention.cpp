// The methods for rotary embedding, and for the entries that use the cache.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings/kernels.h"
#include "bindings/kv_cache.h"
#include "bindings/weights.h"

namespace piton {
namespace {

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

void rotary(Launcher& launcher, Array out, Array x, Array positions, Array cos_sin,
            bool interleaved) {
  const PitonTensor given = input(x, "x", {kAny, kAny, kAny});
  require_type(out, "out", given.type);
  launcher.launch(
      piton_rotary,
      {output(out, "out", shape_of(x)), given, rotation(positions, cos_sin, interleaved, x)},
      x.shape(0));
}

void write_kv_cache(Launcher& launcher, MaybeArray positions, MaybeArray cos_sin, bool interleaved,
                    Array key, Array value, Array key_cache, Array value_cache,
                    MaybeArray token_scales, MaybeArray channel_scales, Array slots) {
  PitonWriteCache args{.key = input(key, "key", {kAny, kAny, kAny})};
  const int64_t rows = key.shape(0);
  args.value = input(value, "value", {rows, args.key.heads, kAny});
  require_type(value, "value", args.key.type);
  args.cache = cache({key_cache, value_cache, token_scales, channel_scales}, args.key.type,
                     args.key.width, args.value.width);
  require(args.key.heads == args.cache.heads, "key", "have as many heads as the cache");
  args.rotation = rotation(positions, cos_sin, interleaved, key);
  args.slots = dense<int64_t>(slots, "slots", {rows});
  launcher.launch(piton_write_kv_cache, args, rows);
}

void attention(Launcher& launcher, Array out, MaybeArray log_sum_exp, Array query, Array key_cache,
               Array value_cache, MaybeArray token_scales, MaybeArray channel_scales,
               Array query_starts, Array seq_lens, Array block_table, float scale, int64_t window,
               float soft_cap, MaybeArray sinks, MaybeArray alibi_slopes, bool causal) {
  require(scale > 0, "scale", "be positive");
  require(window >= 0, "window", "not be negative");
  require(causal || !alibi_slopes, "causal", "be set for ALiBi");
  PitonAttention args{.query = input(query, "query", {kAny, kAny, kAny}),
                      .batch = batch(query_starts, seq_lens, block_table, causal),
                      .scale = scale,
                      .soft_cap = soft_cap,
                      .window = window};
  const int64_t rows = query.shape(0), heads = args.query.heads;
  args.out = output(out, "out", {rows, heads, kAny});
  args.log_sum_exp = sums_of(log_sum_exp, rows, heads);
  args.cache = cache({key_cache, value_cache, token_scales, channel_scales}, args.query.type,
                     args.query.width, args.out.width);
  require(heads % args.cache.heads == 0, "query", "have a multiple of the cache's heads");
  args.sinks = vector(sinks, "sinks", heads);
  args.alibi_slopes = vector(alibi_slopes, "alibi_slopes", heads);
  launcher.launch(piton_attention, args, rows);
}

void latent_attention(Launcher& launcher, Array out, MaybeArray log_sum_exp, Array query,
                      Array rotary_query, Array key_cache, Array value_cache,
                      MaybeArray token_scales, MaybeArray channel_scales, Array query_starts,
                      Array seq_lens, Array block_table, Parts absorb, Parts key_up, Parts value_up,
                      int64_t latent, float scale, int64_t expand_from, bool causal) {
  require(scale > 0, "scale", "be positive");
  require(expand_from >= 0, "expand_from", "not be negative");
  PitonLatentAttention args{.query = input(query, "query", {kAny, kAny, kAny}),
                            .batch = batch(query_starts, seq_lens, block_table, causal),
                            .scale = scale,
                            .expand_from = expand_from};
  const int64_t rows = query.shape(0), heads = args.query.heads;
  args.rotary_query = input(rotary_query, "rotary_query", {rows, heads, kAny});
  require_type(rotary_query, "rotary_query", args.query.type);
  args.out = output(out, "out", {rows, heads, kAny});
  args.log_sum_exp = sums_of(log_sum_exp, rows, heads);
  args.cache = cache({key_cache, value_cache, token_scales, channel_scales}, args.query.type,
                     latent, args.rotary_query.width);
  require(args.cache.layout != PITON_PANELS && args.cache.heads == 1, "key_cache",
          "hold rows of one head");
  args.absorb = weight(absorb, latent, args.query.width, heads);
  args.key_up = weight(key_up, args.query.width, latent, heads);
  args.value_up = weight(value_up, args.out.width, latent, heads);
  for (const PitonWeight& each : {args.absorb, args.key_up, args.value_up}) {
    require_operand(query, "query", each);
  }
  launcher.launch(piton_latent_attention, args, rows);
}

void dense_attention(Launcher& launcher, Array out, Array query, Array key, Array value,
                     Array query_starts, float scale, int64_t window) {
  require(scale > 0, "scale", "be positive");
  require(window >= 0, "window", "not be negative");
  PitonDenseAttention args{.query = input(query, "query", {kAny, kAny, kAny}),
                           .batch = batch(query_starts),
                           .scale = scale,
                           .window = window};
  const int64_t rows = query.shape(0);
  args.key = input(key, "key", {rows, kAny, args.query.width});
  args.value = input(value, "value", {rows, args.key.heads, kAny});
  require_type(key, "key", args.query.type);
  require_type(value, "value", args.query.type);
  require(args.query.heads % args.key.heads == 0, "query", "have a multiple of the key's heads");
  args.out = output(out, "out", {rows, args.query.heads, args.value.width});
  launcher.launch(piton_dense_attention, args, rows);
}

void merge_attention(Launcher& launcher, Array out, MaybeArray log_sum_exp, Array results,
                     Array sums) {
  PitonMerge args{.out = output(out, "out", {kAny, kAny, kAny})};
  const int64_t rows = out.shape(0), heads = args.out.heads;
  args.log_sum_exp = sums_of(log_sum_exp, rows, heads);
  args.sums = dense<float>(sums, "sums", {rows, kAny, heads});
  args.parts = sums.shape(1);
  args.results = input(results, "results", {rows, args.parts * heads, args.out.width});
  launcher.launch(piton_merge_attention, args, rows);
}

}  // namespace

void bind_attention(nanobind::class_<Launcher>& launcher) {
  launcher.def("rotary", rotary)
      .def("write_kv_cache", write_kv_cache)
      .def("attention", attention)
      .def("latent_attention", latent_attention)
      .def("dense_attention", dense_attention)
      .def("merge_attention", merge_attention);
}

}  // namespace piton
