"""Detects a checkpoint's quantization format (AWQ, GPTQ, FP8, ...), and checks `--quantization`.

vLLM's own quantization methods are replaced by placeholders, so that vLLM builds every model as if
it were unquantized. Piton's loader then puts the quantized weights in.
"""

from pathlib import Path
from typing import Any

import torch
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from vllm_piton.errors import StartupError
from vllm_piton.plugin.gguf.names import gguf_file_of
from vllm_piton.quant import online
from vllm_piton.quant.checkpoint import parse_json
from vllm_piton.quant.format import CheckpointFormat
from vllm_piton.quant.methods import ALIASES, QUANT_METHODS, format_from_config, method_of
from vllm_piton.quant.modelslim import DESCRIPTION_FILE, ModelSlim

_MODELSLIM, _UNKNOWN = "ascend", "unread"
_METHOD_NAMES = (_MODELSLIM, *QUANT_METHODS, *online.BITS_BY_METHOD)
# The names to which vLLM changes some of those methods.
_ALIASES = ("auto_awq", "awq_marlin", "auto_gptq", "gptq_marlin", *ALIASES)
# Where AutoGPTQ and AutoAWQ kept their settings before config.json had a place for them.
_SIDE_FILES = (("quantize_config.json", "gptq"), ("quant_config.json", "awq"))


class _Placeholder(QuantizationConfig):
    """Gets a method's name through vLLM's checks. `configure` drops it before layers are built."""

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


class _UnknownMethod(_Placeholder):
    """Claims each method that Piton cannot read, so that the error lists Piton's, not vLLM's."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        # A ModelSlim folder may keep the config.json of the checkpoint that it was made from.
        if user_quant == _MODELSLIM:
            return _MODELSLIM
        method = method_of(hf_quant_cfg)
        if method not in QUANT_METHODS:
            return _UNKNOWN
        # vLLM would tell the spellings of one method apart, and refuse all but one in the flag.
        return method if ALIASES.get(user_quant or method, user_quant or method) == method else None


def register_quant_methods() -> None:
    """Register a placeholder with vLLM for each quantization method that Piton knows."""
    register_quantization_config(_UNKNOWN)(_UnknownMethod)
    for name in dict.fromkeys((*_METHOD_NAMES, *_ALIASES)):
        register_quantization_config(name)(_Placeholder)


def _read_side_file(model: ModelConfig, *names: str) -> tuple[dict[str, Any], Path] | None:
    for name in names:
        if (content := get_hf_file_bytes(name, model.model, model.revision)) is not None:
            return parse_json(content, Path(model.model, name)), Path(model.model, name)
    return None


def quant_format_of(model: ModelConfig) -> CheckpointFormat | None:
    """Return the quantization format of the model's checkpoint, or None if it is unquantized."""
    if gguf_file_of(model.model):
        from vllm_piton.quant.gguf.format import Gguf

        assert isinstance(model.dtype, torch.dtype), "vLLM resolves the name"
        return Gguf(model.dtype)
    # Early ModelSlim versions put the scheme in the file's name.
    variants = sorted(Path(model.model).glob(DESCRIPTION_FILE.replace(".", "_*.")))
    if side_file := _read_side_file(model, DESCRIPTION_FILE, *(file.name for file in variants)):
        return ModelSlim(*side_file)
    if (hf_quant_config := model.model_arch_config.quantization_config) is not None:
        return format_from_config(hf_quant_config, Path(model.model, "config.json"))
    for name, method in _SIDE_FILES if Path(model.model).is_dir() else ():
        if side_file := _read_side_file(model, name):
            return format_from_config({"quant_method": method} | side_file[0], side_file[1])
    return None


def online_quant_method(model: ModelConfig) -> str | None:
    """Return the value of `--quantization` if it asks to quantize while loading, else None."""
    is_fp8_checkpoint = model.quantization == "fp8" and quant_format_of(model)
    is_online = model.quantization in online.BITS_BY_METHOD and not is_fp8_checkpoint
    return model.quantization if is_online else None


def online_quant_bits(model: ModelConfig) -> int | None:
    """Return the bits per weight of `online_quant_method`, or None."""
    return online.BITS_BY_METHOD.get(online_quant_method(model) or "")


def check_quantization(model: ModelConfig, load: LoadConfig) -> None:
    """Raise `StartupError` if `--quantization` or `--load-format` does not fit the checkpoint."""
    quant_format, method = quant_format_of(model), model.quantization
    is_modelslim, is_online = isinstance(quant_format, ModelSlim), online_quant_bits(model)
    if method == _MODELSLIM and not is_modelslim:
        raise StartupError(
            f"--quantization is {method}, but {model.model} has no {DESCRIPTION_FILE}. Finish its "
            "download, or leave the flag out."
        )
    # vLLM has compared the flag with the method in config.json, if that has one.
    is_unchecked = model.model_arch_config.quantization_config is None
    is_misnamed = is_unchecked and is_modelslim and method not in (None, _MODELSLIM)
    if method and (file := gguf_file_of(model.model)):
        raise StartupError(
            f"--quantization is {method}, but {file} is a GGUF file, which Piton serves in the "
            "types that it has. Leave the flag out."
        )
    if is_misnamed or (quant_format and is_online):
        raise StartupError(
            f"--quantization is {method}, but {model.model} is quantized already, in another way. "
            "Leave the flag out."
        )
    if model.quantization_config or (method and not quant_format and not is_online):
        # vLLM may name the method "online" when only --quantization-config is set.
        target = "a --quantization-config" if method in (None, "online") else method
        raise StartupError(
            f"Piton cannot quantize a checkpoint to {target} while loading it. Set "
            f"--quantization to one of {', '.join(online.BITS_BY_METHOD)}, or leave it out."
        )
    if quant_format and load.load_format not in ("auto", "hf", "safetensors"):
        raise StartupError(
            f"--load-format is {load.load_format}, but Piton reads a quantized "
            "checkpoint from its safetensors or GGUF files itself. Leave the flag out."
        )
