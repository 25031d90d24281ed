"""Selects a checkpoint's weight files, and reads the .bin and .pt files of `torch.save`."""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from vllm_piton.quant.checkpoint import resolve_duplicates
from vllm_piton.quant.modelslim import WEIGHT_FILE_PATTERN

SAFETENSORS_INDEX, TORCH_INDEX = "model.safetensors.index.json", "pytorch_model.bin.index.json"
# How transformers names another copy of the same weights, in another dtype.
_VARIANT = re.compile(r"(pytorch_)?model\.(fp16|bf16|fp32)(-\d+-of-\d+)?\.(safetensors|bin)")


def without_variants(files: Sequence[Path]) -> list[Path]:
    """Return `files`, sorted, without variants like model.fp32.safetensors, unless all are such."""
    return sorted([file for file in files if not _VARIANT.fullmatch(file.name)] or files)


def modelslim_index(folder: Path) -> Path | None:
    """Return ModelSlim's own index file, or None. The folder may have the float model's too."""
    return max(folder.glob(f"{WEIGHT_FILE_PATTERN}.index.json"), default=None)


def iter_torch_weights(
    files: Sequence[Path], index: Mapping[str, Path]
) -> Iterator[tuple[str, Tensor]]:
    """Yield (name, tensor) from .bin or .pt files. `index` picks the file of a duplicated name."""
    file_by_name = {}
    if len(files) > 1:
        file_by_name = resolve_duplicates(
            {file: list(_torch_load(file, "meta")) for file in files}, index
        )
    for file in files:
        for name, tensor in _torch_load(file, "cpu").items():
            if file_by_name.get(name, file) == file:
                yield name, tensor


def _torch_load(file: Path, device: str) -> dict[str, Tensor]:
    # A mapped file takes only memory that Linux can reclaim. Only the zip format can be mapped.
    return torch.load(file, device, weights_only=True, mmap=zipfile.is_zipfile(file))
