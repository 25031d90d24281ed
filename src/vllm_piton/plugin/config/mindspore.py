"""Start-up checks for `--model-impl mindspore`. This module does not import MindSpore."""

from importlib.util import find_spec

import torch
from vllm.config import ModelConfig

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
    """Return whether MindSpore has no GEMM for `dtype` on this process's device."""
    return dtype == torch.bfloat16 and identity_of(chosen_device()).mindspore_target == "CPU"


def check_mindspore_model(model: ModelConfig) -> None:
    """Raise `StartupError` unless `--model-impl` fits the model and the installed packages."""
    if is_mindspore(model):
        if not find_spec("mindspore"):
            raise StartupError(
                "--model-impl mindspore needs MindSpore. In Piton's folder, run "
                "`pip install '.[mindspore]'`."
            )
        cell_for(model)
    elif is_mindspore_only(model):
        raise StartupError(
            f"{model.architecture} is written in MindSpore. Pass --model-impl {MODEL_IMPL}."
        )
