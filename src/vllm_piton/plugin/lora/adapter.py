"""Reads a LoRA adapter in PEFT's format, and validates it against the base model."""

from collections import defaultdict
from collections.abc import Mapping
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

from vllm_piton.plugin.lora.targets import BaseMatrix, canonical_name
from vllm_piton.quant.checkpoint import parse_json

_SUFFIXES = ".lora_A.weight", ".lora_B.weight"


class LoRAWeights(NamedTuple):
    """The low-rank update `lora_b @ lora_a` to one base matrix [N, K]."""

    lora_a: Tensor  # [rank, K]
    lora_b: Tensor  # [N, rank], already multiplied by the adapter's scaling.


class Adapter(NamedTuple):
    """A LoRA adapter in host memory."""

    path: str
    # By `BaseMatrix.name`.
    weights: dict[str, LoRAWeights]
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
    peft_config.validate_legal(lora_config)

    by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in _read_tensors(folder).items():
        if not (suffix := next((x for x in _SUFFIXES if key.endswith(x)), None)):
            raise ValueError(f"it has {key}, but Piton applies only the matrices of linear layers")
        by_module[key.removesuffix(suffix).removeprefix("base_model.model.")][suffix] = tensor
    if not by_module:
        raise ValueError("it has no tensors")

    weights = {}
    for module, tensors in by_module.items():
        if not (matrix := matrices.get(canonical_name(module))):
            raise ValueError(
                f"it changes {module}, which is not a layer that Piton can adapt in this model"
            )
        lora_a, lora_b = _validated(module, tensors, matrix.shape, lora_config.max_lora_rank)
        scaling = peft_config.get_rank_and_scaling(module)[1]
        weights[matrix.name] = LoRAWeights(lora_a, lora_b.float() * scaling)
    return Adapter(lora_request.lora_path, weights, _digest(weights))


def _digest(weights: Mapping[str, LoRAWeights]) -> str:
    hasher = blake3()
    for name, pair in sorted(weights.items()):
        for matrix in pair:
            hasher.update(f"{name} {list(matrix.shape)}".encode())
            hasher.update(matrix.detach().float().contiguous().numpy().tobytes())
    return hasher.hexdigest(16)


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    """Read the tensors without mapping the file, which may be overwritten while they are in use."""
    if (pickled := folder / "adapter_model.bin").exists() and not any(folder.glob("*.safetensors")):
        return torch.load(pickled, map_location="cpu", weights_only=True)
    if not (file := folder / "adapter_model.safetensors").exists():
        raise ValueError(f"its folder has no {file.name}")
    return load(file.read_bytes())


def _validated(
    module: str, tensors: dict[str, Tensor], shape: tuple[int, ...], max_rank: int
) -> LoRAWeights:
    if len(tensors) < 2:
        raise ValueError(f"it has only one of lora_A and lora_B for {module}")
    lora_a, lora_b = (tensors[suffix] for suffix in _SUFFIXES)
    rank = len(lora_a) if lora_a.dim() else 0
    if (lora_a.shape, lora_b.shape) != ((rank, shape[1]), (shape[0], rank)):
        raise ValueError(
            f"its matrices for {module} are {list(lora_b.shape)} and {list(lora_a.shape)}, but "
            f"this model's is {list(shape)}"
        )
    if rank > max_rank:
        raise ValueError(f"its rank for {module} is {rank}, but --max-lora-rank is {max_rank}")
    if not (lora_a.isfinite().all() and lora_b.isfinite().all()):
        raise ValueError(f"its matrices for {module} are not all finite")
    return LoRAWeights(lora_a, lora_b)
