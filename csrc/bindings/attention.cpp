// The methods for RoPE, KV cache writes, paged attention, MLA and encoder attention.
#include "bindings/kv_cache.h"
#include "bindings/methods.h"
#include "bindings/weights.h"

namespace piton {
namespace {

// For x [num_tokens, num_heads, head_size], whose rank has been checked.
PitonRope describe_rope(const Array& positions, const Array& cos_sin, bool interleaved,
                        const Array& x) {
  require_dtype(cos_sin, "cos_sin", float_dtype(x, "x"));
  const PitonTensor table = input(cos_sin, "cos_sin", {kAny, kAny});
  require(table.width % 2 == 0 && table.width <= shape_of(x).back(), "cos_sin",
          "have an even width of at most the head size");
  return {dense<int64_t>(positions, "positions", {shape_of(x)[0]}), table, shape_of(cos_sin)[0],
          interleaved};
}

// The caller adds `rope`.
PitonRotary describe_rotary(const Array& out, const char* out_name, const Array& x,
                            const char* name) {
  PitonRotary args{.x = input(x, name, {kAny, kAny, kAny})};
  require_dtype(out, out_name, args.x.dtype);
  args.out = output(out, out_name, shape_of(x));
  return args;
}

PitonWriteKVCache describe_write(const Array& key, const Array& value, const KVCacheArrays& cache,
                                 const Array& slot_mapping) {
  PitonWriteKVCache args{.key = input(key, "key", {kAny, kAny, kAny})};
  const int64_t num_tokens = key.shape(0);
  args.value = input(value, "value", {num_tokens, args.key.num_heads, kAny});
  require_dtype(value, "value", args.key.dtype);
  args.cache = describe_kv_cache(cache, args.key.dtype, args.key.width, args.value.width);
  require(args.key.num_heads == args.cache.num_heads, "key", "have as many heads as the KV cache");
  args.slot_mapping = dense<int64_t>(slot_mapping, "slot_mapping", {num_tokens});
  return args;
}

void bind_rope_and_writes(LauncherClass& methods) {
  PITON_METHOD(rotary, Array query_out, Array key_out, Array query, Array key, Array positions,
               Array cos_sin, bool interleaved) {
    PitonRotary on_query = describe_rotary(query_out, "query_out", query, "query");
    PitonRotary on_key = describe_rotary(key_out, "key_out", key, "key");
    on_query.rope = describe_rope(positions, cos_sin, interleaved, query);
    on_key.rope = describe_rope(positions, cos_sin, interleaved, key);
    launcher.launch(piton_rotary, on_query, query.shape(0));
    launcher.launch(piton_rotary, on_key, key.shape(0));
  };

  PITON_METHOD(write_kv_cache, Array key, Array value, Array key_cache, Array value_cache,
               MaybeArray token_scales, MaybeArray channel_scales, Array slot_mapping) {
    const PitonWriteKVCache args = describe_write(
        key, value, {key_cache, value_cache, token_scales, channel_scales}, slot_mapping);
    launcher.launch(piton_write_kv_cache, args, key.shape(0));
  };

  PITON_METHOD(read_kv_cache, Array key, Array value, Array key_cache, Array value_cache,
               Array slot_mapping) {
    const PitonWriteKVCache like =
        describe_write(key, value, {key_cache, value_cache, {}, {}}, slot_mapping);
    require(like.cache.layout == PITON_KV_PANELS, "key_cache", "have the panel layout");
    const PitonReadKVCache args{like.cache, output(key, "key", shape_of(key)),
                                output(value, "value", shape_of(value)), like.slot_mapping};
    launcher.launch(piton_read_kv_cache, args, key.shape(0));
  };

  PITON_METHOD(rope_write_kv_cache, Array out, Array query, Array key, Array positions,
               Array cos_sin, bool interleaved, Array value, Array key_cache, Array value_cache,
               MaybeArray token_scales, MaybeArray channel_scales, Array slot_mapping) {
    PitonRotary on_query = describe_rotary(out, "out", query, "query");
    PitonWriteKVCache write = describe_write(
        key, value, {key_cache, value_cache, token_scales, channel_scales}, slot_mapping);
    on_query.rope = describe_rope(positions, cos_sin, interleaved, query);
    write.rope = describe_rope(positions, cos_sin, interleaved, key);
    launcher.launch(piton_rotary, on_query, query.shape(0));
    launcher.launch(piton_write_kv_cache, write, key.shape(0));
  };
}

}  // namespace

void bind_attention(LauncherClass& methods) {
  bind_rope_and_writes(methods);

  PITON_METHOD(paged_attention, Array out, MaybeArray log_sum_exp, Array query, Array key_cache,
               Array value_cache, MaybeArray token_scales, MaybeArray channel_scales,
               Array query_start_loc, Array seq_lens, Array block_table, float scale,
               int64_t window, float soft_cap, MaybeArray sinks, MaybeArray alibi_slopes,
               bool causal) {
    require(scale > 0, "scale", "be positive");
    require(window >= 0, "window", "not be negative");
    require(causal || !alibi_slopes, "causal", "be set for ALiBi");
    PitonAttention args{.query = input(query, "query", {kAny, kAny, kAny}),
                        .batch = describe_batch(query_start_loc, seq_lens, block_table, causal),
                        .scale = scale,
                        .soft_cap = soft_cap,
                        .window = window};
    const int64_t num_tokens = query.shape(0), num_heads = args.query.num_heads;
    args.out = output(out, "out", {num_tokens, num_heads, kAny});
    args.log_sum_exp = describe_log_sum_exp(log_sum_exp, num_tokens, num_heads);
    args.cache = describe_kv_cache({key_cache, value_cache, token_scales, channel_scales},
                                   args.query.dtype, args.query.width, args.out.width);
    require(num_heads % args.cache.num_heads == 0, "query", "have a multiple of the KV heads");
    args.sinks = vector(sinks, "sinks", num_heads);
    args.alibi_slopes = vector(alibi_slopes, "alibi_slopes", num_heads);
    launcher.launch(piton_paged_attention, args, num_tokens);
  };

  PITON_METHOD(mla_attention, Array out, MaybeArray log_sum_exp, Array query, Array query_rope,
               Array key_cache, Array value_cache, MaybeArray token_scales,
               MaybeArray channel_scales, Array query_start_loc, Array seq_lens, Array block_table,
               PackedWeight absorb, PackedWeight key_up, PackedWeight value_up,
               int64_t kv_lora_rank, float scale, int64_t expand_threshold, bool causal) {
    require(scale > 0, "scale", "be positive");
    require(expand_threshold >= 0, "expand_threshold", "not be negative");
    PitonMlaAttention args{.query = input(query, "query", {kAny, kAny, kAny}),
                           .batch = describe_batch(query_start_loc, seq_lens, block_table, causal),
                           .scale = scale,
                           .expand_threshold = expand_threshold};
    const int64_t num_tokens = query.shape(0), num_heads = args.query.num_heads;
    args.query_rope = input(query_rope, "query_rope", {num_tokens, num_heads, kAny});
    require_dtype(query_rope, "query_rope", args.query.dtype);
    args.out = output(out, "out", {num_tokens, num_heads, kAny});
    args.log_sum_exp = describe_log_sum_exp(log_sum_exp, num_tokens, num_heads);
    args.cache = describe_kv_cache({key_cache, value_cache, token_scales, channel_scales},
                                   args.query.dtype, kv_lora_rank, args.query_rope.width);
    require(args.cache.layout != PITON_KV_PANELS && args.cache.num_heads == 1, "key_cache",
            "hold rows of one head");
    args.absorb = describe_weight(absorb, kv_lora_rank, args.query.width, num_heads);
    args.key_up = describe_weight(key_up, args.query.width, kv_lora_rank, num_heads);
    args.value_up = describe_weight(value_up, args.out.width, kv_lora_rank, num_heads);
    for (const PitonWeight& weight : {args.absorb, args.key_up, args.value_up}) {
      require_operand(query, "query", weight);
    }
    launcher.launch(piton_mla_attention, args, num_tokens);
  };

  PITON_METHOD(dense_attention, Array out, Array query, Array key, Array value,
               Array query_start_loc, float scale, int64_t window) {
    require(scale > 0, "scale", "be positive");
    require(window >= 0, "window", "not be negative");
    PitonDenseAttention args{.query = input(query, "query", {kAny, kAny, kAny}),
                             .batch = describe_batch(query_start_loc),
                             .scale = scale,
                             .window = window};
    const int64_t num_tokens = query.shape(0);
    args.key = input(key, "key", {num_tokens, kAny, args.query.width});
    args.value = input(value, "value", {num_tokens, args.key.num_heads, kAny});
    require_dtype(key, "key", args.query.dtype);
    require_dtype(value, "value", args.query.dtype);
    require(args.query.num_heads % args.key.num_heads == 0, "query",
            "have a multiple of the KV heads");
    args.out = output(out, "out", {num_tokens, args.query.num_heads, args.value.width});
    launcher.launch(piton_dense_attention, args, num_tokens);
  };

  PITON_METHOD(merge_attention, Array out, MaybeArray log_sum_exp, Array partial_out,
               Array partial_lse) {
    PitonMergeAttention args{.out = output(out, "out", {kAny, kAny, kAny})};
    const int64_t num_tokens = out.shape(0), num_heads = args.out.num_heads;
    args.log_sum_exp = describe_log_sum_exp(log_sum_exp, num_tokens, num_heads);
    args.partial_lse = dense<float>(partial_lse, "partial_lse", {num_tokens, kAny, num_heads});
    const int64_t num_parts = args.num_parts = partial_lse.shape(1);
    require_shape(partial_out, "partial_out", {num_tokens, num_parts, num_heads, args.out.width});
    require_contiguous(partial_out, "partial_out", 3);
    // The kernel takes the parts and the heads as one dimension.
    const int64_t stride = partial_out.stride(num_heads > 1 ? 2 : 1);
    require(num_parts == 1 || (num_parts > 1 && partial_out.stride(1) == num_heads * stride),
            "partial_out", "have parts that follow one another");
    args.partial_out = {.data = partial_out.data(),
                        .dtype = float_dtype(partial_out, "partial_out"),
                        .num_heads = num_parts * num_heads,
                        .width = args.out.width,
                        .row_stride = partial_out.stride(0),
                        .head_stride = stride};
    launcher.launch(piton_merge_attention, args, num_tokens);
  };
}

}  // namespace piton
