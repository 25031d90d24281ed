// Checks a layer's KV cache and a step's requests, and describes them to the kernels.
#pragma once

#include "bindings/arrays.h"

namespace piton {

struct KVCacheArrays {
  const Array &keys, &values;
  const MaybeArray &token_scales, &channel_scales;
};

// For keys and values of `dtype`. The layout follows from the rank and the dtype of the arrays. A
// DSA cache has blocks of any size, and may have no values.
PitonKVCache describe_kv_cache(const KVCacheArrays& arrays, PitonDtype dtype, int64_t key_head_size,
                               int64_t value_head_size, bool is_dsa = false);

PitonBatch describe_batch(const Array& query_start_loc, const Array& seq_lens,
                          const Array& block_table, bool causal);
// For kernels without a KV cache.
PitonBatch describe_batch(const Array& query_start_loc);

// [num_tokens, num_heads], whose rows may be strided.
PitonLogSumExp describe_log_sum_exp(const MaybeArray& array, int64_t num_tokens, int64_t num_heads);

}  // namespace piton
