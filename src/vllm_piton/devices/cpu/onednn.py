"""torch's oneDNN multiply, which has AMX kernels where Piton has none.

Weights are held only in Piton's layout, so each use unpacks them, a band of columns at a time. That
repays only on large steps, and a start-up measurement says from which size on.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.quantized import is_quantized
from vllm_piton.devices.cpu.weights import padded
from vllm_piton.ops import PackedWeight

_BAND = 1024
_TRIAL_ROWS = (1024, 256, 64)
_TRIAL_SIZE = 2048
# Its threads compete with Piton's, so a narrow win is none.
_MARGIN = 0.9


def has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def _fastest_seconds(run: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return min(once() for _ in range(5))


class OneDnn:
    OPERATORS = (ops.linear.overload, ops.gated_linear.overload)

    def __init__(self, runtime: _native.Runtime, threads: int, own: ops.Kernels) -> None:
        self._runtime, self._threads, self._own = runtime, threads, own

    def crossover(self, pack: Callable[[Tensor], PackedWeight]) -> int | None:
        """The fewest rows from which on it is faster than Piton's multiply."""
        weight = pack(torch.randn(_TRIAL_SIZE, _TRIAL_SIZE, dtype=torch.bfloat16))
        fewest = None
        for rows in _TRIAL_ROWS:
            x = torch.randn(rows, _TRIAL_SIZE, dtype=torch.bfloat16)
            trial = x, weight, None, _TRIAL_SIZE
            own = _fastest_seconds(partial(self._own["linear"], *trial, x.dtype))
            if _fastest_seconds(partial(self._multiply, *trial)) > _MARGIN * own:
                break
            fewest = rows
        return fewest

    def kernels(self, fewest_rows: int) -> ops.Kernels:
        """Piton's own, with oneDNN in the place of large bfloat16 multiplies."""

        def suits(x: Tensor, weight: PackedWeight, dtype: torch.dtype) -> bool:
            in_bfloat16 = x.dtype == dtype == torch.bfloat16 and not is_quantized(weight)
            return len(x) >= fewest_rows and in_bfloat16

        def linear(
            x: Tensor, weight: PackedWeight, bias: Tensor | None, width: int, dtype: torch.dtype
        ) -> Tensor:
            if suits(x, weight, dtype):
                return self._multiply(x, weight, bias, width)
            return self._own["linear"](x, weight, bias, width, dtype)

        def gated_linear(
            x: Tensor, weight: PackedWeight, bias: Tensor | None, width: int, kind: str
        ) -> Tensor:
            if suits(x, weight, x.dtype):
                return self._own["gated_activation"](self._multiply(x, weight, bias, width), kind)
            return self._own["gated_linear"](x, weight, bias, width, kind)

        return {**self._own, "linear": linear, "gated_linear": gated_linear}

    def _multiply(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, width: int) -> Tensor:
        out, band = x.new_empty(len(x), width), x.new_empty(x.shape[1], min(_BAND, padded(width)))
        with self._on_all_threads():
            for start in range(0, width, _BAND):
                columns = slice(start, min(start + _BAND, width))
                unpacked = band[:, : columns.stop - start]
                self._runtime.unpack(unpacked, weight, width, start)
                if bias is None:
                    out[:, columns] = torch.mm(x, unpacked)
                else:
                    out[:, columns] = torch.addmm(bias[columns].to(x.dtype), x, unpacked)
        return out

    @contextmanager
    def _on_all_threads(self) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)
