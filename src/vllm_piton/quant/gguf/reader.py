"""Gives the loader a GGUF model's tensors, as `SafetensorsReader` gives it a checkpoint's."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from vllm_piton.quant.file_versions import FileVersions
from vllm_piton.quant.gguf.lazy import FLOAT_TYPES, LazyTensor
from vllm_piton.quant.gguf.model import GgufModel, part_names
from vllm_piton.quant.gguf.unconvert import checkpoint_tensors
from vllm_piton.quant.safetensors_reader import TensorInfo

# The part of a module that holds its weight's raw blocks, in uint8.
BLOCKS = "blocks"
_DTYPES = (Type.F32, torch.float32), (Type.F16, torch.float16), (Type.BF16, torch.bfloat16)


class GgufReader:
    """A `TensorReader` of one GGUF model. `files` are its parts, once it has been added."""

    def __init__(self) -> None:
        self._versions = FileVersions()
        self._tensors: dict[str, LazyTensor] = {}
        self._last_view: tuple[str, Tensor] | None = None

    @property
    def files(self) -> list[Path]:
        """The model's file, or all of its parts."""
        return self._versions.files

    def add(self, file: Path) -> dict[str, TensorInfo]:
        """Open the model that `file` is, or is a part of. Return its checkpoint's tensors."""
        self._versions.add(map(file.with_name, part_names(file.name)))
        for name, tensor in checkpoint_tensors(GgufModel(file)).items():
            is_stack = name.endswith("_proj") and len(tensor.shape) == 3
            if tensor.type in FLOAT_TYPES:
                self._tensors[name] = tensor
            elif is_stack or (name.endswith(".weight") and len(tensor.shape) == 2):
                module = f"{name}_" if is_stack else name.removesuffix("weight")
                self._tensors[module + BLOCKS] = tensor
            else:
                self._tensors[name] = tensor.reshaped(*tensor.shape)
        return {name: _info(name, tensor) for name, tensor in self._tensors.items()}

    def copy(self, info: TensorInfo) -> Tensor:
        """Return a tensor that the caller owns. It may be a private mapping of the file."""
        return self._read(info, slice(None))

    def copy_entry(self, info: TensorInfo, index: int) -> Tensor:
        """Return `copy(info)[index]`, without reading the rest of the tensor."""
        return self._read(info, index)

    def view(self, info: TensorInfo) -> Tensor:
        """Return a contiguous tensor that starts its storage, and must not be written to."""
        # A stack is viewed once for each expert, and may have to be rearranged for it.
        if not self._last_view or self._last_view[0] != info.name:
            self._last_view = info.name, self.copy(info)
        return self._last_view[1]

    def release(self, info: TensorInfo) -> None:
        """Do nothing: a tensor's pages are released with the tensor."""

    def close(self) -> None:
        """Raise if a file has changed, since the model may mix two versions of it."""
        self._last_view = None
        self._versions.require_unchanged(self.files)

    def _read(self, info: TensorInfo, index: Any) -> Tensor:
        self._versions.require_unchanged([info.file])
        assert info.dtype
        values = np.ascontiguousarray(self._tensors[info.name].read(index))
        return torch.from_numpy(values).view(info.dtype)


def _info(name: str, tensor: LazyTensor) -> TensorInfo:
    dtype, shape, encoding = dict(_DTYPES).get(tensor.type, torch.uint8), tensor.shape, ""
    if dtype == torch.uint8:
        block_size, block_bytes = GGML_QUANT_SIZES[tensor.type]
        shape, encoding = (*shape[:-1], shape[-1] // block_size * block_bytes), tensor.type.name
    size = math.prod(shape) * dtype.itemsize
    return TensorInfo(tensor.origin.file, name, dtype, shape, 0, size, encoding)
