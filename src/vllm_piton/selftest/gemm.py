"""Checks of the operators that have weights."""

from dataclasses import replace

import torch

from vllm_piton import ops
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.quant.matrix import ActivationQuant, Matrix, QuantizedMatrix, stack_matrices
from vllm_piton.selftest.compare import Bench, Outcome, Pair, on_host

# Each with its bits, its group and the rounding of its inputs.
FORMATS = {
    "float": None,
    "W8A8": (8, None, ActivationQuant.PER_TOKEN),
    "W8A8 static": (8, None, ActivationQuant.STATIC),
    "W8A16": (8, None, ActivationQuant.NONE),
    "W4A16": (4, 64, ActivationQuant.NONE),
    "FP8": (8, 128, ActivationQuant.NONE),
}
# A device may leave such inputs unrounded, and a tie may round to either code.
_W8A8_BOUND = 0.04


def matrix(bench: Bench, format: str, columns: int, depth: int) -> Matrix:
    if (kind := FORMATS[format]) is None:
        return bench.normal(columns, depth, scale=depth**-0.5)
    bits, group, rounding = kind
    half, groups, generator = 1 << bits - 1, depth // (group or depth), bench.generator
    codes = torch.randint(-half, half, (columns, depth), generator=generator)
    scales = (1 + torch.rand(columns, groups, generator=generator)) * depth**-0.5 / half
    zeros = torch.randint(-2, 3, scales.shape, generator=generator).float() if bits == 4 else None
    return QuantizedMatrix(
        codes.float().to(torch.float8_e4m3fn if format == "FP8" else torch.int8),
        scales,
        bits,
        group or depth,
        rounding,
        zeros,
        input_scale_offset=torch.tensor([0.035, -9])
        if rounding is ActivationQuant.STATIC
        else None,
    )


def _bound(format: str) -> float:
    return _W8A8_BOUND if "A8" in format else 0


def linear(bench: Bench, format: str) -> Outcome:
    weight, bias = bench.weight(matrix(bench, format, 384, 256)), bench.normal(384)
    results = [bench.run(ops.gated_linear, bench.normal(5, 256), weight, None, 384, "silu")]
    for rows, own_bias, dtype in ((1, None, torch.float32), (37, bias, bench.dtype)):
        results.append(bench.run(ops.linear, bench.normal(rows, 256), weight, own_bias, 384, dtype))
    return bench.compare(results, _bound(format))


def linear_by_head(bench: Bench, heads: int = 3, columns: int = 96, depth: int = 128) -> Outcome:
    stack = bench.weight(
        bench.normal(heads, columns, depth, scale=depth**-0.5), WeightRole.PER_HEAD
    )
    given = (bench.normal(rows, heads, depth) for rows in (1, 37))
    return bench.compare([bench.run(ops.linear_by_head, x, stack, columns) for x in given])


def lora(bench: Bench, depth: int = 256, widths: tuple[int, ...] = (128, 32, 32)) -> Outcome:
    most, ranks, results = 2 * ops.LORA_RANK_MULTIPLE, torch.tensor([16, 0, 5]).int(), []
    used = torch.arange(most)[:, None] < ranks[:, None, None]
    down = bench.normal(3, len(widths) * most, depth, scale=depth**-0.5)
    stacks = down * used.repeat(1, len(widths), 1), bench.normal(3, most, sum(widths)) * used
    bounds = on_host(torch.tensor([0, *widths]).cumsum(0).int())
    for adapters in ([2], [-1], [0] * 21 + [-1, 1, 2, 0] + [2] * 40):
        given = (bench.normal(len(adapters), width) for width in (sum(widths), depth))
        own = torch.tensor(adapters).int()
        results.append(bench.run(ops.apply_lora, *given, *stacks, ranks, bounds, own))
    return bench.compare(results)


