"""GEMM through torch's oneDNN, which has AMX kernels where Piton has none.

Weights are held only in Piton's layout, so each call unpacks them, a band of output channels at a
time. That pays off only in large steps, and a measurement at start-up finds the threshold.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.weights import is_quantized, padded
from vllm_piton.ops import PackedWeight

_BAND = 1024
_TRIAL_TOKEN_COUNTS = (1024, 256, 64)
_TRIAL_SIZE = 2048
# oneDNN's threads compete with Piton's, so it must win by a margin.
_MARGIN = 0.9


def has_amx() -> bool:
    """Return whether this CPU has Intel AMX."""
    return torch.cpu._is_amx_tile_supported()


def _fastest_seconds(run: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return min(once() for _ in range(5))


class OneDnn:
    """Runs large bfloat16 GEMMs on oneDNN, and everything else on Piton's `native_kernels`."""

    OPERATORS = (ops.linear.overload, ops.gated_linear.overload)

    def __init__(self, runtime: _native.Runtime, threads: int, native_kernels: ops.Kernels) -> None:
        self._runtime, self._threads, self._native_kernels = runtime, threads, native_kernels

    def crossover(self, pack: Callable[[Tensor], PackedWeight]) -> int | None:
        """Return the token count from which oneDNN beats Piton's GEMM, or None if it never does."""
        weight = pack(torch.randn(_TRIAL_SIZE, _TRIAL_SIZE, dtype=torch.bfloat16))
        min_tokens = None
        for num_tokens in _TRIAL_TOKEN_COUNTS:
            x = torch.randn(num_tokens, _TRIAL_SIZE, dtype=torch.bfloat16)
            trial = x, weight, None, _TRIAL_SIZE
            native_seconds = _fastest_seconds(
                partial(self._native_kernels["linear"], *trial, x.dtype)
            )
            if _fastest_seconds(partial(self._gemm, *trial)) > _MARGIN * native_seconds:
                break
            min_tokens = num_tokens
        return min_tokens

    def kernels(self, min_tokens: int) -> ops.Kernels:
        """Return Piton's kernels, with oneDNN for bfloat16 GEMMs of `min_tokens` or more."""

        def use_onednn(x: Tensor, weight: PackedWeight, dtype: torch.dtype) -> bool:
            in_bfloat16 = x.dtype == dtype == torch.bfloat16 and not is_quantized(weight)
            return len(x) >= min_tokens and in_bfloat16

        def linear(
            x: Tensor,
            weight: PackedWeight,
            bias: Tensor | None,
            out_features: int,
            dtype: torch.dtype,
        ) -> Tensor:
            if use_onednn(x, weight, dtype):
                return self._gemm(x, weight, bias, out_features)
            return self._native_kernels["linear"](x, weight, bias, out_features, dtype)

        def gated_linear(
            x: Tensor, weight: PackedWeight, bias: Tensor | None, out_features: int, act_fn: str
        ) -> Tensor:
            if use_onednn(x, weight, x.dtype):
                return self._native_kernels["gated_activation"](
                    self._gemm(x, weight, bias, out_features), act_fn
                )
            return self._native_kernels["gated_linear"](x, weight, bias, out_features, act_fn)

        return {**self._native_kernels, "linear": linear, "gated_linear": gated_linear}

    def _gemm(
        self, x: Tensor, weight: PackedWeight, bias: Tensor | None, out_features: int
    ) -> Tensor:
        out, band = (
            x.new_empty(len(x), out_features),
            x.new_empty(x.shape[1], min(_BAND, padded(out_features))),
        )
        with self._on_all_threads():
            for start in range(0, out_features, _BAND):
                columns = slice(start, min(start + _BAND, out_features))
                unpacked = band[:, : columns.stop - start]
                self._runtime.unpack(unpacked, weight, out_features, start)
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
