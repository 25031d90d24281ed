"""Self-tests of GEMMs in each weight format, LoRA, embeddings, MoE routing and MoE experts."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.quant.matrix import ActivationQuant, Matrix, QuantizedMatrix, stack_matrices
from vllm_piton.selftest.compare import Bench, Outcome, Pair, on_host

# Each format's weight bits, quantization group size and activation quantization.
FORMATS = {
    "float": None,
    "W8A8": (8, None, ActivationQuant.PER_TOKEN),
    "W8A8 static": (8, None, ActivationQuant.STATIC),
    "W8A16": (8, None, ActivationQuant.NONE),
    "W4A16": (4, 64, ActivationQuant.NONE),
    "W4A8": (4, None, ActivationQuant.PER_TOKEN),
    "FP8": (8, 128, ActivationQuant.NONE),
    "MXFP8": (8, 32, ActivationQuant.NONE),
    "MXFP4": (4, 32, ActivationQuant.NONE),
}
# Loose, because a device may skip activation quantization, and a tie may round either way.
_W8A8_BOUND = 0.04
# A device may quantize the activations to FP8, which has 4 significant bits.
_MX_BOUND = 0.1


def matrix(bench: Bench, format: str, out_features: int, in_features: int) -> Matrix:
    """Return a random [out_features, in_features] weight in one of the `FORMATS`."""
    if (kind := FORMATS[format]) is None:
        return bench.normal(out_features, in_features, scale=in_features**-0.5)
    bits, group_size, act_quant = kind
    half = 1 << bits - 1
    num_groups = in_features // (group_size or in_features)
    generator = bench.generator
    qweight = torch.randint(-half, half, (out_features, in_features), generator=generator)
    scales = (
        (1 + torch.rand(out_features, num_groups, generator=generator)) * in_features**-0.5 / half
    )
    if format.startswith("MX"):
        codes = (
            (qweight + half).to(torch.uint8)
            if bits == 4
            else qweight.float().to(torch.float8_e4m3fn)
        )
        powers, ones = scales.log2().round().exp2(), torch.ones(out_features, 1)
        return QuantizedMatrix(codes, powers, bits, 32, channel_scales=ones)
    is_asymmetric = bits == 4 and act_quant is ActivationQuant.NONE
    zeros = (
        torch.randint(-2, 3, scales.shape, generator=generator).float() if is_asymmetric else None
    )
    return QuantizedMatrix(
        qweight.float().to(torch.float8_e4m3fn if format == "FP8" else torch.int8),
        scales,
        bits,
        group_size or in_features,
        act_quant,
        zeros,
        input_scale_offset=torch.tensor([0.035, -9])
        if act_quant is ActivationQuant.STATIC
        else None,
    )


def bound_of(format: str) -> float:
    """Return the error that a GEMM in `format` may have, if rounding alone is not the bound."""
    return _W8A8_BOUND if "A8" in format else _MX_BOUND * format.startswith("MX")


def linear(bench: Bench, format: str) -> Outcome:
    """Check plain and gated GEMMs with a weight in `format`."""
    weight, bias = bench.weight(matrix(bench, format, 384, 256)), bench.normal(384)
    results = [bench.run(ops.gated_linear, bench.normal(5, 256), weight, None, 384, "silu")]
    for num_tokens, maybe_bias, dtype in ((1, None, torch.float32), (37, bias, bench.dtype)):
        results.append(
            bench.run(ops.linear, bench.normal(num_tokens, 256), weight, maybe_bias, 384, dtype)
        )
    return bench.compare(results, bound_of(format))


def linear_by_head(
    bench: Bench, num_heads: int = 3, out_features: int = 96, in_features: int = 128
) -> Outcome:
    """Check the batched GEMM that has one weight per head."""
    stack = bench.weight(
        bench.normal(num_heads, out_features, in_features, scale=in_features**-0.5),
        WeightRole.PER_HEAD,
    )
    inputs = (bench.normal(num_tokens, num_heads, in_features) for num_tokens in (1, 37))
    return bench.compare([bench.run(ops.linear_by_head, x, stack, out_features) for x in inputs])


def lora(
    bench: Bench, in_features: int = 256, output_sizes: tuple[int, ...] = (128, 32, 32)
) -> Outcome:
    """Check LoRA with adapters of different ranks, and tokens without an adapter."""
    max_rank, ranks, results = 2 * ops.LORA_RANK_MULTIPLE, torch.tensor([16, 0, 5]).int(), []
    used = torch.arange(max_rank)[:, None] < ranks[:, None, None]
    down = bench.normal(3, len(output_sizes) * max_rank, in_features, scale=in_features**-0.5)
    stacks = (
        down * used.repeat(1, len(output_sizes), 1),
        bench.normal(3, max_rank, sum(output_sizes)) * used,
    )
    bounds = on_host(torch.tensor([0, *output_sizes]).cumsum(0).int())
    for adapters in ([2], [-1], [0] * 21 + [-1, 1, 2, 0] + [2] * 40):
        inputs = (bench.normal(len(adapters), size) for size in (sum(output_sizes), in_features))
        adapter_ids = torch.tensor(adapters).int()
        results.append(bench.run(ops.apply_lora, *inputs, *stacks, ranks, bounds, adapter_ids))
    return bench.compare(results)


def embedding(bench: Bench) -> Outcome:
    """Check a tied embedding with its lm_head, and a vocabulary-parallel shard."""
    weight = bench.weight(matrix(bench, "float", 320, 128), WeightRole.TIED_EMBEDDING)
    sizes = (320, 128)
    embedded = bench.run(
        ops.embedding, torch.tensor([0, 319, 7]), weight, *sizes, bench.dtype, None
    )
    ids = torch.tensor([0, 99, 100, 419, 420])
    table = bench.weight(matrix(bench, "float", 320, 128), WeightRole.EMBEDDING)
    part = bench.run(ops.embedding, ids, table, *sizes, bench.dtype, 100)
    logits = bench.run(ops.linear, bench.normal(3, 128), weight, None, 320, torch.float32)
    return bench.compare([embedded, part, logits])


def moe_route(bench: Bench) -> Outcome:
    """Check MoE routing for each scoring function, with groups, bias and fixed expert IDs."""
    logits = torch.randn(9, 32, generator=bench.generator)
    correction = torch.randn(32, generator=bench.generator) / 10
    fixed_ids = torch.rand(9, 32, generator=bench.generator).argsort()[:, :3].int()
    return bench.compare(
        [
            bench.run(ops.moe_route, logits, correction, 4, 4, 2, "sigmoid", True, 2.5, None),
            bench.run(ops.moe_route, logits, None, 4, 4, 2, "softmax", False, 1.5, None),
            bench.run(ops.moe_route, logits, None, 2, 1, 1, "softmax", True, 1.0, None),
            bench.run(ops.moe_route, logits, correction, 3, 16, 3, "sigmoid", False, 1.0, None),
            bench.run(ops.moe_route, logits, correction, 3, 1, 1, "sqrtsoftplus", True, 1.5, None),
            bench.run(ops.moe_route, logits, None, 3, 1, 1, "sqrtsoftplus", True, 1.5, fixed_ids),
        ]
    )


def map_experts(bench: Bench) -> Outcome:
    """Check the mapping of logical to physical experts, and the load counts for EPLB."""
    table = torch.randint(-1, 40, (16, 3), generator=bench.generator).int()
    topk_ids = torch.randint(-1, 16, (9, 4), generator=bench.generator).int()
    positions, load = torch.arange(-1, 8)[:, None], bench.both(torch.ones(16, dtype=torch.int64))
    results = [
        bench.run(ops.map_experts, topk_ids, table, *rest)
        for rest in ((positions, load), (None, None))
    ]
    return bench.compare([*results, load])


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    """Return a copy of the experts' matrices as one stack."""
    if quantized := [m for m in matrices if isinstance(m, QuantizedMatrix)]:
        return stack_matrices(quantized)
    return torch.stack([m for m in matrices if isinstance(m, torch.Tensor)])


