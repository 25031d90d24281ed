"""Fits a drafter to a target whose hidden states ModelSlim's QuaRot has rotated.

The target's text does not depend on this. Without it, next to no draft token would be accepted.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from vllm_piton.errors import StartupError
from vllm_piton.plugin.config.quantization import quant_format_of
from vllm_piton.quant.modelslim import MTP_ROTATION, ModelSlim


def _read_rotation(target: ModelConfig, file: str, name: str) -> Tensor:
    content, size = get_hf_file_bytes(file, target.model, target.revision), target.get_hidden_size()
    matrix = None if content is None else load(content).get(name)
    if matrix is None or matrix.shape != (size, size):
        raise StartupError(
            f"The drafter needs the tensor {name} {[size, size]} of {Path(target.model, file)}, "
            "which is missing. Finish the checkpoint's download."
        )
    return matrix.float()


def _linear_with(weight: Tensor) -> ReplicatedLinear:
    layer: Any = ReplicatedLinear(len(weight), len(weight), bias=False, return_bias=False)
    layer.weight.copy_(weight)
    return layer


def add_mtp_rotation(drafter: Any, target: ModelConfig) -> None:
    """Give an MTP drafter the `input_rotation` for its hidden states, if its checkpoint has one."""
    if isinstance(format := quant_format_of(target), ModelSlim) and format.rotates_mtp_input:
        weight = _read_rotation(target, f"{MTP_ROTATION}.safetensors", f"{MTP_ROTATION}.weight")
        drafter.input_rotation = _linear_with(weight)


def unrotate_inputs(drafter: Any, target: ModelConfig, shared: dict[str, nn.Module]) -> None:
    """Undo the rotation for a drafter that was trained on the target before it was rotated.

    Its `fc` absorbs the rotation of the auxiliary hidden states. An embedding among the `shared`
    modules of the target is followed by a linear layer.
    """
    format = quant_format_of(target)
    if not (isinstance(format, ModelSlim) and format.rotation_file):
        return
    rotation = _read_rotation(target, format.rotation_file, "global_rotation")
    if fc := getattr(drafter.model, "fc", None):
        by_input = fc.weight.float().unflatten(1, (-1, len(rotation)))
        fc.weight.copy_(torch.matmul(by_input, rotation).flatten(1))
    for path in [path for path in shared if path.endswith("embed_tokens")]:
        # As the drafter's own module, it is packed with the drafter's weights.
        drafter.embedding_rotation = _linear_with(rotation)
        shared[path] = nn.Sequential(shared[path], drafter.embedding_rotation)
