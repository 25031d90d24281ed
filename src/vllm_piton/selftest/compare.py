"""The self-test harness: runs an operator on a device and as its reference, and compares them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.devices.interface.device import Device
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.graph.ir import leaves
from vllm_piton.quant.matrix import Matrix


class Outcome(NamedTuple):
    """A check's measured error, the bound that it must stay within, and an optional note."""

    error: float
    bound: float
    remark: str = ""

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

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Return a host tensor of normal noise with standard deviation `scale`."""
        return (torch.randn(shape, generator=self.generator) * scale).to(self.dtype)

    def both(self, tensor: Tensor) -> Pair:
        """Return separate device and reference copies, for an argument that is written to."""
        return Pair(tensor.to(self.device.torch_device, copy=True), tensor.clone())

    def weight(self, matrix: Matrix, role: WeightRole = WeightRole.LINEAR) -> Pair:
        """Pack `matrix` for the device and for the reference."""
        reference = ops.unpacked_weight(matrix.clone() if isinstance(matrix, Tensor) else matrix)
        return Pair(self.device.weights.pack(matrix, WeightUsage(self.dtype, role)), reference)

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
        with ops.use_kernels(self.device.kernels):
            result = operator(*(arg.on_device for arg in pairs))
        return Pair(result, operator.reference(*(arg.for_reference for arg in pairs)))

    def compare(self, results: Sequence[Pair], bound: float = 0.0) -> Outcome:
        """Return the worst error, relative to each result's largest element.

        For integer results the error is absolute. The bound is at least three times the dtype's
        epsilon.
        """
        errors = [torch.zeros(())]
        for actual, expected in results:
            for got, want in zip(leaves(actual), leaves(expected), strict=True):
                assert (got.shape, got.dtype) == (
                    want.shape,
                    want.dtype,
                )
                error = (got.cpu().float() - want.float()).abs().max()
                errors.append(error / want.abs().max() if want.is_floating_point() else error)
        rounding = max(torch.finfo(self.dtype).eps, 1e-5)
        return Outcome(float(torch.stack(errors).max()), max(bound, 3 * rounding))
