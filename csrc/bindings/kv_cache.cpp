#include "bindings/kv_cache.h"

#include "weights/panel.h"

namespace piton {
namespace {

void describe_scales(const CacheArrays& arrays, PitonCache& cache) {
  require(arrays.token_scales.has_value() + arrays.channel_scales.has_value() ==
              (cache.layout == PITON_INT8_ROWS),
          "key_cache",
          "have either token_scales or channel_scales if it is int8, and else neither");
  if (const MaybeArray& scales = arrays.token_scales) {
    require_type(*scales, "token_scales", PITON_FLOAT32);
    require_shape(*scales, "token_scales", {cache.blocks, cache.heads, cache.block_size, 2});
    require_contiguous(*scales, "token_scales", 1);
    cache.token_scales = static_cast<float*>(scales->data());
    cache.scale_block_stride = scales->stride(0);
  }
  if (arrays.channel_scales) {
    cache.channel_scales = dense<float>(*arrays.channel_scales, "channel_scales",
                                        {2, cache.heads, cache.key_width + cache.value_width});
  }
}

}  // namespace

PitonCache cache(const CacheArrays& arrays, PitonType type, int64_t key_width, int64_t value_width,
                 bool picked) {
  const auto& [keys, values, token_scales, channel_scales] = arrays;
  const bool int8 = keys.dtype() == nanobind::dtype<int8_t>(), rows = int8 || keys.ndim() == 4;
  const auto shape_for = [&](int64_t blocks, int64_t heads, int64_t length, int64_t width) {
    Shape shape{blocks, heads, length, padded(width)};
    if (!rows) shape.push_back(kPanel);
    return shape;
  };
  require_shape(keys, "key_cache", shape_for(kAny, kAny, kAny, key_width));
  const Shape shape = shape_of(keys);
  const int64_t block_size = shape[2] * (rows ? 1 : kPanel);
  require(shape[1] > 0 && block_size > 0 && (picked || block_size % kPanel == 0), "key_cache",
          "have blocks of whole panels");
  require(!picked || (rows && shape[1] == 1), "key_cache", "hold rows of one head");
  if (value_width) {
    require_shape(values, "value_cache", shape_for(shape[0], shape[1], shape[2], value_width));
  }
  require_contiguous(keys, "key_cache", 1);
  require_contiguous(values, "value_cache", 1);
  if (!int8) require_type(keys, "key_cache", type);
  require(values.dtype() == keys.dtype(), "value_cache", "have the type of key_cache");
  PitonCache cache{.keys = keys.data(),
                   .values = values.data(),
                   .layout = int8   ? PITON_INT8_ROWS
                             : rows ? PITON_ROWS
                                    : PITON_PANELS,
                   .type = type,
                   .blocks = shape[0],
                   .block_size = block_size,
                   .heads = shape[1],
                   .key_width = key_width,
                   .value_width = value_width,
                   .key_block_stride = keys.stride(0),
                   .value_block_stride = values.stride(0)};
  describe_scales(arrays, cache);
  return cache;
}

PitonBatch batch(const Array& query_starts, const Array& seq_lens, const Array& block_table,
                 bool causal) {
  PitonBatch batch{.seq_lens = dense<int32_t>(seq_lens, "seq_lens", {kAny}),
                   .requests = shape_of(seq_lens)[0],
                   .causal = causal};
  batch.query_starts = dense<int32_t>(query_starts, "query_starts", {batch.requests + 1});
  batch.block_table = dense<int32_t>(block_table, "block_table", {batch.requests, kAny});
  batch.table_width = block_table.shape(1);
  return batch;
}

PitonLogSumExp sums_of(const MaybeArray& array, int64_t rows, int64_t heads) {
  if (!array) return {};
  require_type(*array, "log_sum_exp", PITON_FLOAT32);
  require_shape(*array, "log_sum_exp", {rows, heads});
  require_contiguous(*array, "log_sum_exp", 1);
  return {static_cast<float*>(array->data()), array->stride(0)};
}

PitonBatch batch(const Array& query_starts) {
  const int32_t* starts = dense<int32_t>(query_starts, "query_starts", {kAny});
  require(query_starts.shape(0) > 0, "query_starts", "not be empty");
  return {.query_starts = starts, .requests = shape_of(query_starts)[0] - 1};
}

}  // namespace piton
