"""Checks the kernels of the newest instructions against the plain ones, before their first use."""

from collections.abc import Iterator
from dataclasses import replace
from types import MappingProxyType

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.kernels import eager_kernels
from vllm_piton.devices.cpu.weights import WeightPacker
from vllm_piton.quant.matrix import ActivationQuant, Matrix, QuantizedMatrix

# Each checked instruction set, and the one that it adds to. CMakeLists.txt builds them together.
PLAIN_SETS = MappingProxyType({"amx": "avx512_bf16", "avx_vnni": "avx2", "neon_i8mm": "neon_bf16"})
# The GEMMs' sums are exact. Attention's result is rounded to bfloat16, and is at most 1.
_ATTENTION_TOLERANCE = 2**-6
_N, _K = 64, 320


def _results(instruction_set: str) -> Iterator[tuple[str, Tensor, float]]:
    """Yield the name, the result and the tolerance of each check."""
    runtime, generator = _native.Runtime(instruction_set, 1), torch.Generator().manual_seed(0)
    kernels, packer = eager_kernels(runtime), WeightPacker(runtime, compress=False)

    def integers(limit: int, *shape: int) -> Tensor:
        return torch.randint(-limit, limit, shape, generator=generator, dtype=torch.int8)

    int8 = QuantizedMatrix(
        integers(128, _N, _K), torch.ones(_N, 1), 8, _K, ActivationQuant.PER_TOKEN
    )
    weights: dict[str, Matrix] = {
        "bfloat16": integers(128, _N, _K).bfloat16(),
        "int8": int8,
        "int4": replace(int8, qweight=integers(8, _N, _K), bits=4),
    }
    for name, matrix in weights.items():
        weight = packer.pack(matrix)
        # One row, and an odd number of rows in each of the tiles.
        for num_tokens in 1, 13, 29:
            x = integers(127, num_tokens, _K).bfloat16()
            # This gives each token the int8 scale 1.
            x[:, 0] = 127
            yield f"{name} GEMM", kernels[ops.linear.name](x, weight, None, _N, torch.float32), 0
    query, key, value, out = integers(128, 4, 45, 2, 64).bfloat16() / 128
    starts = torch.tensor([0, 45], dtype=torch.int32)
    kernels[ops.dense_attention.name](out, query, key, value, starts, 1.0, 0)
    yield "attention", out, _ATTENTION_TOLERANCE


def first_mismatch(instruction_set: str) -> str | None:
    """Return the kernel in which one of `PLAIN_SETS` differs from its plain set, if any does."""
    pairs = zip(_results(instruction_set), _results(PLAIN_SETS[instruction_set]), strict=True)
    for (name, result, tolerance), (_, expected, _) in pairs:
        if not torch.allclose(result, expected, rtol=0, atol=tolerance):
            return name
    return None
