"""Loads compressed-tensors checkpoints from llm-compressor: int8, int4, FP8 and FP4."""

from collections.abc import Mapping
from typing import Literal

import torch
from pydantic import BaseModel, Field, PositiveInt, model_validator
from torch import Tensor

from vllm_piton.quant import minifloat
from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.format import (
    CheckpointFormat,
    checked_group_size,
    has_quantized_weight,
    locate_bytes,
    matches_pattern,
    nonzero_or_none,
    read_act_order,
    read_block_scales,
    read_static_input_range,
    to_signed,
    unpack_bits,
    with_act_quant,
)
from vllm_piton.quant.matrix import ActivationQuant, Matrix, QuantizedMatrix
from vllm_piton.quant.unread import UnreadWeights, locate_weights


class _QuantArgs(BaseModel):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block", "token"]
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] = (128, 128)
    dynamic: bool | Literal["local"] = False

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, raw: object) -> object:
        return {k: v for k, v in raw.items() if v is not None} if isinstance(raw, dict) else raw

    @model_validator(mode="after")
    def _refuse_asymmetric_floats(self) -> "_QuantArgs":
        if self.type == "float" and not self.symmetric:
            raise ValueError("floats must be symmetric")
        return self


class _Scheme(BaseModel):
    targets: list[str]
    weights: _QuantArgs | None = None
    input_activations: _QuantArgs | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class Config(BaseModel):
    """The supported values of a compressed-tensors `quantization_config`."""

    config_groups: Mapping[str, _Scheme] = {}
    sparsity_config: _Sparsity | None = None
    # Must be empty: Piton does not apply these rotations, and the weights are wrong without them.
    transform_config: dict[str, object] | None = Field(default=None, max_length=0)


class CompressedTensors(CheckpointFormat):
    """Decodes compressed-tensors weights (`quant_method: compressed-tensors`)."""

    marker_tensors = ("weight_packed", "weight_scale")
    other_tensors = (
        *minifloat.OTHER_TENSORS,
        *("weight_shape", "weight_zero_point", "weight_g_idx", "input_zero_point"),
        *("output_scale", "output_zero_point"),
    )

    def __init__(self, config: Config) -> None:
        self._schemes = list(config.config_groups.values())

    def is_quantized(self, module: StoredModule) -> bool:
        return (
            "weight_packed" in module
            or has_quantized_weight(module)
            or ("weight_scale" in module and "weight" not in module)
        )

    def hides_tensor(self, module: StoredModule, part: str) -> bool:
        # A layer can be calibrated and still be saved in float.
        is_calibration = part.startswith(("weight_", "input_", "output_"))
        return (is_calibration and "weight" in module) or super().hides_tensor(module, part)

    def shape(self, module: StoredModule) -> tuple[int, int]:
        if self._scheme(module)[0].type == "float":
            return minifloat.shape(module)
        if "weight_shape" not in module and "weight_packed" not in module:
            return module.matrix_shape("weight")
        if not module.is_readable:
            n, num_words = module.matrix_shape("weight_packed")
            return n, num_words * 32 // self._scheme(module)[0].num_bits
        n, k = module.read("weight_shape", (torch.int32, torch.int64), (2,)).tolist()
        if (n, _num_words(k, self._scheme(module)[0])) != module.matrix_shape("weight_packed"):
            stored = list(module.info("weight_packed").shape)
            raise module.error(
                "weight_packed", f"has the shape {stored}, which does not hold {[n, k]}"
            )
        return n, k

    def qweight_bytes(self, module: StoredModule) -> int:
        stored = super().qweight_bytes(module)
        is_unpacked = has_quantized_weight(module)
        return stored * self._scheme(module)[0].num_bits // 8 if is_unpacked else stored

    def outline(self, module: StoredModule) -> QuantizedMatrix | None:
        weights, inputs = self._scheme(module)
        if weights.type == "float":
            return minifloat.outline(module, _float_block(weights))
        outline = super().outline(module)
        return outline and with_act_quant(outline, _act_quant(inputs, None))

    def decode(self, module: StoredModule) -> Matrix:
        (weights, inputs), (n, k) = self._scheme(module), self.shape(module)
        if weights.type == "float":
            return minifloat.decode(module, _float_block(weights))
        unread = _locate_integers(module, weights, n, k)
        scales, group_size = _read_scales(module, weights, n, k)
        perm = read_act_order(module, "weight_g_idx", k, group_size)
        act_quant = _act_quant(inputs, perm)
        scale_offset = None
        if inputs and act_quant is ActivationQuant.STATIC:
            offset_part = "" if inputs.symmetric else "input_zero_point"
            scale_offset = read_static_input_range(module, offset_part)
        zeros = None if weights.symmetric else nonzero_or_none(_read_zeros(module, weights, scales))
        return QuantizedMatrix(
            unread.outline(torch.int8),
            scales,
            weights.num_bits,
            group_size,
            act_quant,
            zeros,
            perm,
            scale_offset,
            unread=unread if perm is None else unread.take_inputs(perm),
        )

    def _scheme(self, module: StoredModule) -> tuple[_QuantArgs, _QuantArgs | None]:
        """Return the weight and activation settings. A name beats a regex, which beats a class."""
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


