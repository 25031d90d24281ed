// The methods for GEMM, embedding, LoRA, norms and elementwise operators.
#include "bindings/methods.h"
#include "bindings/names.h"
#include "bindings/weights.h"
#include "weights/quantized.h"

namespace piton {
namespace {

void launch_linear(Launcher& launcher, const Array& out, const Array& x, const PackedWeight& weight,
                   const MaybeArray& bias, int64_t n, PitonActivation gate) {
  PitonLinear args{.x = input(x, "x", {kAny, kAny}), .gate = gate};
  const int64_t num_tokens = x.shape(0);
  args.weight = describe_weight(weight, n, args.x.width);
  args.out = output(out, "out", {num_tokens, gate == PITON_IDENTITY ? n : n / 2});
  args.bias = vector(bias, "bias", n);
  require_operand(x, "x", args.weight);
  launcher.launch(piton_linear, args, num_tokens);
}

PitonActivation gate_named(std::string_view act_fn) {
  const PitonActivation gate = activation_named(act_fn);
  require(gate != PITON_IDENTITY, "act_fn", "not be identity");
  return gate;
}

void bind_gemm(LauncherClass& methods) {
  PITON_METHOD(linear, Array out, Array x, PackedWeight weight, MaybeArray bias,
               int64_t out_features, TorchDtype dtype) {
    launch_linear(launcher, out, x, weight, bias, out_features, PITON_IDENTITY);
  };

  PITON_METHOD(gated_linear, Array out, Array x, PackedWeight weight, MaybeArray bias,
               int64_t out_features, std::string_view act_fn) {
    require(out_features % (2 * kPanel) == 0, "out_features", "be two halves of whole panels");
    launch_linear(launcher, out, x, weight, bias, out_features, gate_named(act_fn));
  };

  PITON_METHOD(linear_by_head, Array out, Array x, PackedWeight weight, int64_t out_features) {
    PitonLinearByHead args{.x = input(x, "x", {kAny, kAny, kAny})};
    const int64_t num_tokens = x.shape(0);
    args.weight = describe_weight(weight, out_features, args.x.width, args.x.num_heads);
    args.out = output(out, "out", {num_tokens, args.x.num_heads, out_features});
    require_operand(x, "x", args.weight);
    launcher.launch(piton_linear_by_head, args, num_tokens);
  };

  PITON_METHOD(apply_lora, Array out, Array base, Array x, Array lora_a, Array lora_b,
               Array lora_ranks, Array slice_bounds, Array lora_indices) {
    PitonLora args{.x = input(x, "x", {kAny, kAny}),
                   .lora_b = input(lora_b, "lora_b", {kAny, kAny, kAny})};
    const int64_t num_tokens = x.shape(0), max_rank = args.lora_b.num_heads, n = args.lora_b.width;
    require(max_rank % 8 == 0, "lora_b", "have a multiple of 8 rows for each adapter");
    args.num_adapters = lora_b.shape(0);
    args.slice_bounds = dense<int32_t>(slice_bounds, "slice_bounds", {kAny});
    args.num_slices = slice_bounds.shape(0) - 1;
    args.out = output(out, "out", {num_tokens, n});
    args.base = input(base, "base", {num_tokens, n});
    args.lora_a =
        input(lora_a, "lora_a", {args.num_adapters, args.num_slices * max_rank, args.x.width});
    require_dtype(lora_a, "lora_a", args.x.dtype);
    require_dtype(lora_b, "lora_b", args.x.dtype);
    args.lora_ranks = dense<int32_t>(lora_ranks, "lora_ranks", {args.num_adapters});
    args.lora_indices = dense<int32_t>(lora_indices, "lora_indices", {num_tokens});
    launcher.launch(piton_apply_lora, args, num_tokens);
  };

  PITON_METHOD(embedding, Array out, Array ids, PackedWeight weight, int64_t vocab_size,
               int64_t hidden_size, TorchDtype dtype, std::optional<int64_t> vocab_start) {
    PitonEmbedding args{.weight = describe_weight(weight, vocab_size, hidden_size),
                        .ids = dense<int64_t>(ids, "ids", {kAny}),
                        .vocab_size = vocab_size,
                        .is_shard = vocab_start.has_value(),
                        .vocab_start = vocab_start.value_or(0)};
    const int64_t num_tokens = ids.shape(0);
    args.out = output(out, "out", {num_tokens, hidden_size});
    require_operand(out, "out", args.weight);
    launcher.launch(piton_embedding, args, num_tokens);
  };

  // For aten's embedding in a graph.
  PITON_METHOD(gather, Array out, Array ids, Array table) {
    PitonEmbedding args{.table = input(table, "table", {kAny, kAny}),
                        .ids = dense<int64_t>(ids, "ids", {kAny}),
                        .vocab_size = shape_of(table)[0]};
    const int64_t num_tokens = ids.shape(0);
    args.out = output(out, "out", {num_tokens, args.table.width});
    require_dtype(out, "out", args.table.dtype);
    launcher.launch(piton_embedding, args, num_tokens);
  };

  PITON_METHOD(quantize_blocks, Array qweight, Array factors, Array scales, Array weight,
               Array moments, int bits, int levels, int64_t block_size) {
    const PitonTensor source = input(weight, "weight", {kAny, kAny});
    const int64_t n = weight.shape(0), k = source.width;
    require(levels == PITON_LEVELS_NORMAL ? bits == 4 : levels == 0 && 2 <= bits && bits <= 8,
            "levels", "be uniform with 2 to 8 bits, or normal with 4");
    require(block_size > 0 && block_size % kPanel == 0, "block_size", "be a multiple of 32");
    launcher.launch(
        piton_quantize_blocks,
        {.qweight = dense<int8_t>(qweight, "qweight", {n, k}),
         .factors = dense<int8_t>(factors, "factors", {n, ceil_div(k, block_size)}),
         .scales = dense<float>(scales, "scales", {n, 1}),
         .weight = source,
         .moments = dense<float>(moments, "moments", {2, padded(k)}),
         .blocks = {.bits = bits, .levels = PitonLevels(levels), .block_size = block_size}},
        n);
  };
}

// Checks what all norms share. The caller adds the residual or the bias.
PitonNorm describe_norm(const Array& out, const Array& x, const MaybeArray& weight, float epsilon) {
  PitonNorm args{.x = input(x, "x"), .epsilon = epsilon};
  require_dtype(out, "out", args.x.dtype);
  args.out = output(out, "out", shape_of(x));
  args.weight = vector(weight, "weight", args.x.width);
  return args;
}

void bind_norms(LauncherClass& methods) {
  PITON_METHOD(rms_norm, Array out, Array x, MaybeArray weight, float epsilon) {
    const PitonNorm args = describe_norm(out, x, weight, epsilon);
    launcher.launch(piton_norm, args, x.shape(0));
  };

  PITON_METHOD(add_rms_norm, Array out, Array sum, Array x, Array residual, MaybeArray weight,
               float epsilon) {
    PitonNorm args = describe_norm(out, x, weight, epsilon);
    require_dtype(residual, "residual", args.x.dtype);
    require_dtype(sum, "sum", args.x.dtype);
    args.sum = output(sum, "sum", shape_of(x));
    args.residual = input(residual, "residual", shape_of(x));
    launcher.launch(piton_norm, args, x.shape(0));
  };

  PITON_METHOD(layer_norm, Array out, Array x, MaybeArray weight, MaybeArray bias, float epsilon) {
    PitonNorm args = describe_norm(out, x, weight, epsilon);
    args.bias = vector(bias, "bias", args.x.width);
    args.centered = true;
    launcher.launch(piton_norm, args, x.shape(0));
  };
}

void bind_elementwise(LauncherClass& methods) {
  PITON_METHOD(activation, Array out, Array x, std::string_view act_fn) {
    PitonActivate args{.x = input(x, "x"), .activation = activation_named(act_fn)};
    args.out = output(out, "out", shape_of(x));
    launcher.launch(piton_activate, args, x.shape(0));
  };

  PITON_METHOD(gated_activation, Array out, Array x, std::string_view act_fn) {
    PitonActivate args{.x = input(x, "x", {kAny, kAny}), .activation = activation_named(act_fn)};
    require(args.x.width % 2 == 0, "x", "have an even width");
    args.x.width /= 2;
    args.up = args.x;
    args.up.data = static_cast<std::byte*>(args.x.data) + args.x.width * size_of(args.x.dtype);
    const int64_t num_tokens = x.shape(0);
    args.out = output(out, "out", {num_tokens, args.x.width});
    launcher.launch(piton_activate, args, num_tokens);
  };

  // This and the next are for aten's arithmetic in a graph.
  PITON_METHOD(elementwise, Array out, Array left, MaybeArray right, float scalar,
               std::string_view operation) {
    const PitonTensor first = input(left, "left");
    const Shape shape = shape_of(left);
    Shape right_shape = shape;
    if (right && right->ndim() && shape_of(*right).back() == 1) right_shape.back() = 1;
    launcher.launch(piton_elementwise,
                    {output(out, "out", shape), first, input(right, "right", right_shape), scalar,
                     named<PitonOperation>(
                         operation, "operation",
                         {"copy", "add", "subtract", "multiply", "divide", "minimum", "maximum"})},
                    shape[0]);
  };

  PITON_METHOD(integer_elementwise, Array out, Array left, MaybeArray right, int64_t scalar,
               std::string_view operation) {
    const int64_t* first = dense<int64_t>(left, "left", {kAny});
    const Shape shape = shape_of(left);
    launcher.launch(piton_integer_elementwise,
                    {dense<int64_t>(out, "out", shape), first,
                     right ? dense<int64_t>(*right, "right", shape) : nullptr, scalar,
                     named<PitonIntegerOperation>(operation, "operation",
                                                  {"add", "and", "or", "left", "right"})},
                    shape[0]);
  };
}

void bind_hyper_connections(LauncherClass& methods) {
  PITON_METHOD(hyper_connection_pre, Array out, Array mixing, Array streams, Array weight,
               Array scales, Array offsets, float norm_epsilon, float epsilon, int64_t iterations) {
    const PitonTensor residual = input(streams, "streams", {kAny, kAny, kAny});
    const int64_t num_tokens = streams.shape(0), num_streams = residual.num_heads;
    const int64_t num_logits = (2 + num_streams) * num_streams;
    launcher.launch(
        piton_hyper_connection_pre,
        {output(out, "out", {num_tokens, residual.width}),
         output(mixing, "mixing", {num_tokens, num_logits - num_streams}), residual,
         input(weight, "weight", {num_logits, num_streams * residual.width}),
         dense<float>(scales, "scales", {3}), dense<float>(offsets, "offsets", {num_logits}),
         norm_epsilon, epsilon, iterations},
        num_tokens);
  };

  PITON_METHOD(hyper_connection_post, Array out, Array streams, Array x, Array mixing) {
    const PitonTensor residual = input(streams, "streams", {kAny, kAny, kAny});
    const int64_t num_tokens = streams.shape(0), num_streams = residual.num_heads;
    require_dtype(mixing, "mixing", PITON_FLOAT32);
    launcher.launch(piton_hyper_connection_post,
                    {output(out, "out", shape_of(streams)), residual,
                     input(x, "x", {num_tokens, residual.width}),
                     input(mixing, "mixing", {num_tokens, (1 + num_streams) * num_streams})},
                    num_tokens);
  };
}

}  // namespace

void bind_kernels(LauncherClass& methods) {
  bind_gemm(methods);
  bind_norms(methods);
  bind_elementwise(methods);
  bind_hyper_connections(methods);
}

}  // namespace piton
