"""The packed weight record, and its flat form at torch's operator boundary.

A torch schema has no records. So an operator's `PackedWeight` argument crosses the dispatcher as
the list of its tensors, and its tag and its integers follow the operator's last argument. Only this
module knows that form: `flatten_args` makes it, and `rebuild_args` undoes it.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from vllm_piton.quant.matrix import ActivationQuant, Matrix, QuantizedMatrix


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A matrix [N, K], or a stack of matrices, in the layout that one device's kernels read.

    `Device.weights.pack` returns a direct subclass, whose further fields are tensors, optional
    tensors or `int`. In a captured graph, each tensor field holds a `View` instead.
    """

    format: str  # The tag by which a device picks the kernel.
    data: Tensor  # The weights themselves. The other tensors are small beside this one.

    def tensors(self) -> list[Tensor]:
        """Return all the tensors that this weight has, with `data` first."""
        values = (getattr(self, name) for name in _field_names(type(self).__name__).tensors)
        return [value for value in values if value is not None]

    def map_tensors(self, change: Callable[[Any], Any]) -> Self:
        """Return a copy in which each tensor is replaced by `change(tensor)`."""
        values = {name: getattr(self, name) for name in _field_names(type(self).__name__).tensors}
        return replace(self, **{name: change(x) for name, x in values.items() if x is not None})


@dataclass(frozen=True, eq=False)
class UnpackedWeight(PackedWeight):
    """The weight that the operators' references read: a float tensor or a `QuantizedMatrix`."""

    scales: Tensor | None = None
    zeros: Tensor | None = None
    perm: Tensor | None = None
    input_scale_offset: Tensor | None = None
    moments: Tensor | None = None
    channel_scales: Tensor | None = None
    offsets: Tensor | None = None
    factors: Tensor | None = None
    offset_factors: Tensor | None = None
    bits: int = 0
    group_size: int = 0
    act_quant: int = 0
    block_size: int = 0
    levels: int = 0


class PackedPart(NamedTuple):
    """A packed weight, with the N that it had before the device padded it."""

    weight: PackedWeight
    out_features: int


def unpacked_weight(matrix: Matrix) -> UnpackedWeight:
    """Wrap a matrix or a stack, without a copy, as the weight of an operator's reference."""
    if isinstance(matrix, Tensor):
        return UnpackedWeight("unpacked_float", matrix)
    values = {name: x for name, x in vars(matrix.loaded()).items() if name != "unread"}
    return UnpackedWeight("unpacked_quantized", values.pop("qweight"), **values)


def matrix_of(weight: PackedWeight) -> Matrix:
    """Return the matrix or the stack that `unpacked_weight` wrapped."""
    if not isinstance(weight, UnpackedWeight):
        raise TypeError(f"A reference cannot read a weight that is packed as {weight.format}.")
    if weight.format == "unpacked_float":
        return weight.data
    values: dict[str, Any] = vars(weight) | {"act_quant": ActivationQuant(weight.act_quant)}
    del values["format"]
    return QuantizedMatrix(values.pop("data"), **values)


class _FieldNames(NamedTuple):
    tensors: tuple[str, ...]
    integers: tuple[str, ...]


@cache
def _field_names(record_name: str) -> _FieldNames:
    record = _record_named(record_name)
    is_integer = {field.name: field.type is int for field in fields(record)[1:]}
    return _FieldNames(
        tuple(name for name in is_integer if not is_integer[name]),
        tuple(name for name in is_integer if is_integer[name]),
    )


@cache
def _record_named(name: str) -> type[PackedWeight]:
    records: list[type[PackedWeight]] = [PackedWeight, *PackedWeight.__subclasses__()]
    (record,) = (cls for cls in records if cls.__name__ == name)
    return record


def flatten_weight(weight: PackedWeight) -> tuple[str, list[Tensor | None], list[int]]:
    """Return a weight's tag, its tensors and its integers."""
    names = _field_names(type(weight).__name__)
    return (
        f"{type(weight).__name__}.{weight.format}",
        [getattr(weight, name) for name in names.tensors],
        [int(getattr(weight, name)) for name in names.integers],
    )


def rebuild_weight(
    tag: str, tensors: Sequence[Tensor | None], integers: Sequence[int]
) -> PackedWeight:
    """Undo `flatten_weight`."""
    record_name, format = tag.split(".")
    names = _field_names(record_name)
    values: Any = zip((*names.tensors, *names.integers), (*tensors, *integers), strict=True)
    return _record_named(record_name)(format, **dict(values))


def flat_schema(function: Callable[..., Any], mutates: Sequence[str]) -> str:
    """Return the torch schema of `function`, with each `PackedWeight` in its flat form."""
    signature = inspect.signature(function)
    parameters, trailing = [], []
    for name, parameter in signature.parameters.items():
        if parameter.annotation is PackedWeight:
            trailing.append(parameter.replace(name=f"{name}_tag", annotation=str))
            trailing.append(parameter.replace(name=f"{name}_integers", annotation=list[int]))
            parameter = parameter.replace(annotation=list[Tensor | None])
        parameters.append(parameter)

    def prototype() -> None: ...

    prototype.__signature__ = signature.replace(parameters=[*parameters, *trailing])  # type: ignore[attr-defined]
    return torch.library.infer_schema(prototype, mutates_args=mutates)


@cache
def _weight_positions(op: Any) -> tuple[int, ...]:
    names = [argument.name for argument in op._schema.arguments] if op.namespace == "piton" else []
    return tuple(index for index, name in enumerate(names) if f"{name}_tag" in names)


def flatten_args(op: Any, args: Sequence[Any]) -> tuple[Any, ...]:
    """Return `args` as the torch overload `op` takes them, with each `PackedWeight` flattened."""
    flat = list(args)
    for position in _weight_positions(op):
        tag, flat[position], integers = flatten_weight(args[position])
        flat += tag, integers
    return tuple(flat)


def rebuild_args(op: Any, flat: Sequence[Any]) -> tuple[Any, ...]:
    """Undo `flatten_args`, for the arguments that torch's dispatcher passes to `op`."""
    args = list(flat)
    for position in reversed(_weight_positions(op)):
        integers, tag = args.pop(), args.pop()
        args[position] = rebuild_weight(tag, args[position], integers)
    return tuple(args)