def _float_block(weights: _QuantArgs) -> tuple[int, int] | None:
    if weights.strategy == "block":
        return weights.block_structure
    return (1, weights.group_size) if weights.group_size and weights.group_size > 0 else None


def _num_words(num_values: int, weights: _QuantArgs) -> int:
    return -(-num_values * weights.num_bits // 32)


def _locate_integers(module: StoredModule, weights: _QuantArgs, n: int, k: int) -> UnreadWeights:
    if "weight_packed" in module:
        module.matching_shape("weight_packed", (torch.int32,), (n, _num_words(k, weights)))
        return locate_weights(module, "weight_packed", (n, k), weights.num_bits)
    return locate_bytes(module, (n, k), weights.num_bits)


def _read_scales(module: StoredModule, weights: _QuantArgs, n: int, k: int) -> tuple[Tensor, int]:
    """Return the group scales [N, num_groups] and the group size."""
    if weights.strategy == "block":
        return read_block_scales(module, "weight_scale", (n, k), weights.block_structure)
    if weights.strategy == "tensor":
        return module.read_floats("weight_scale", (1, 1)).expand(n, 1), k
    configured = weights.group_size if weights.strategy == "group" else None
    group_size = checked_group_size(module, "weight_scale", configured or k, k)
    return module.view_floats("weight_scale", (n, -(-k // group_size))), group_size


def _read_zeros(module: StoredModule, weights: _QuantArgs, scales: Tensor) -> Tensor:
    n, num_groups = scales.shape
    if weights.strategy == "tensor":
        return module.read_floats("weight_zero_point", (1, 1)).expand(n, 1)
    if module.info("weight_zero_point").dtype != torch.int32:
        return module.read_floats("weight_zero_point", (n, num_groups))
    words = module.read("weight_zero_point", (torch.int32,), (_num_words(n, weights), num_groups))
    return to_signed(unpack_bits(words.T, weights.num_bits), weights.num_bits).T[:n]


def _act_quant(inputs: _QuantArgs | None, perm: Tensor | None) -> ActivationQuant:
    """Return the checkpoint's activation quantization, or NONE if Piton does not implement it.

    A different int8 scheme could lose values next to an outlier that the checkpoint's would keep.
    """
    if not inputs or inputs.type != "int":
        return ActivationQuant.NONE
    if inputs.num_bits == 8 and inputs.strategy == "tensor" and not inputs.dynamic:
        return ActivationQuant.STATIC
    if inputs.num_bits != 8 or not inputs.symmetric:
        return ActivationQuant.NONE
    if inputs.strategy == "token":
        return ActivationQuant.PER_TOKEN
    # Each of Piton's activation groups then lies within one of the checkpoint's.
    groups_align = inputs.strategy == "group" and inputs.group_size == 128 and perm is None
    return ActivationQuant.PER_GROUP if groups_align else ActivationQuant.NONE
