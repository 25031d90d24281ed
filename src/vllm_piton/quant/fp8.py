"""Loads checkpoints that hold only FP8 and FP4 weights: `fp8`, `mxfp8`, `mxfp4` and ModelOpt's.

Each module's tensors tell its scheme, so one checkpoint may mix them, as DeepSeek V4's does.
"""

from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, model_validator

from vllm_piton.quant import minifloat
from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.format import SCALE_TENSORS, CheckpointFormat, qweight_part, scale_part
from vllm_piton.quant.matrix import Matrix, QuantizedMatrix

_MODELOPT_BLOCK = 128, 128
_ModelOptAlgorithm = Literal[
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "W8A16_FP8",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "MXFP4",
    "W4A16_MXFP4",
    "W4A8_MXFP4_FP8",
]


class Config(BaseModel):
    """The supported values of an `fp8`, `mxfp8` or `mxfp4` `quantization_config`."""

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None


class _ModelOptLayer(BaseModel):
    quant_algo: _ModelOptAlgorithm


class ModelOptConfig(Config):
    """The supported values of ModelOpt's `quantization_config` or hf_quant_config.json."""

    # None if only the KV cache is quantized.
    quant_algo: _ModelOptAlgorithm | Literal["MIXED_PRECISION"] | None = None
    quantized_layers: dict[str, _ModelOptLayer] = {}

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, raw: Any) -> Any:
        return raw.get("quantization", raw)


class Minifloats(CheckpointFormat):
    """Decodes FP8, MXFP8, MXFP4 and NVFP4 weights."""

    marker_tensors = "weight_scale_inv", "weight_scale", "qscale_weight", "blocks"
    other_tensors = *SCALE_TENSORS, *minifloat.OTHER_TENSORS, "weight_packed"

    def __init__(self, config: Config) -> None:
        self._block_size = config.weight_block_size

    def is_quantized(self, module: StoredModule) -> bool:
        return bool(qweight_part(module)) or super().is_quantized(module)

    def hides_tensor(self, module: StoredModule, part: str) -> bool:
        return part in minifloat.OTHER_TENSORS or super().hides_tensor(module, part)

    def shape(self, module: StoredModule) -> tuple[int, int]:
        return minifloat.shape(module)

    def outline(self, module: StoredModule) -> QuantizedMatrix | None:
        return minifloat.outline(module, self._block_of(module))

    def decode(self, module: StoredModule) -> Matrix:
        return minifloat.decode(module, self._block_of(module))

    def _block_of(self, module: StoredModule) -> tuple[int, int] | None:
        return self._block_size


class ModelOpt(Minifloats):
    """Decodes ModelOpt's weights. Only the scales of 2-D blocks have four dimensions."""

    def _block_of(self, module: StoredModule) -> tuple[int, int] | None:
        scales = module.info(scale_part(module))
        return _MODELOPT_BLOCK if len(scales.shape) == 4 else None
