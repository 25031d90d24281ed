"""The self-test harness: runs an operator on a device and as its reference, and compares them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.devices.interface.device import Device
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.graph.ir import leaves
from vllm_piton.quant.matrix import Matrix
from vllm_piton.selftest.calls import Call, Recording, signature


class Outcome(NamedTuple):
    """A check's measured error, the bound that it must stay within, and an optional note."""

    error: float
    bound: float
    remark: str = ""
    # The calls whose results are beyond the bound, where the check can tell.
    wrong_calls: tuple[Call, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the error is within the bound. A NaN error fails."""
        return self.error <= self.bound


class Pair(NamedTuple):
    """A value in the device's format and in the reference operator's."""

    on_device: Any
    for_reference: Any


def on_host(tensor: Tensor) -> Pair:
    """Mark an argument that stays on the host for the device too."""
    return Pair(tensor, tensor)


class Bench:
    """Makes seeded random inputs in `dtype`, and runs operators on `device` and as references."""

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)
        self.calls: list[Call] = []

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Return a host tensor of normal noise with standard deviation `scale`."""
        return (torch.randn(shape, generator=self.generator) * scale).to(self.dtype)

    def both(self, tensor: Tensor) -> Pair:
        """Return separate device and reference copies, for an argument that is written to."""
        return Pair(tensor.to(self.device.torch_device, copy=True), tensor.clone())

    def weight(self, matrix: Matrix, role: WeightRole = WeightRole.LINEAR) -> Pair:
        """Pack `matrix` for the device and for the reference."""
        reference = ops.unpacked_weight(matrix.clone() if isinstance(matrix, Tensor) else matrix)
        with self.calling("packing a weight"):
            return Pair(self.device.weights.pack(matrix, WeightUsage(self.dtype, role)), reference)

    @contextmanager
    def calling(self, title: str) -> Iterator[Call]:
        """Run the block on the device's kernels, and add it to `calls`.

        It waits for the device afterwards, which would otherwise report an error in a later call.
        """
        self.calls.append(call := Call(title))
        with ops.use_kernels(self.device.kernels), Recording(call.vendor_operators):
            yield call
        self.synchronize()
        call.is_done = True

    def synchronize(self) -> None:
        """Wait until the device has run all that was launched."""
        torch.get_device_module(self.device.torch_device).synchronize()

    @torch.no_grad()
    def run(self, operator: ops.Operator[..., Any], *args: Any) -> Pair:
        """Run `operator` on the device and as its reference, and return both results.

        Plain tensors are copied for each side, and a `Pair` supplies one value to each.
        """
        pairs = [
            self.both(arg)
            if isinstance(arg, Tensor)
            else arg
            if isinstance(arg, Pair)
            else Pair(arg, arg)
            for arg in args
        ]
        on_device, for_reference = zip(*pairs, strict=True)
        with self.calling(signature(operator.name, on_device)) as call:
            result = operator(*on_device)
        expected = operator.reference(*for_reference)
        call.references = for_reference, expected
        return Pair(result, expected)

    def compare(
        self, results: Sequence[Pair], bound: float = 0.0, dtype: torch.dtype | None = None
    ) -> Outcome:
        """Return the worst error, relative to each result's largest finite element.

        For integer results the error is absolute. The bound is at least three times the epsilon of
        `dtype`, or else of the bench's dtype.
        """
        bound = max(bound, 3 * max(torch.finfo(dtype or self.dtype).eps, 1e-5))
        errors, wrong_calls = [torch.zeros(())], list[Call]()
        for actual, expected in results:
            for got, want in zip(leaves(actual), leaves(expected), strict=True):
                errors.append(_error(got.cpu(), want))
                if not errors[-1] <= bound:
                    wrong_calls += [call for call in self.calls if call.has(want)][-1:]
        return Outcome(float(torch.stack(errors).max()), bound, wrong_calls=tuple(wrong_calls))


def _error(got: Tensor, want: Tensor) -> Tensor:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise ValueError(f"A result is {got.dtype} {got.shape}, not {want.dtype} {want.shape}.")
    # Equal infinities are no error.
    error = (got.float() - want.float()).masked_fill(got == want, 0).abs().max()
    if not want.is_floating_point():
        return error
    return error / want.nan_to_num(0, 0, 0).abs().max()
