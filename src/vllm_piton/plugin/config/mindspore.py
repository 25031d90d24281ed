"""Prepares an engine's configuration for `--model-impl mindspore`, without importing MindSpore."""

from importlib.util import find_spec

import torch
from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_piton.devices import identity_of
from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat.device_choice import chosen_device
from vllm_piton.plugin.config.mindspore_registry import (
    MODEL_IMPL,
    cell_for,
    is_mindspore,
    is_mindspore_only,
)


def lacks_gemm_for(dtype: object) -> bool:
    return dtype == torch.bfloat16 and identity_of(chosen_device()).mindspore_target == "CPU"


def check_mindspore_arguments(arguments: EngineArgs) -> None:
    if arguments.model_impl != MODEL_IMPL:
        return
    if not find_spec("mindspore"):
        raise StartupError(
            "--model-impl mindspore needs MindSpore. In Piton's folder, run "
            "`pip install '.[mindspore]'`."
        )
    if arguments.dtype == "auto" and lacks_gemm_for(torch.bfloat16):
        arguments.dtype = "float32"


def check_cell(model: ModelConfig) -> None:
    if is_mindspore(model):
        cell_for(model)
    elif is_mindspore_only(model):
        raise StartupError(
            f"{model.architecture} is written in MindSpore. Pass --model-impl {MODEL_IMPL}."
        )
