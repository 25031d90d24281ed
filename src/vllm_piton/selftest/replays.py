"""Checks of what the tiny models' graphs do not hold."""

import io
import time
from collections.abc import Callable
from contextlib import redirect_stdout

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.graph.capture import MAX_TRACE_TOKENS
from vllm_piton.graph.replay import GraphedPass
from vllm_piton.selftest.compare import Bench, Outcome, Pair
from vllm_piton.selftest.gemm import FORMATS, matrix

_NUM_TOKENS, _HIDDEN_SIZE = 4, 256
# A device may print from a thread of its own.
_PRINT_SECONDS = 5


@torch.no_grad()
def _replayed(bench: Bench, function: Callable[[Tensor], Tensor], values: Tensor) -> Pair:
    """The results of a graph and of the function itself, on values that the capture never saw."""
    device = bench.device
    x = bench.normal(MAX_TRACE_TOKENS, _HIDDEN_SIZE).to(device.torch_device)
    with ops.use_kernels(device.kernels):
        graphed = GraphedPass(lambda rows: function(x[:rows]), [x], MAX_TRACE_TOKENS, device)
        sizes = device.graph_sizes(_NUM_TOKENS)[-1:]
        graphed.specialize(sizes, lambda rows: None)
        if graphed.why_eager or graphed.buckets != sizes:
            raise RuntimeError(f"It has no graph: {graphed.why_eager or 'the capture failed'}")
        rows = graphed.padded_num_tokens(_NUM_TOKENS)
        x[:rows] = values.to(x.device)
        return Pair(graphed(rows).cpu(), function(x[:rows]).cpu())


def gemms(bench: Bench) -> Outcome:
    bias = bench.normal(_HIDDEN_SIZE).to(bench.device.torch_device)
    weights = [
        bench.weight(matrix(bench, each, _HIDDEN_SIZE, _HIDDEN_SIZE)).on_device for each in FORMATS
    ]

    def in_each_format(x: Tensor) -> Tensor:
        return torch.cat(
            [ops.linear(x, each, bias, _HIDDEN_SIZE, x.dtype) for each in weights], dim=1
        )

    return bench.compare([_replayed(bench, in_each_format, bench.normal(_HIDDEN_SIZE))])


def device_print(bench: Bench) -> Outcome:
    """The error is the number of lines that are missing, of the replay's and the function's."""

    def printing(x: Tensor) -> Tensor:
        ops.device_print("probe", x[:1, :1])
        return x + 1

    with redirect_stdout(io.StringIO()) as printed:
        _replayed(bench, printing, torch.full((_HIDDEN_SIZE,), 77.0))
        deadline = time.monotonic() + _PRINT_SECONDS
        while (missing := 2 - printed.getvalue().count("[77.]")) and time.monotonic() < deadline:
            time.sleep(0.01)
    return Outcome(abs(missing), 0)
