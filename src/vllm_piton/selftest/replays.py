"""Self-tests of graph replay for operators that the tiny models' graphs do not contain."""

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
    """Return the results of a graph replay and an eager call, on values not seen at capture."""
    device = bench.device
    x = bench.normal(MAX_TRACE_TOKENS, _HIDDEN_SIZE).to(device.torch_device)
    with ops.use_kernels(device.kernels):
        graphed = GraphedPass(
            lambda num_tokens: function(x[:num_tokens]), [x], MAX_TRACE_TOKENS, device
        )
        sizes = device.graph_sizes(_NUM_TOKENS)[-1:]
        graphed.specialize(sizes, lambda num_tokens: None)
        if graphed.why_eager or graphed.buckets != sizes:
            raise RuntimeError(f"No graph was captured: {graphed.why_eager or 'capture failed'}")
        num_tokens = graphed.padded_num_tokens(_NUM_TOKENS)
        x[:num_tokens] = values.to(x.device)
        return Pair(graphed(num_tokens).cpu(), function(x[:num_tokens]).cpu())


def gemms(bench: Bench) -> Outcome:
    """Check that GEMMs in every weight format replay correctly from a graph."""
    bias = bench.normal(_HIDDEN_SIZE).to(bench.device.torch_device)
    weights = [
        bench.weight(matrix(bench, name, _HIDDEN_SIZE, _HIDDEN_SIZE)).on_device for name in FORMATS
    ]

    def in_each_format(x: Tensor) -> Tensor:
        return torch.cat(
            [ops.linear(x, weight, bias, _HIDDEN_SIZE, x.dtype) for weight in weights], dim=1
        )

    return bench.compare([_replayed(bench, in_each_format, bench.normal(_HIDDEN_SIZE))])


def device_print(bench: Bench) -> Outcome:
    """Check that a replay and an eager call each print once. The error counts missing lines."""

    def printing(x: Tensor) -> Tensor:
        ops.device_print("probe", x[:1, :1])
        return x + 1

    with redirect_stdout(io.StringIO()) as printed:
        _replayed(bench, printing, torch.full((_HIDDEN_SIZE,), 77.0))
        deadline = time.monotonic() + _PRINT_SECONDS
        while (missing := 2 - printed.getvalue().count("[77.]")) and time.monotonic() < deadline:
            time.sleep(0.01)
    return Outcome(abs(missing), 0)