def _routed(bench: Bench, num_tokens: int, hidden_size: int, num_experts: int) -> list[Tensor]:
    """Return tokens and their routing. Some get the expert ID -1, and none gets the last expert."""
    topk_weights = torch.rand(num_tokens, 3, generator=bench.generator)
    order = torch.rand(num_tokens, num_experts, generator=bench.generator).argsort()
    return [bench.normal(num_tokens, hidden_size), topk_weights, order[:, :3].int() - 1]


def _float_experts(bench: Bench, num_slices: int) -> tuple[object, ...]:
    """Return `moe_experts`' arguments up to `act_fn`, for 4 experts that are 128 by 256."""
    gate_up, down = (
        bench.weight(bench.normal(4, n, k, scale=k**-0.5), WeightRole.EXPERTS)
        for n, k in ((num_slices * 128, 256), (256, 128))
    )
    return *_routed(bench, 19, 256, 4), gate_up, None, down, None, 4, 128


def expert_activations(bench: Bench) -> Outcome:
    """Check the experts of Nemotron, which have no gate, and the gates of Step and Kimi K3."""
    cases = (1, "relu2" + ops.UNGATED, 0.0, 0.0), (2, "swiglustep", 1.0, 0.0), (2, "situ", 2.0, 3.0)
    return bench.compare(
        [
            bench.run(ops.moe_experts, *_float_experts(bench, num_slices), *activation)
            for num_slices, *activation in cases
        ]
    )


