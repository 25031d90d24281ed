"""Maps the `quant_method` in a checkpoint's `quantization_config` to its `CheckpointFormat`."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from pydantic import ValidationError

from vllm_piton.errors import StartupError
from vllm_piton.quant import awq, compressed_tensors, fp8, gptq
from vllm_piton.quant.format import OTHER_CHECKPOINT, CheckpointFormat

# Each method's format class, and the pydantic model that validates its `quantization_config`.
QUANT_METHODS: Mapping[str, tuple[Any, Any]] = MappingProxyType(
    {
        "compressed-tensors": (compressed_tensors.CompressedTensors, compressed_tensors.Config),
        "fp8": (fp8.Minifloats, fp8.Config),
        "mxfp8": (fp8.Minifloats, fp8.Config),
        "mxfp4": (fp8.Minifloats, fp8.Config),
        "modelopt": (fp8.ModelOpt, fp8.ModelOptConfig),
        "awq": (awq.Awq, awq.Config),
        "gptq": (gptq.Gptq, gptq.Config),
    }
)
# Other spellings of those methods, most of which vLLM puts into a config itself.
ALIASES: Mapping[str, str] = MappingProxyType(
    dict.fromkeys(("deepseek_v4_fp8", "fbgemm_fp8"), "fp8")
    | dict.fromkeys(("modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8"), "modelopt")
    | {"gpt_oss_mxfp4": "mxfp4"}
)


def method_of(config: Mapping[str, Any]) -> str:
    """Return the name of a `quantization_config`'s method, as `QUANT_METHODS` spells it."""
    method = str(config.get("quant_method") or "").lower()
    # ModelOpt has not always written a `quant_method`.
    if not method and ("quant_algo" in config or "quant_algo" in config.get("quantization", ())):
        return "modelopt"
    return ALIASES.get(method, method)


def format_from_config(config: Mapping[str, Any], file: object) -> CheckpointFormat:
    """Return the format for a `quantization_config`, or raise an error that names `file`."""
    method = method_of(config)
    if method not in QUANT_METHODS:
        raise StartupError(
            f"{file} names the quantization method {method!r}, but Piton reads only ModelSlim, "
            f"{', '.join(QUANT_METHODS)}. {OTHER_CHECKPOINT}"
        )
    format_class, config_class = QUANT_METHODS[method]
    try:
        return format_class(config_class.model_validate(config))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = ".".join(map(str, error["loc"]))
        to_value = "" if isinstance(error["input"], dict) else f" to {error['input']!r}"
        raise StartupError(
            f"{file} has a {method} scheme that Piton does not read. It sets {key}{to_value}: "
            f"{error['msg']}. {OTHER_CHECKPOINT}"
        ) from None
