"""Reads an adapter as peft has saved it, and holds it against the model."""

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

from vllm_piton.plugin.lora.targets import BaseMatrix, plain_name
from vllm_piton.quant.checkpoint import parse_json

_HALVES = ".lora_A.weight", ".lora_B.weight"


class Change(NamedTuple):
    """A matrix gets up @ down added to it."""

    down: Tensor
    up: Tensor


class Adapter(NamedTuple):
    path: str
    changes: dict[str, Change]
    # Of the changes, in hexadecimal. It is the same wherever the files lie.
    digest: str


def read_adapter(
    asked: LoRARequest, limits: LoRAConfig, matrices: Mapping[str, BaseMatrix]
) -> Adapter:
    """What it raises has a clause that says why."""
    folder = Path(get_adapter_absolute_path(asked.lora_path))
    file = folder / "adapter_config.json"
    if not file.is_file():
        # vLLM's server answers 404 to an error that contains this one's text.
        raise ValueError(str(LoRAAdapterNotFoundError(asked.lora_name, asked.lora_path)))
    settings = PEFTHelper.from_dict(parse_json(file.read_bytes(), file))
    settings.validate_legal(limits)

    halves: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in _tensors(folder).items():
        if not (half := next((each for each in _HALVES if key.endswith(each)), None)):
            raise ValueError(f"it has {key}, but Piton applies only the matrices of linear layers")
        halves[key.removesuffix(half).removeprefix("base_model.model.")][half] = tensor
    if not halves:
        raise ValueError("it has no tensors")

    changes = {}
    for module, own in halves.items():
        if not (matrix := matrices.get(plain_name(module))):
            raise ValueError(
                f"it changes {module}, which is no layer that Piton can adapt in this model"
            )
        down, up = _checked(module, own, matrix.shape, limits.max_lora_rank)
        changes[matrix.name] = Change(down, up.float() * settings.get_rank_and_scaling(module)[1])
    return Adapter(asked.lora_path, changes, _digest(changes))


def _digest(changes: Mapping[str, Change]) -> str:
    hasher = blake3()
    for name, change in sorted(changes.items()):
        for matrix in change:
            hasher.update(f"{name} {list(matrix.shape)}".encode())
            hasher.update(matrix.detach().float().contiguous().numpy().tobytes())
    return hasher.hexdigest(16)


def _tensors(folder: Path) -> dict[str, Tensor]:
    """Copies, so that the files may be written anew while it serves."""
    if (pickled := folder / "adapter_model.bin").exists() and not any(folder.glob("*.safetensors")):
        return torch.load(pickled, map_location="cpu", weights_only=True)
    if not (file := folder / "adapter_model.safetensors").exists():
        raise ValueError(f"its folder has no {file.name}")
    return load(file.read_bytes())


def _checked(module: str, halves: dict[str, Tensor], shape: tuple[int, ...], most: int) -> Change:
    if len(halves) < 2:
        raise ValueError(f"it has only one of the two matrices for {module}")
    down, up = (halves[half] for half in _HALVES)
    rank = len(down) if down.dim() else 0
    if (down.shape, up.shape) != ((rank, shape[1]), (shape[0], rank)):
        raise ValueError(
            f"its matrices for {module} are {list(up.shape)} and {list(down.shape)}, but this "
            f"model's is {list(shape)}"
        )
    if rank > most:
        raise ValueError(f"its rank for {module} is {rank}, but --max-lora-rank is {most}")
    if not (down.isfinite().all() and up.isfinite().all()):
        raise ValueError(f"its matrices for {module} are not all finite")
    return Change(down, up)
