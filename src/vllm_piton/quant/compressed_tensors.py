"""compressed-tensors, as llm-compressor writes it."""

from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import BaseModel, Field, PositiveInt, model_validator
from torch import Tensor

from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.format import (
    CheckpointFormat,
    checked_group_size,
    has_quantized_weight,
    matches_pattern,
    nonzero_or_none,
    read_act_order,
    read_block_scales,
    read_static_input_range,
    to_signed,
    unpack_bits,
)
from vllm_piton.quant.matrix import ActivationQuant, QuantizedMatrix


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


class CompressedTensors(CheckpointFormat):
    marker_tensors = ("weight_packed", "weight_scale")

    def __init__(self, config: Config) -> None:
        self._schemes = list(config.config_groups.values())

    def is_quantized(self, module: StoredModule) -> bool:
        return (
            "weight_packed" in module
            or has_quantized_weight(module)
            or ("weight_scale" in module and "weight" not in module)
        )

    def hides_tensor(self, module: StoredModule, part: str) -> bool:
        # A layer can be calibrated and yet be saved as floats.
        calibration = part.startswith(("weight_", "input_", "output_"))
        return (calibration and "weight" in module) or super().hides_tensor(module, part)

    def shape(self, module: StoredModule) -> tuple[int, int]:
        if "weight_shape" not in module and "weight_packed" not in module:
            return module.matrix_shape("weight")
        columns, depth = module.read("weight_shape", (torch.int32, torch.int64), (2,)).tolist()
        if (columns, _words(depth, self._scheme(module)[0])) != module.matrix_shape(
            "weight_packed"
        ):
            stored = list(module.info("weight_packed").shape)
            raise module.error(
                "weight_packed", f"has the shape {stored}, which does not hold {[columns, depth]}"
            )
        return columns, depth

    def qweight_bytes(self, module: StoredModule) -> int:
        stored = super().qweight_bytes(module)
        return (
            stored * self._scheme(module)[0].num_bits // 8
            if has_quantized_weight(module)
            else stored
        )

    def decode(self, module: StoredModule) -> QuantizedMatrix:
        (weights, inputs), (columns, depth) = self._scheme(module), self.shape(module)
        bits = weights.num_bits
        if "weight_packed" in module:
            words = module.read("weight_packed", (torch.int32,), (columns, _words(depth, weights)))
            codes = to_signed(unpack_bits(words, bits)[:, :depth], bits)
        else:
            dtype = torch.int8 if weights.type == "int" else torch.float8_e4m3fn
            codes = module.read("weight", (dtype,), (columns, depth))
            if bits == 4 and not -8 <= codes.min() <= codes.max() <= 7:
                raise module.error("weight", "holds more than 4 bits")

        scales, group = _scales(module, weights, columns, depth)
        order = read_act_order(module, "weight_g_idx", depth, group)
        rounding = _rounding(inputs, order) if weights.type == "int" else ActivationQuant.NONE
        input_scale_offset = None
        if inputs and rounding is ActivationQuant.STATIC:
            input_scale_offset = read_static_input_range(
                module, "" if inputs.symmetric else "input_zero_point"
            )
        zeros = None if weights.symmetric else nonzero_or_none(_zeros(module, weights, scales))
        codes = codes if order is None else codes[:, order]
        return QuantizedMatrix(
            codes, scales, bits, group, rounding, zeros, order, input_scale_offset
        )

    def _scheme(self, module: StoredModule) -> tuple[_Arguments, _Arguments | None]:
        """A name goes before a pattern, and that before a class."""
        for matches in (
            lambda target: target == module.name,
            lambda target: target.startswith("re:") and matches_pattern(target[3:], module),
            lambda target: target.isidentifier() and target[0].isupper(),
        ):
            for scheme in self._schemes:
                if scheme.weights and any(map(matches, scheme.targets)):
                    return scheme.weights, scheme.input_activations
        part = "weight_packed" if "weight_packed" in module else "weight"
        raise module.error(part, "is quantized, but config.json gives it no scheme")


def _words(count: int, weights: _Arguments) -> int:
    return -(-count * weights.num_bits // 32)


def _scales(
    module: StoredModule, weights: _Arguments, columns: int, depth: int
) -> tuple[Tensor, int]:
    if weights.strategy == "block":
        return read_block_scales(module, "weight_scale", (columns, depth), weights.block_structure)
    if weights.strategy == "tensor":
        return module.read_floats("weight_scale", (1, 1)).expand(columns, 1), depth
    size = weights.group_size if weights.strategy == "group" else None
    group = checked_group_size(module, "weight_scale", size or depth, depth)
    return module.read_floats("weight_scale", (columns, -(-depth // group))), group


def _zeros(module: StoredModule, weights: _Arguments, scales: Tensor) -> Tensor:
    columns, groups = scales.shape
    if weights.strategy == "tensor":
        return module.read_floats("weight_zero_point", (1, 1)).expand(columns, 1)
    if module.info("weight_zero_point").dtype != torch.int32:
        return module.read_floats("weight_zero_point", (columns, groups))
    words = module.read("weight_zero_point", (torch.int32,), (_words(columns, weights), groups))
    return to_signed(unpack_bits(words.T, weights.num_bits), weights.num_bits).T[:columns]


def _rounding(inputs: _Arguments | None, order: Tensor | None) -> ActivationQuant:
    """Where the checkpoint asks for a rounding that Piton lacks, the inputs are not rounded.

    Another rounding to int8 could lose values beside an outlier that the checkpoint's would keep.
    """
    if not inputs or inputs.type != "int":
        return ActivationQuant.NONE
    if inputs.num_bits == 8 and inputs.strategy == "tensor" and not inputs.dynamic:
        return ActivationQuant.STATIC
    if inputs.num_bits != 8 or not inputs.symmetric:
        return ActivationQuant.NONE
    if inputs.strategy == "token":
        return ActivationQuant.PER_TOKEN
    # Each span then lies within one of the checkpoint's groups.
    is_by_span = inputs.strategy == "group" and inputs.group_size == 128 and order is None
    return ActivationQuant.PER_GROUP if is_by_span else ActivationQuant.NONE
