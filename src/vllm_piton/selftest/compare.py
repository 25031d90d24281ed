"""Runs an operator on a device and as its reference, and measures how far they are apart."""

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
    error: float
    bound: float
    remark: str = ""

    @property
    def passed(self) -> bool:
        """Never with NaN."""
        return self.error <= self.bound


class Pair(NamedTuple):
    """An argument that the device takes in one form and the reference in another."""

    on_device: Any
    for_reference: Any


def on_host(tensor: Tensor) -> Pair:
    return Pair(tensor, tensor)


class Bench:
    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * scale).to(self.dtype)

    def both(self, tensor: Tensor) -> Pair:
        """For an argument that the operator writes to."""
        return Pair(tensor.to(self.device.torch_device, copy=True), tensor.clone())

    def weight(self, matrix: Matrix, role: WeightRole = WeightRole.LINEAR) -> Pair:
        plain = [matrix.clone()] if isinstance(matrix, Tensor) else matrix.as_tensors()
        return Pair(self.device.weights.pack(matrix, WeightUsage(self.dtype, role)), plain)

    @torch.no_grad()
    def run(self, operator: ops.Operator[..., Any], *args: Any) -> Pair:
        pairs = [
            self.both(each)
            if isinstance(each, Tensor)
            else each
            if isinstance(each, Pair)
            else Pair(each, each)
            for each in args
        ]
        with ops.use_kernels(self.device.kernels):
            result = operator(*(each.on_device for each in pairs))
        return Pair(result, operator.reference(*(each.for_reference for each in pairs)))

    def compare(self, results: Sequence[Pair], bound: float = 0.0) -> Outcome:
        """Relative to the largest element. The bound is at least three roundings."""
        errors = [torch.zeros(())]
        for actual, expected in results:
            for own, true in zip(leaves(actual), leaves(expected), strict=True):
                assert (own.shape, own.dtype) == (true.shape, true.dtype)
                error = (own.cpu().float() - true.float()).abs().max()
                errors.append(error / true.abs().max() if true.is_floating_point() else error)
        rounding = max(torch.finfo(self.dtype).eps, 1e-5)
        return Outcome(float(torch.stack(errors).max()), max(bound, 3 * rounding))
