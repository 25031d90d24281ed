// The methods for DSA (DeepSeek sparse attention): its KV cache, indexer, attention and compressor.
// Those for block-sparse attention are here too, since its indexer has such a KV cache.
#include "bindings/kv_cache.h"
#include "bindings/methods.h"
#include "weights/panel.h"

namespace piton {
namespace {

PitonKVCache describe_dsa_cache(const Array& keys, const MaybeArray& values,
                                const MaybeArray& token_scales, PitonDtype dtype,
                                int64_t key_head_size, int64_t value_head_size) {
  require(values.has_value() == (value_head_size > 0), "value_cache", "come with a RoPE part");
  return describe_kv_cache({keys, values.value_or(keys), token_scales, std::nullopt}, dtype,
                           key_head_size, value_head_size, true);
}

PitonTokenContexts describe_contexts(const Array& req_indices, const Array& context_lens,
                                     const Array& block_table, int64_t num_tokens) {
  return {dense<int32_t>(req_indices, "req_indices", {num_tokens}),
          dense<int32_t>(context_lens, "context_lens", {num_tokens}),
          dense<int32_t>(block_table, "block_table", {kAny, kAny}), shape_of(block_table)[0],
          shape_of(block_table)[1]};
}

void bind_block_sparse(LauncherClass& methods) {
  PITON_METHOD(block_topk, Array topk_blocks, Array query, Array key_cache, MaybeArray token_scales,
               Array req_indices, Array context_lens, Array block_table, int64_t sparse_block_size,
               int64_t num_local_blocks, int64_t top_k) {
    require(
        0 < sparse_block_size && sparse_block_size <= INT32_MAX && sparse_block_size % kPanel == 0,
        "sparse_block_size", "be an int32 of whole panels");
    require(0 < num_local_blocks && num_local_blocks <= top_k, "num_local_blocks",
            "be from 1 to top_k");
    const PitonTensor queries = input(query, "query", {kAny, kAny, kAny});
    require(queries.num_heads > 0, "query", "have heads");
    const int64_t num_tokens = query.shape(0);
    launcher.launch(
        piton_block_topk,
        {dense<int32_t>(topk_blocks, "topk_blocks", {num_tokens, queries.num_heads, top_k}),
         sparse_block_size, num_local_blocks, top_k, queries,
         describe_dsa_cache(key_cache, std::nullopt, token_scales, queries.dtype, queries.width, 0),
         describe_contexts(req_indices, context_lens, block_table, num_tokens)},
        num_tokens);
  };

  PITON_METHOD(block_sparse_attention, Array out, Array query, Array key_cache, Array value_cache,
               MaybeArray token_scales, MaybeArray channel_scales, Array req_indices,
               Array num_keys, Array block_table, Array topk_blocks, int64_t sparse_block_size,
               float scale) {
    require(scale > 0, "scale", "be positive");
    PitonBlockSparseAttention args{.query = input(query, "query", {kAny, kAny, kAny}),
                                   .block_size = sparse_block_size,
                                   .scale = scale};
    const int64_t num_tokens = query.shape(0), num_heads = args.query.num_heads;
    args.out = output(out, "out", {num_tokens, num_heads, kAny});
    args.cache = describe_kv_cache({key_cache, value_cache, token_scales, channel_scales},
                                   args.query.dtype, args.query.width, args.out.width);
    require(num_heads > 0 && num_heads % args.cache.num_heads == 0, "query",
            "have a multiple of the KV heads");
    require(0 < sparse_block_size && sparse_block_size <= INT32_MAX &&
                sparse_block_size % args.cache.block_size == 0,
            "sparse_block_size", "be an int32 of whole KV cache blocks");
    args.req_indices = dense<int32_t>(req_indices, "req_indices", {num_tokens});
    args.num_keys = dense<int32_t>(num_keys, "num_keys", {num_tokens});
    args.block_table = dense<int32_t>(block_table, "block_table", {kAny, kAny});
    args.num_reqs = block_table.shape(0);
    args.block_table_stride = block_table.shape(1);
    args.topk_blocks =
        dense<int32_t>(topk_blocks, "topk_blocks", {num_tokens, args.cache.num_heads, kAny});
    args.top_k = topk_blocks.shape(2);
    launcher.launch(piton_block_sparse_attention, args, num_tokens);
  };
}

}  // namespace

void bind_dsa(LauncherClass& methods) {
  bind_block_sparse(methods);

  PITON_METHOD(write_dsa_cache, Array key, MaybeArray value, Array key_cache,
               MaybeArray value_cache, MaybeArray token_scales, Array slot_mapping) {
    PitonWriteKVCache args{.key = input(key, "key", {kAny, 1, kAny})};
    const int64_t num_tokens = key.shape(0);
    args.value = input(value, "value", {num_tokens, 1, kAny});
    args.cache = describe_dsa_cache(key_cache, value_cache, token_scales, args.key.dtype,
                                    args.key.width, args.value.width);
    args.slot_mapping = dense<int64_t>(slot_mapping, "slot_mapping", {num_tokens});
    launcher.launch(piton_write_kv_cache, args, num_tokens);
  };

  PITON_METHOD(indexer_topk, Array topk_indices, Array query, Array weights, Array key_cache,
               MaybeArray token_scales, Array req_indices, Array context_lens, Array block_table,
               int64_t top_k) {
    require(top_k > 0, "top_k", "be positive");
    const PitonTensor queries = input(query, "query", {kAny, kAny, kAny});
    const int64_t num_tokens = query.shape(0);
    launcher.launch(
        piton_indexer_topk,
        {dense<int32_t>(topk_indices, "topk_indices", {num_tokens, top_k}), top_k, queries,
         input(weights, "weights", {num_tokens, queries.num_heads}),
         describe_dsa_cache(key_cache, std::nullopt, token_scales, queries.dtype, queries.width, 0),
         describe_contexts(req_indices, context_lens, block_table, num_tokens)},
        num_tokens);
  };

  PITON_METHOD(expand_pools, Array topk_indices, Array pool_indices, Array context_lens,
               int64_t pool_size) {
    require(0 < pool_size && pool_size <= INT32_MAX, "pool_size", "be a positive int32");
    const int32_t* pools = dense<int32_t>(pool_indices, "pool_indices", {kAny, kAny});
    const int64_t num_tokens = pool_indices.shape(0), num_pools = pool_indices.shape(1);
    const int64_t width = (num_pools + 1) * pool_size - 1;
    launcher.launch(
        piton_expand_pools,
        {dense<int32_t>(topk_indices, "topk_indices", {num_tokens, width}), pools,
         dense<int32_t>(context_lens, "context_lens", {num_tokens}), num_pools, pool_size},
        num_tokens);
  };

  PITON_METHOD(dsa_attention, Array out, MaybeArray log_sum_exp, Array query, MaybeArray query_rope,
               Array key_cache, MaybeArray value_cache, MaybeArray token_scales, Array req_indices,
               Array context_lens, Array block_table, MaybeArray topk_indices, int64_t window,
               int64_t cp_rank, int64_t cp_size, int64_t cp_interleave, float scale,
               MaybeArray sinks) {
    require(scale > 0, "scale", "be positive");
    require(window >= 0, "window", "not be negative");
    PitonDsaAttention args{.query = input(query, "query", {kAny, kAny, kAny}),
                           .window = window,
                           .cp_rank = cp_rank,
                           .cp_size = cp_size,
                           .cp_interleave = cp_interleave,
                           .scale = scale};
    const int64_t num_tokens = query.shape(0), num_heads = args.query.num_heads;
    args.out = output(out, "out", shape_of(query));
    args.query_rope = input(query_rope, "query_rope", {num_tokens, num_heads, kAny});
    args.sinks = vector(sinks, "sinks", num_heads);
    args.log_sum_exp = describe_log_sum_exp(log_sum_exp, num_tokens, num_heads);
    args.cache = describe_dsa_cache(key_cache, value_cache, token_scales, args.query.dtype,
                                    args.query.width, args.query_rope.width);
    require(0 <= cp_rank && cp_rank < cp_size, "cp_rank", "be within cp_size");
    require(cp_interleave > 0 && args.cache.block_size % cp_interleave == 0, "cp_interleave",
            "divide the block size");
    args.contexts = describe_contexts(req_indices, context_lens, block_table, num_tokens);
    if (topk_indices) {
      args.topk_indices = dense<int32_t>(*topk_indices, "topk_indices", {num_tokens, kAny});
      args.top_k = topk_indices->shape(1);
    }
    launcher.launch(piton_dsa_attention, args, num_tokens);
  };

  PITON_METHOD(compress_kv, Array out, Array key_cache, Array req_indices, Array context_lens,
               Array block_table, Array bias) {
    PitonCompressKV args{.out = output(out, "out", {kAny, kAny}),
                         .bias = input(bias, "bias", {kAny, kAny}),
                         .ratio = shape_of(bias)[0]};
    require(args.ratio > 0 &&
                (args.bias.width == args.out.width || args.bias.width == 2 * args.out.width),
            "bias", "have rows, of once or twice the width of out");
    args.cache = describe_dsa_cache(key_cache, std::nullopt, std::nullopt, args.out.dtype,
                                    2 * args.bias.width, 0);
    args.contexts = describe_contexts(req_indices, context_lens, block_table, out.shape(0));
    launcher.launch(piton_compress_kv, args, out.shape(0));
  };
}

}  // namespace piton
