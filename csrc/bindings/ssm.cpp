// The methods for SSM layers: the causal convolution and the scan.
#include "bindings/kv_cache.h"
#include "bindings/methods.h"
#include "bindings/names.h"

namespace piton {
namespace {

PitonStateCache describe_state_cache(const Array& blocks, const char* name, int64_t state_size,
                                     const Array& src_blocks, const Array& dst_blocks,
                                     int64_t num_tokens) {
  return {output(blocks, name, {kAny, state_size}), shape_of(blocks)[0],
          dense<int32_t>(src_blocks, "src_blocks", {num_tokens}),
          dense<int32_t>(dst_blocks, "dst_blocks", {num_tokens})};
}

}  // namespace

void bind_ssm(LauncherClass& methods) {
  PITON_METHOD(causal_conv1d, Array out, Array x, Array weight, MaybeArray bias, Array conv_state,
               Array query_offsets, Array src_blocks, Array dst_blocks, std::string_view act_fn) {
    const PitonTensor inputs = input(x, "x", {kAny, kAny});
    const int64_t num_tokens = x.shape(0);
    // The kernel reads the weight's rows as the heads of one row.
    PitonTensor taps = input(weight, "weight", {kAny, inputs.width});
    taps.num_heads = weight.shape(0);
    taps.head_stride = taps.row_stride;
    launcher.launch(
        piton_causal_conv1d,
        {output(out, "out", shape_of(x)), inputs, taps, vector(bias, "bias", inputs.width),
         describe_state_cache(conv_state, "conv_state", (taps.num_heads - 1) * inputs.width,
                              src_blocks, dst_blocks, num_tokens),
         dense<int32_t>(query_offsets, "query_offsets", {num_tokens}), activation_named(act_fn)},
        num_tokens);
  };

  PITON_METHOD(ssm_scan, Array out, Array query, Array key, Array value, Array log_decay,
               MaybeArray beta, Array ssm_state, Array query_start_loc, Array src_blocks,
               Array dst_blocks, float scale, bool delta_rule, int64_t max_decode_len) {
    const PitonTensor keys = input(key, "key", {kAny, kAny, kAny});
    const int64_t num_tokens = key.shape(0);
    const PitonTensor values = input(value, "value", {num_tokens, kAny, kAny});
    const int64_t num_heads = values.num_heads;
    require(num_heads % keys.num_heads == 0, "value", "have a multiple of the key's heads");
    const bool by_row = log_decay.ndim() == 3;
    PitonTensor decay = by_row ? input(log_decay, "log_decay", {num_tokens, num_heads, keys.width})
                               : input(log_decay, "log_decay", {num_tokens, num_heads});
    if (!by_row) decay = {decay.data, decay.dtype, num_heads, 1, decay.row_stride, 1};
    launcher.launch(
        piton_ssm_scan,
        {output(out, "out", shape_of(value)), input(query, "query", shape_of(key)), keys, values,
         decay, input(beta, "beta", {num_tokens, num_heads}),
         describe_state_cache(ssm_state, "ssm_state", num_heads * keys.width * values.width,
                              src_blocks, dst_blocks, num_tokens),
         describe_batch(query_start_loc), scale, delta_rule},
        num_tokens);
  };
}

}  // namespace piton
