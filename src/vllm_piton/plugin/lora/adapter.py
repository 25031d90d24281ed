"""Reads a LoRA adapter in PEFT's format, and validates it against the base model."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from blake3 import blake3
from safetensors.torch import load
from torch import Tensor
from vllm.config import LoRAConfig
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from vllm_piton.plugin.lora.base_matrix import BaseMatrix
from vllm_piton.plugin.lora.peft_tensors import (
    MERGE_INSTEAD,
    LoRAWeights,
    Replacement,
    convert_tensors,
)
from vllm_piton.quant.checkpoint import parse_json


class Adapter(NamedTuple):
    """A LoRA adapter in host memory."""

    path: str
    # By `BaseMatrix.name`.
    weights: dict[str, LoRAWeights]
    replacements: dict[str, Replacement]
    # A hash of the weights, in hexadecimal. It does not depend on the path.
    digest: str


def read_adapter(
    lora_request: LoRARequest, lora_config: LoRAConfig, matrices: Mapping[str, BaseMatrix]
) -> Adapter:
    """Read an adapter for the base `matrices`.

    An error's message is a clause that completes "The adapter cannot be used: ...".
    """
    folder = Path(get_adapter_absolute_path(lora_request.lora_path))
    file = folder / "adapter_config.json"
    if not file.is_file():
        # vLLM's server answers 404 to an error that contains this one's text.
        not_found = LoRAAdapterNotFoundError(lora_request.lora_name, lora_request.lora_path)
        raise ValueError(str(not_found))
    peft_config = PEFTHelper.from_dict(parse_json(file.read_bytes(), file))
    try:
        peft_config.validate_legal(lora_config)
    except ValueError as error:
        is_rank = "max_lora_rank" in str(error)
        raise ValueError(f"{error} {'' if is_rank else MERGE_INSTEAD}".strip()) from None
    weights, replacements = convert_tensors(
        _read_tensors(folder),
        matrices,
        lambda module: peft_config.get_rank_and_scaling(module)[1],
        lora_config.max_lora_rank,
    )
    return Adapter(lora_request.lora_path, weights, replacements, _digest(weights, replacements))


def _digest(*tables: Mapping[str, Iterable[Tensor | None]]) -> str:
    hasher = blake3()
    for name, tensors in (item for table in tables for item in sorted(table.items())):
        for tensor in (x for x in tensors if x is not None):
            hasher.update(f"{name} {list(tensor.shape)}".encode())
            hasher.update(tensor.detach().float().contiguous().numpy().tobytes())
    return hasher.hexdigest(16)


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    """Read the tensors without mapping the file, which may be overwritten while they are in use."""
    if (pickled := folder / "adapter_model.bin").exists() and not any(folder.glob("*.safetensors")):
        return torch.load(pickled, map_location="cpu", weights_only=True)
    if not (file := folder / "adapter_model.safetensors").exists():
        raise ValueError(f"its folder has no {file.name}")
    return load(file.read_bytes())
