#include "bindings/kv_cache.h"

#include "weights/panel.h"

namespace piton {
namespace {

void describe_scales(const KVCacheArrays& arrays, PitonKVCache& cache) {
  const bool is_fp8 = cache.layout == PITON_KV_FP8_ROWS;
  require(arrays.token_scales.has_value() + arrays.channel_scales.has_value() ==
              (is_fp8 || cache.layout == PITON_KV_INT8_ROWS),
          "key_cache",
          "have either token_scales or channel_scales if it has 8 bits, and else neither");
  require(!is_fp8 || arrays.token_scales, "key_cache", "have token_scales if it is FP8");
  if (const MaybeArray& scales = arrays.token_scales) {
    require_dtype(*scales, "token_scales", PITON_FLOAT32);
    require_shape(*scales, "token_scales",
                  {cache.num_blocks, cache.num_heads, cache.block_size, 2});
    require_contiguous(*scales, "token_scales", 1);
    cache.token_scales = static_cast<float*>(scales->data());
    cache.scale_block_stride = scales->stride(0);
  }
  if (arrays.channel_scales) {
    cache.channel_scales =
        dense<float>(*arrays.channel_scales, "channel_scales",
                     {2, cache.num_heads, cache.key_head_size + cache.value_head_size});
  }
}

}  // namespace

PitonKVCache describe_kv_cache(const KVCacheArrays& arrays, PitonDtype dtype, int64_t key_head_size,
                               int64_t value_head_size, bool is_dsa) {
  const auto& [keys, values, token_scales, channel_scales] = arrays;
  const bool int8 = keys.dtype() == nanobind::dtype<int8_t>();
  const bool fp8 = keys.dtype() == nanobind::dtype<uint8_t>();
  const bool is_rows = int8 || fp8 || keys.ndim() == 4;
  const auto shape_for = [&](int64_t num_blocks, int64_t num_heads, int64_t length,
                             int64_t head_size) {
    Shape shape{num_blocks, num_heads, length, padded(head_size)};
    if (!is_rows) shape.push_back(kPanel);
    return shape;
  };
  require_shape(keys, "key_cache", shape_for(kAny, kAny, kAny, key_head_size));
  const Shape shape = shape_of(keys);
  const int64_t block_size = shape[2] * (is_rows ? 1 : kPanel);
  require(shape[1] > 0 && block_size > 0 && (is_dsa || block_size % kPanel == 0), "key_cache",
          "have blocks of whole panels");
  require(!is_dsa || (is_rows && shape[1] == 1), "key_cache", "hold rows of one head");
  if (value_head_size) {
    require_shape(values, "value_cache", shape_for(shape[0], shape[1], shape[2], value_head_size));
  }
  require_contiguous(keys, "key_cache", 1);
  require_contiguous(values, "value_cache", 1);
  if (!int8 && !fp8) require_dtype(keys, "key_cache", dtype);
  require(values.dtype() == keys.dtype(), "value_cache", "have the dtype of key_cache");
  PitonKVCache cache{.keys = keys.data(),
                     .values = values.data(),
                     .layout = int8      ? PITON_KV_INT8_ROWS
                               : fp8     ? PITON_KV_FP8_ROWS
                               : is_rows ? PITON_KV_ROWS
                                         : PITON_KV_PANELS,
                     .dtype = dtype,
                     .num_blocks = shape[0],
                     .block_size = block_size,
                     .num_heads = shape[1],
                     .key_head_size = key_head_size,
                     .value_head_size = value_head_size,
                     .key_block_stride = keys.stride(0),
                     .value_block_stride = values.stride(0)};
  describe_scales(arrays, cache);
  return cache;
}

PitonBatch describe_batch(const Array& query_start_loc, const Array& seq_lens,
                          const Array& block_table, bool causal) {
  PitonBatch batch{.seq_lens = dense<int32_t>(seq_lens, "seq_lens", {kAny}),
                   .num_reqs = shape_of(seq_lens)[0],
                   .causal = causal};
  batch.query_start_loc = dense<int32_t>(query_start_loc, "query_start_loc", {batch.num_reqs + 1});
  batch.block_table = dense<int32_t>(block_table, "block_table", {batch.num_reqs, kAny});
  batch.block_table_stride = block_table.shape(1);
  return batch;
}

PitonLogSumExp describe_log_sum_exp(const MaybeArray& array, int64_t num_tokens,
                                    int64_t num_heads) {
  if (!array) return {};
  require_dtype(*array, "log_sum_exp", PITON_FLOAT32);
  require_shape(*array, "log_sum_exp", {num_tokens, num_heads});
  require_contiguous(*array, "log_sum_exp", 1);
  return {static_cast<float*>(array->data()), array->stride(0)};
}

PitonBatch describe_batch(const Array& query_start_loc) {
  const int32_t* starts = dense<int32_t>(query_start_loc, "query_start_loc", {kAny});
  require(query_start_loc.shape(0) > 0, "query_start_loc", "not be empty");
  return {.query_start_loc = starts, .num_reqs = shape_of(query_start_loc)[0] - 1};
}

}  // namespace piton