def embedding(bench: Bench) -> Outcome:
    weight, sizes = (
        bench.weight(matrix(bench, "float", 320, 128), WeightRole.TIED_EMBEDDING),
        (320, 128),
    )
    rows = bench.run(ops.embedding, torch.tensor([0, 319, 7]), weight, *sizes, bench.dtype, None)
    ids = torch.tensor([0, 99, 100, 419, 420])
    table = bench.weight(matrix(bench, "float", 320, 128), WeightRole.EMBEDDING)
    part = bench.run(ops.embedding, ids, table, *sizes, bench.dtype, 100)
    logits = bench.run(ops.linear, bench.normal(3, 128), weight, None, 320, torch.float32)
    return bench.compare([rows, part, logits])


def route(bench: Bench) -> Outcome:
    logits = torch.randn(9, 32, generator=bench.generator)
    correction = torch.randn(32, generator=bench.generator) / 10
    given = torch.rand(9, 32, generator=bench.generator).argsort()[:, :3].int()
    return bench.compare(
        [
            bench.run(ops.moe_route, logits, correction, 4, 4, 2, "sigmoid", True, 2.5, None),
            bench.run(ops.moe_route, logits, None, 4, 4, 2, "softmax", False, 1.5, None),
            bench.run(ops.moe_route, logits, None, 2, 1, 1, "softmax", True, 1.0, None),
            bench.run(ops.moe_route, logits, correction, 3, 16, 3, "sigmoid", False, 1.0, None),
            bench.run(ops.moe_route, logits, correction, 3, 1, 1, "sqrtsoftplus", True, 1.5, None),
            bench.run(ops.moe_route, logits, None, 3, 1, 1, "sqrtsoftplus", True, 1.5, given),
        ]
    )


def assign(bench: Bench) -> Outcome:
    table = torch.randint(-1, 40, (16, 3), generator=bench.generator).int()
    chosen = torch.randint(-1, 16, (9, 4), generator=bench.generator).int()
    keys, load = torch.arange(-1, 8)[:, None], bench.both(torch.ones(16, dtype=torch.int64))
    results = [
        bench.run(ops.map_experts, chosen, table, *rest) for rest in ((keys, load), (None, None))
    ]
    return bench.compare([*results, load])


def _stack(bench: Bench, format: str, count: int, columns: int, depth: int) -> Matrix:
    each = [matrix(bench, format, columns, depth) for _ in range(count)]
    if quantized := [own for own in each if isinstance(own, QuantizedMatrix)]:
        return stack_matrices(quantized)
    return torch.stack([own for own in each if isinstance(own, torch.Tensor)])


def experts(bench: Bench, format: str, clamped: bool = False) -> Outcome:
    """With `clamped`, as in GPT-OSS, which has biases too."""
    count, width, inner = 6, 256, 128
    stacks = [
        _stack(bench, format, count, *sides) for sides in ((2 * inner, width), (width, inner))
    ]
    biases = [bench.normal(count, stack.shape[1]) if clamped else None for stack in stacks]
    gate = ("quick_gelu", 1.5, 1.0) if clamped else ("silu", 0.0, 0.0)

    def outcome(up: Pair, down: Pair) -> Outcome:
        results = []
        for rows in (1, 19):
            shares = torch.rand(rows, 3, generator=bench.generator)
            # Some rows take the expert -1, and none takes the last.
            chosen = torch.rand(rows, count, generator=bench.generator).argsort()[:, :3].int() - 1
            inputs = bench.normal(rows, width), shares, chosen, up, biases[0], down, biases[1]
            results.append(bench.run(ops.moe_experts, *inputs, count, inner, *gate))
        return bench.compare(results, _bound(format))

    weights = [bench.weight(stack, WeightRole.EXPERTS) for stack in stacks]
    if (rounded := outcome(*weights)).passed or format != "W8A8 static":
        return rounded
    # Static rounding also clips, which a chip that holds these experts in float does not.
    plain = (
        replace(m, act_quant=ActivationQuant.NONE) for m in stacks if isinstance(m, QuantizedMatrix)
    )
    unrounded = (
        w._replace(for_reference=m.as_tensors()) for w, m in zip(weights, plain, strict=True)
    )
    return outcome(*unrounded)._replace(remark="with unrounded inputs")
