"""compressed-tensors, as llm-compressor writes it."""

from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import BaseModel, Field, PositiveInt, model_validator
from torch import Tensor

from vllm_piton.quant.files import StoredModule
from vllm_piton.quant.format import (
    Format,
    block_scales,
    centred,
    checked_group,
    holds_codes,
    is_named_by,
    order_of,
    static_range,
    unless_zero,
    unpacked,
)
from vllm_piton.quant.matrix import QuantizedMatrix, Rounding


class _Arguments(BaseModel):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "token"]
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] = (128, 128)
    dynamic: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )

    @model_validator(mode="after")
    def _refuse_float4(self) -> "_Arguments":
        if self.type == "float" and (self.num_bits != 8 or not self.symmetric):
            raise ValueError("floats must be symmetric and have 8 bits")
        return self


class _Scheme(BaseModel):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class Config(BaseModel):
    config_groups: Mapping[str, _Scheme] = {}
    sparsity_config: _Sparsity | None = None
    # Rotations of the activations, without which the weights mean something else.
    transform_config: dict[str, object] | None = Field(default=None, max_length=0)


class CompressedTensors(Format):
    marks = ("weight_packed", "weight_scale")

    def __init__(self, config: Config) -> None:
        self._schemes = list(config.config_groups.values())

    def claims(self, module: StoredModule) -> bool:
        return (
            "weight_packed" in module
            or holds_codes(module)
            or ("weight_scale" in module and "weight" not in module)
        )

    def withholds(self, module: StoredModule, part: str) -> bool:
        # A layer can be calibrated and yet be saved as floats.
        calibration = part.startswith(("weight_", "input_", "output_"))
        return (calibration and "weight" in module) or super().withholds(module, part)

    def shape(self, module: StoredModule) -> tuple[int, int]:
        if "weight_shape" not in module and "weight_packed" not in module:
            return module.matrix_shape("weight")
        columns, depth = module.read("weight_shape", (torch.int32, torch.int64), (2,)).tolist()
        if (columns, _words(depth, self._scheme(module)[0])) != module.matrix_shape(
            "weight_packed"
        ):
            stored = list(module.entry("weight_packed").shape)
            raise module.fault(
                "weight_packed", f"has the shape {stored}, which does not hold {[columns, depth]}"
            )
        return columns, depth

    def code_bytes(self, module: StoredModule) -> int:
        stored = super().code_bytes(module)
        return stored * self._scheme(module)[0].num_bits // 8 if holds_codes(module) else stored

    def decode(self, module: StoredModule) -> QuantizedMatrix:
        (weights, inputs), (columns, depth) = self._scheme(module), self.shape(module)
        bits = weights.num_bits
        if "weight_packed" in module:
            words = module.read("weight_packed", (torch.int32,), (columns, _words(depth, weights)))
            codes = centred(unpacked(words, bits)[:, :depth], bits)
        else:
            dtype = torch.int8 if weights.type == "int" else torch.float8_e4m3fn
            codes = module.read("weight", (dtype,), (columns, depth))
            if bits == 4 and not -8 <= codes.min() <= codes.max() <= 7:
                raise module.fault("weight", "holds more than 4 bits")

        scales, group = _scales(module, weights, columns, depth)
        order = order_of(module, "weight_g_idx", depth, group)
        rounding = _rounding(inputs, order) if weights.type == "int" else Rounding.NONE
        input_range = None
        if inputs and rounding is Rounding.STATIC:
            input_range = static_range(module, "" if inputs.symmetric else "input_zero_point")
        zeros = None if weights.symmetric else unless_zero(_zeros(module, weights, scales))
        codes = codes if order is None else codes[:, order]
        return QuantizedMatrix(codes, scales, bits, group, rounding, zeros, order, input_range)

    def _scheme(self, module: StoredModule) -> tuple[_Arguments, _Arguments | None]:
        """A name goes before a pattern, and that before a class."""
        for matches in (
            lambda target: target == module.name,
            lambda target: target.startswith("re:") and is_named_by(target[3:], module),
            lambda target: target.isidentifier() and target[0].isupper(),
        ):
            for scheme in self._schemes:
                if scheme.weights and any(map(matches, scheme.targets)):
                    return scheme.weights, scheme.input_activations
        part = "weight_packed" if "weight_packed" in module else "weight"
        raise module.fault(part, "is quantized, but config.json gives it no scheme")


def _words(count: int, weights: _Arguments) -> int:
    return -(-count * weights.num_bits // 32)


def _scales(
    module: StoredModule, weights: _Arguments, columns: int, depth: int
) -> tuple[Tensor, int]:
    if weights.strategy == "block":
        return block_scales(module, "weight_scale", (columns, depth), weights.block_structure)
    if weights.strategy == "tensor":
        return module.numbers("weight_scale", (1, 1)).expand(columns, 1), depth
    size = weights.group_size if weights.strategy == "group" else None
    group = checked_group(module, "weight_scale", size or depth, depth)
    return module.numbers("weight_scale", (columns, -(-depth // group))), group


def _zeros(module: StoredModule, weights: _Arguments, scales: Tensor) -> Tensor:
    columns, groups = scales.shape
    if weights.strategy == "tensor":
        return module.numbers("weight_zero_point", (1, 1)).expand(columns, 1)
    if module.entry("weight_zero_point").dtype != torch.int32:
        return module.numbers("weight_zero_point", (columns, groups))
    words = module.read("weight_zero_point", (torch.int32,), (_words(columns, weights), groups))
    return centred(unpacked(words.T, weights.num_bits), weights.num_bits).T[:columns]


def _rounding(inputs: _Arguments | None, order: Tensor | None) -> Rounding:
    """Where the checkpoint asks for a rounding that Piton lacks, the inputs are not rounded.

    Another rounding to int8 could lose values beside an outlier that the checkpoint's would keep.
    """
    if not inputs or inputs.type != "int":
        return Rounding.NONE
    if inputs.num_bits == 8 and inputs.strategy == "tensor" and not inputs.dynamic:
        return Rounding.STATIC
    if inputs.num_bits != 8 or not inputs.symmetric:
        return Rounding.NONE
    if inputs.strategy == "token":
        return Rounding.ROWS
    # Each span then lies within one of the checkpoint's groups.
    is_by_span = inputs.strategy == "group" and inputs.group_size == 128 and order is None
    return Rounding.SPANS if is_by_span else Rounding.NONE
