"""Finds a checkpoint's format, and keeps vLLM's own quantization out of the way.

vLLM builds every model as if it were in float. The loader then puts quantized matrices in.
"""

from pathlib import Path
from typing import Any

import torch
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from vllm_piton.errors import StartupError
from vllm_piton.quant import online
from vllm_piton.quant.checkpoint import parse_json
from vllm_piton.quant.format import CheckpointFormat
from vllm_piton.quant.methods import DEEPSEEK_V4_FP8, QUANT_METHODS, format_from_config
from vllm_piton.quant.modelslim import DESCRIPTION_FILE, ModelSlim

_MODELSLIM, _UNREAD = "ascend", "unread"
_NAMES = (_MODELSLIM, *QUANT_METHODS, *online.BITS_BY_METHOD)
# What vLLM renames those to.
_ALIASES = ("auto_awq", "awq_marlin", "auto_gptq", "gptq_marlin", DEEPSEEK_V4_FP8)
# Where the tools kept their settings before config.json had a place for them.
_SIDE_FILES = (("quantize_config.json", "gptq"), ("quant_config.json", "awq"))


class _Placeholder(QuantizationConfig):
    """Gets a name through vLLM's checks. `configure` drops it before any layer is built."""

    def get_name(self) -> Any:
        return "piton"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_Placeholder":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> None:
        return None


class _Unread(_Placeholder):
    """Takes the methods that Piton does not read past vLLM, whose refusal lists its own."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        # A ModelSlim folder may keep the config.json of the checkpoint that it was made from.
        if user_quant == _MODELSLIM:
            return _MODELSLIM
        return (
            None if hf_quant_cfg["quant_method"] in (*QUANT_METHODS, DEEPSEEK_V4_FP8) else _UNREAD
        )


def register_quant_methods() -> None:
    register_quantization_config(_UNREAD)(_Unread)
    for name in (*_NAMES, *_ALIASES):
        register_quantization_config(name)(_Placeholder)


def _side_file(model: ModelConfig, *names: str) -> tuple[dict[str, Any], Path] | None:
    for name in names:
        if (content := get_hf_file_bytes(name, model.model, model.revision)) is not None:
            return parse_json(content, Path(model.model, name)), Path(model.model, name)
    return None


def quant_format_of(model: ModelConfig) -> CheckpointFormat | None:
    # Early versions put the scheme in the file's name.
    variants = sorted(Path(model.model).glob(DESCRIPTION_FILE.replace(".", "_*.")))
    if found := _side_file(model, DESCRIPTION_FILE, *(each.name for each in variants)):
        return ModelSlim(*found)
    if (stated := model.model_arch_config.quantization_config) is not None:
        return format_from_config(stated, Path(model.model, "config.json"))
    for name, method in _SIDE_FILES if Path(model.model).is_dir() else ():
        if found := _side_file(model, name):
            return format_from_config({"quant_method": method} | found[0], found[1])
    return None


def online_quant_bits(model: ModelConfig) -> int | None:
    return online.BITS_BY_METHOD.get(model.quantization or "")


def check_quantization(model: ModelConfig, load: LoadConfig) -> None:
    found, asked = quant_format_of(model), model.quantization
    if asked == _MODELSLIM and not isinstance(found, ModelSlim):
        raise StartupError(
            f"--quantization is {asked}, but {model.model} has no {DESCRIPTION_FILE}. Finish its "
            "download, or leave the flag out."
        )
    # vLLM has compared the flag with a method that config.json states.
    unchecked = model.model_arch_config.quantization_config is None
    misnamed = unchecked and isinstance(found, ModelSlim) and asked not in (None, _MODELSLIM)
    if misnamed or (found and online_quant_bits(model)):
        raise StartupError(
            f"--quantization is {asked}, but {model.model} is quantized already, in another way. "
            "Leave the flag out."
        )
    if model.quantization_config or (asked and not found and not online_quant_bits(model)):
        raise StartupError(
            f"Piton cannot quantize a checkpoint to {asked or 'a --quantization-config'} while "
            f"loading it. Set --quantization to {' or '.join(online.BITS_BY_METHOD)}, or leave it out."
        )
    if found and load.load_format not in ("auto", "hf", "safetensors"):
        raise StartupError(
            f"--load-format is {load.load_format}, but Piton reads a quantized "
            "checkpoint from its safetensors files itself. Leave the flag out."
        )