def expert_lora(bench: Bench) -> Outcome:
    """Check LoRA on experts, with two adapters, experts that one skips, and tokens with neither."""
    max_rank, ranks = ops.LORA_RANK_MULTIPLE, torch.tensor([8, 0, 5, 8, 3, 8, 0, 8]).int()
    used = torch.arange(max_rank)[:, None] < ranks[:, None, None]
    stacks = [
        bench.normal(8, repeats * max_rank, width, scale=0.1) * used.repeat(1, repeats, 1)
        for repeats, width in ((2, 256), (1, 256), (1, 128), (1, 256))
    ]
    adapter_ids = torch.randint(-1, 2, (19,), generator=bench.generator).int()
    experts = *_float_experts(bench, 2), "silu", 0.0, 0.0
    return bench.compare(
        [bench.run(ops.moe_experts_with_lora, *experts, *stacks, ranks, adapter_ids)]
    )


def moe_experts(bench: Bench, format: str, clamped: bool = False) -> Outcome:
    """Check MoE experts in `format`. `clamped` adds GPT-OSS's clamped activation and biases."""
    num_experts, hidden_size, intermediate_size = 6, 256, 128
    stacks = [
        stacked([matrix(bench, format, *sides) for _ in range(num_experts)])
        for sides in ((2 * intermediate_size, hidden_size), (hidden_size, intermediate_size))
    ]
    biases = [bench.normal(num_experts, stack.shape[1]) if clamped else None for stack in stacks]
    gate = ("quick_gelu", 1.5, 1.0) if clamped else ("silu", 0.0, 0.0)

    def outcome(up: Pair, down: Pair) -> Outcome:
        results = []
        for num_tokens in (1, 19):
            tokens = _routed(bench, num_tokens, hidden_size, num_experts)
            inputs = *tokens, up, biases[0], down, biases[1]
            results.append(
                bench.run(ops.moe_experts, *inputs, num_experts, intermediate_size, *gate)
            )
        return bench.compare(results, bound_of(format))

    weights = [bench.weight(stack, WeightRole.EXPERTS) for stack in stacks]
    if (quantized := outcome(*weights)).passed or format != "W8A8 static":
        return quantized
    # Static quantization also clips, which a chip that converts these experts to float does not.
    plain = (
        replace(m, act_quant=ActivationQuant.NONE) for m in stacks if isinstance(m, QuantizedMatrix)
    )
    unquantized = (
        w._replace(for_reference=ops.unpacked_weight(m))
        for w, m in zip(weights, plain, strict=True)
    )
    return outcome(*unquantized)._replace(remark="with unquantized activations")
