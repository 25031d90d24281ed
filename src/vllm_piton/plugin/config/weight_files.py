"""Chooses the files of a checkpoint that are read, and reads those that `torch.save` wrote."""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from vllm_piton.quant.checkpoint import resolve_duplicates
from vllm_piton.quant.modelslim import WEIGHT_FILE_PATTERN

SAFETENSORS_INDEX, TORCH_INDEX = "model.safetensors.index.json", "pytorch_model.bin.index.json"
# How transformers names another copy of the same weights, in another type.
_VARIANT = re.compile(r"(pytorch_)?model\.(fp16|bf16|fp32)(-\d+-of-\d+)?\.(safetensors|bin)")


def without_variants(files: Sequence[Path]) -> list[Path]:
    """Leave out files such as model.fp32.safetensors, unless there are no others."""
    return sorted([file for file in files if not _VARIANT.fullmatch(file.name)] or files)


def modelslim_index(folder: Path) -> Path | None:
    """ModelSlim's folders have an index of their own, and often the float model's too."""
    return max(folder.glob(f"{WEIGHT_FILE_PATTERN}.index.json"), default=None)


def iter_torch_weights(
    files: Sequence[Path], index: Mapping[str, Path]
) -> Iterator[tuple[str, Tensor]]:
    """Read .bin or .pt files. A tensor that several have comes from the one that `index` names."""
    chosen = {}
    if len(files) > 1:
        chosen = resolve_duplicates({file: list(_loaded(file, "meta")) for file in files}, index)
    for file in files:
        for name, tensor in _loaded(file, "cpu").items():
            if chosen.get(name, file) == file:
                yield name, tensor


def _loaded(file: Path, device: str) -> dict[str, Tensor]:
    # Mapped, a file takes only memory that Linux can reclaim. torch's older format cannot be.
    return torch.load(file, device, weights_only=True, mmap=zipfile.is_zipfile(file))
