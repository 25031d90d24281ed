"""Self-tests of graphs without attention: GEMMs, their fusions, and `device_print`."""

import io
import time
from contextlib import redirect_stdout

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.ops import PackedWeight
from vllm_piton.selftest.compare import Bench, Outcome
from vllm_piton.selftest.gemm import FORMATS, bound_of, matrix
from vllm_piton.selftest.graphs import GraphTrial, Inputs

_HIDDEN_SIZE, _INTERMEDIATE_SIZE = 256, 192
# A device may print from a thread of its own.
_PRINT_SECONDS = 5


def gemms(bench: Bench) -> Outcome:
    """Check that GEMMs in every weight format give the same from a graph as from eager calls."""
    device = bench.device
    bias = bench.normal(_HIDDEN_SIZE).to(device.torch_device)
    weights = [
        bench.weight(matrix(bench, name, _HIDDEN_SIZE, _HIDDEN_SIZE)).on_device for name in FORMATS
    ]

    def in_each_format(x: Tensor) -> Tensor:
        return torch.cat(
            [ops.linear(x, weight, bias, _HIDDEN_SIZE, x.dtype) for weight in weights], dim=1
        )

    def eagerly(x: Tensor) -> Tensor:
        with ops.use_kernels(device.kernels):
            return in_each_format(x.to(device.torch_device)).cpu()

    trial = GraphTrial(bench, in_each_format, Inputs(bench, _HIDDEN_SIZE), reference=eagerly)
    trial.run()
    return trial.outcome()


def norm_and_gemm(bench: Bench, format: str) -> Outcome:
    """Check an add and RMSNorm before a W8A8 GEMM, whose quantization a device may fuse with it."""

    def forward(x: Tensor, gamma: Tensor, weight: PackedWeight) -> Tensor:
        normed, total = ops.add_rms_norm(x.sin(), x, gamma, 1e-5)
        return torch.cat((ops.linear(normed, weight, None, _HIDDEN_SIZE, x.dtype), total / 2), 1)

    gamma = bench.both(1 + bench.normal(_HIDDEN_SIZE, scale=0.3))
    weight = bench.weight(matrix(bench, format, _HIDDEN_SIZE, _HIDDEN_SIZE))
    trial = GraphTrial(bench, forward, Inputs(bench, _HIDDEN_SIZE), (gamma, weight))
    trial.run()
    return trial.outcome(bound_of(format))


def mlp(bench: Bench, format: str) -> Outcome:
    """Check a SwiGLU MLP. In W8A8, a device may fuse SwiGLU with the next quantization."""

    def forward(x: Tensor, gate_up: PackedWeight, down: PackedWeight) -> Tensor:
        hidden = ops.gated_linear(x, gate_up, None, 2 * _INTERMEDIATE_SIZE, "silu")
        return ops.linear(hidden, down, None, _HIDDEN_SIZE, x.dtype)

    shapes = (2 * _INTERMEDIATE_SIZE, _HIDDEN_SIZE), (_HIDDEN_SIZE, _INTERMEDIATE_SIZE)
    weights = [bench.weight(matrix(bench, format, *shape)) for shape in shapes]
    trial = GraphTrial(bench, forward, Inputs(bench, _HIDDEN_SIZE), weights)
    trial.run()
    return trial.outcome(bound_of(format))


def device_print(bench: Bench) -> Outcome:
    """Check that a node-by-node run and a replay each print once. The error counts wrong lines."""

    def printing(x: Tensor, probe: Tensor) -> Tensor:
        ops.device_print("probe", probe[:1].float())
        return x + 1

    inputs = Inputs(bench, _HIDDEN_SIZE, StagingBuffer("i", 1, bench.device.torch_device))
    with redirect_stdout(io.StringIO()) as printed:
        # Dummy steps may print too, but another value.
        trial = GraphTrial(bench, printing, inputs, inputs.vectors, lambda _: [[0]], lambda x, _: x)
        trial.run([[[77]]] * 2)
        deadline = time.monotonic() + _PRINT_SECONDS
        while (missing := 2 - printed.getvalue().count("[77.]")) and time.monotonic() < deadline:
            time.sleep(0.01)
    return Outcome(abs(missing), 0)
