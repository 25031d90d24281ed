// The methods for the entries that pick from a cache of rows.
#include <nanobind/stl/optional.h>

#include "bindings/kernels.h"
#include "bindings/kv_cache.h"

namespace piton {
namespace {

PitonCache picked(const Array& keys, const MaybeArray& values, const MaybeArray& token_scales,
                  PitonType type, int64_t key_width, int64_t value_width) {
  require(values.has_value() == (value_width > 0), "value_cache", "come with a rotary part");
  return cache({keys, values.value_or(keys), token_scales, std::nullopt}, type, key_width,
               value_width, true);
}

PitonEntries entries(const Array& owners, const Array& lengths, const Array& table, int64_t rows) {
  return {dense<int32_t>(owners, "owners", {rows}), dense<int32_t>(lengths, "lengths", {rows}),
          dense<int32_t>(table, "block_table", {kAny, kAny}), shape_of(table)[0],
          shape_of(table)[1]};
}

void write_dsa_cache(Launcher& launcher, Array key, MaybeArray value, Array key_cache,
                     MaybeArray value_cache, MaybeArray token_scales, Array slots) {
  PitonWriteCache args{.key = input(key, "key", {kAny, 1, kAny})};
  const int64_t rows = key.shape(0);
  args.value = input(value, "value", {rows, 1, kAny});
  args.cache =
      picked(key_cache, value_cache, token_scales, args.key.type, args.key.width, args.value.width);
  args.slots = dense<int64_t>(slots, "slots", {rows});
  launcher.launch(piton_write_kv_cache, args, rows);
}

void indexer_topk(Launcher& launcher, Array chosen, Array query, Array weights, Array key_cache,
                  MaybeArray token_scales, Array owners, Array lengths, Array block_table,
                  int64_t top_k) {
  require(top_k > 0, "top_k", "be positive");
  const PitonTensor given = input(query, "query", {kAny, kAny, kAny});
  const int64_t rows = query.shape(0);
  launcher.launch(piton_indexer_topk,
                  {dense<int32_t>(chosen, "chosen", {rows, top_k}), top_k, given,
                   input(weights, "weights", {rows, given.heads}),
                   picked(key_cache, std::nullopt, token_scales, given.type, given.width, 0),
                   entries(owners, lengths, block_table, rows)},
                  rows);
}

void dsa_attention(Launcher& launcher, Array out, MaybeArray log_sum_exp, Array query,
                   MaybeArray rotary_query, Array key_cache, MaybeArray value_cache,
                   MaybeArray token_scales, Array owners, Array lengths, Array block_table,
                   MaybeArray chosen, int64_t window, int64_t rank, int64_t size,
                   int64_t interleave, float scale, MaybeArray sinks) {
  require(scale > 0, "scale", "be positive");
  require(window >= 0, "window", "not be negative");
  PitonSparseAttention args{.query = input(query, "query", {kAny, kAny, kAny}),
                            .window = window,
                            .rank = rank,
                            .size = size,
                            .interleave = interleave,
                            .scale = scale};
  const int64_t rows = query.shape(0), heads = args.query.heads;
  args.out = output(out, "out", shape_of(query));
  args.rotary_query = input(rotary_query, "rotary_query", {rows, heads, kAny});
  args.sinks = vector(sinks, "sinks", heads);
  args.log_sum_exp = sums_of(log_sum_exp, rows, heads);
  args.cache = picked(key_cache, value_cache, token_scales, args.query.type, args.query.width,
                      args.rotary_query.width);
  require(0 <= rank && rank < size && interleave > 0 && args.cache.block_size % interleave == 0,
          "rank", "be within size, with an interleave that divides a block");
  args.entries = entries(owners, lengths, block_table, rows);
  if (chosen) {
    args.chosen = dense<int32_t>(*chosen, "chosen", {rows, kAny});
    args.top_k = chosen->shape(1);
  }
  launcher.launch(piton_dsa_attention, args, rows);
}

void compress(Launcher& launcher, Array out, Array key_cache, Array owners, Array lengths,
              Array block_table, Array bias) {
  PitonCompress args{.out = output(out, "out", {kAny, kAny}),
                     .bias = input(bias, "bias", {kAny, kAny}),
                     .ratio = shape_of(bias)[0]};
  require(args.ratio > 0 &&
              (args.bias.width == args.out.width || args.bias.width == 2 * args.out.width),
          "bias", "have rows, of once or twice the width of out");
  args.cache = picked(key_cache, std::nullopt, std::nullopt, args.out.type, 2 * args.bias.width, 0);
  args.entries = entries(owners, lengths, block_table, out.shape(0));
  launcher.launch(piton_compress, args, out.shape(0));
}

}  // namespace

void bind_sparse(nanobind::class_<Launcher>& launcher) {
  launcher.def("write_dsa_cache", write_dsa_cache)
      .def("indexer_topk", indexer_topk)
      .def("dsa_attention", dsa_attention)
      .def("compress", compress);
}

}  // namespace piton
