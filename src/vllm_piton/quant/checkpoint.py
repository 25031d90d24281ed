"""A checkpoint's tensors across its shards, grouped by module, with checked reads.

Every error names the file and the tensor.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

import torch
from torch import Tensor

from vllm_piton.errors import StartupError
from vllm_piton.quant.safetensors_reader import (
    DOWNLOAD_AGAIN,
    DTYPES,
    SafetensorsReader,
    TensorInfo,
)

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# The way out for an intact file that does not hold what the config and the model call for.
MISMATCH = (
    "Check that the folder has all of the checkpoint's files, with its own config.json. If it has, "
    "Piton does not read this variant of the model."
)
# All of a layer's experts in one tensor, and the suffix of one that goes with it.
_EXPERT_STACK = re.compile(r"(.*\.experts\.(?:gate_up|up|down)_proj)(?:_(?!bias)(\w+))?")
REAL_DTYPES = frozenset(dtype for dtype in DTYPES.values() if not dtype.is_complex)


class TensorReader(Protocol):
    """Reads the tensors of one load from their files. `SafetensorsReader` says what each does."""

    def add(self, file: Path) -> dict[str, TensorInfo]: ...

    def copy(self, info: TensorInfo) -> Tensor: ...

    def copy_entry(self, info: TensorInfo, index: int) -> Tensor: ...

    def view(self, info: TensorInfo) -> Tensor: ...

    def release(self, info: TensorInfo) -> None: ...

    def close(self) -> None: ...


def parse_json(content: bytes, file: object) -> dict[str, Any]:
    """Parse a JSON object in UTF-8, -16 or -32, with or without a BOM. Errors name `file`."""
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{file} is not valid JSON: {error}. Download it again.") from None
    if not isinstance(parsed, dict):
        raise StartupError(f"{file} must hold a JSON object. Download it again.")
    return parsed


def read_index(index: Path | None) -> dict[str, Path]:
    """Return each tensor's shard from a `*.index.json` file, or {} if there is no such file."""
    if not (index and index.is_file()):
        return {}
    weight_map = parse_json(index.read_bytes(), index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise StartupError(f"{index} lists no tensors. Download it again.")
    files = {name: index.parent / name for name in set(map(str, weight_map.values()))}
    return {tensor: files[str(name)] for tensor, name in weight_map.items()}


def files_in_index(index: Mapping[str, Path]) -> list[Path]:
    """Return the shards in a result of `read_index`, sorted. Raise if one is missing."""
    files = {file: tensor for tensor, file in index.items()}
    for file, tensor in files.items():
        if not file.is_file():
            raise StartupError(
                f"{file} is missing, but the index has the tensor {tensor} there. Finish the "
                "checkpoint's download."
            )
    return sorted(files)


def resolve_duplicates(
    contents: Mapping[Path, Iterable[str]], index: Mapping[str, Path]
) -> dict[str, Path]:
    """Return the file to read each tensor from, given the tensor names in each file.

    If several files have a tensor, `index` must name one of them.
    """
    candidates: dict[str, list[Path]] = defaultdict(list)
    for file, names in contents.items():
        for name in names:
            candidates[name].append(file)
    for name, files in candidates.items():
        if len(files) > 1 and index.get(name) not in files:
            raise StartupError(
                f"Both {files[0]} and {files[1]} have the tensor {name}, and no index says which "
                "to read. Remove the file that does not belong to this checkpoint."
            )
    return {name: index[name] if len(files) > 1 else files[0] for name, files in candidates.items()}


class Checkpoint:
    """The tensors of a set of files: by name in `tensors`, and grouped in `modules`."""

    def __init__(
        self,
        files: Iterable[Path],
        index: Mapping[str, Path] = MappingProxyType({}),
        reader: TensorReader | None = None,
    ) -> None:
        """Read the files' headers. `index` is a result of `read_index`."""
        self.reader: TensorReader = reader or SafetensorsReader()
        headers = {file: self.reader.add(file) for file in files}
        chosen = resolve_duplicates(headers, index)
        self.tensors = {name: headers[file][name] for name, file in chosen.items()}
        self.modules = group_by_module(self.tensors, self.reader)

    def module(self, name: str) -> "StoredModule":
        """Return the tensors of the module `name`. Raise if the checkpoint has none."""
        if name not in self.modules:
            folder = next(iter(self.tensors.values())).file.parent
            raise StartupError(f"In {folder}, the tensors of {name} are missing. {MISMATCH}")
        return self.modules[name]


def split_name(tensor: str) -> tuple[str, str]:
    """Return the name of a tensor's module, and which part of that module the tensor is."""
    if stack := _EXPERT_STACK.fullmatch(tensor):
        return stack[1], stack[2] or "weight"
    module, _, part = tensor.rpartition(".")
    return module, part


def group_by_module(
    tensors: Mapping[str, TensorInfo], reader: TensorReader | None = None
) -> dict[str, "StoredModule"]:
    """Group tensors by module name. Without a `reader`, only dtypes and shapes are available."""
    by_module: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name, info in tensors.items():
        module, part = split_name(name)
        by_module[module][part] = info
    return {name: StoredModule(name, parts, reader) for name, parts in by_module.items()}


class StoredModule:
    """The checkpoint tensors of one module, such as `model.layers.0.mlp.down_proj`.

    A "part" is the last component of a tensor's name, such as `weight`, `qweight` or `scales`.
    A stack of experts is a module too: `experts.down_proj` is its `weight`, and
    `experts.down_proj_scale_inv` its `scale_inv`.
    """

    def __init__(
        self, name: str, parts: dict[str, TensorInfo], reader: TensorReader | None
    ) -> None:
        self.name, self.parts, self._reader = name, parts, reader

    @property
    def is_readable(self) -> bool:
        """Whether the tensors' values are at hand, and not only their headers."""
        return self._reader is not None

    def __contains__(self, part: str) -> bool:
        return part in self.parts

    @property
    def stack_size(self) -> int | None:
        """The number of experts, if this module is a stack of them."""
        weight = self.parts.get("weight") or self.parts.get("blocks")
        is_stack = weight and len(weight.shape) > 2 and _EXPERT_STACK.fullmatch(self.name)
        return weight.shape[0] if weight and is_stack else None

    def expert(self, index: int, is_transposed: bool = False) -> "StoredModule":
        """Return one matrix [N, K] of a stack, which `is_transposed` if it holds them as [K, N]."""
        return _StoredExpert(self, index, is_transposed)

    def error(self, part: str, problem: str, way_out: str = MISMATCH) -> StartupError:
        """Return the error "In <file>, the tensor <name> <problem>. <way_out>"."""
        file = self.parts.get(part, next(iter(self.parts.values()))).file
        name = self.parts[part].name if part in self else f"{self.name}.{part}"
        return StartupError(f"In {file}, the tensor {name} {problem}. {way_out}")

    def damaged(self, part: str, problem: str) -> StartupError:
        """Return the error for values that no sound checkpoint has, such as NaN."""
        return self.error(part, f"is damaged: it {problem}", DOWNLOAD_AGAIN)

    def info(self, part: str) -> TensorInfo:
        """Return a tensor's header entry. Raise if the tensor is missing."""
        if part not in self.parts:
            raise self.error(part, "is missing")
        return self.parts[part]

    def matrix_shape(self, part: str) -> tuple[int, int]:
        """Return a tensor's stored shape. Raise unless the tensor is 2-D and not empty."""
        shape = self.info(part).shape
        if len(shape) != 2 or 0 in shape:
            raise self.error(part, f"has the shape {list(shape)}, which is not a matrix")
        return shape[0], shape[1]

    def read(self, part: str, dtypes: Container[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        """Read a tensor into new memory. Raise unless it has one of `dtypes` and one of `shapes`.

        Dimensions of size 1 are ignored, and the result has the first of `shapes` that matches.
        """
        shape = self.matching_shape(part, dtypes, *shapes)
        return self._copy(part).reshape(shape)

    def matching_shape(
        self, part: str, dtypes: Container[torch.dtype], *shapes: Sequence[int]
    ) -> tuple[int, ...]:
        """Return the shape that `read` would give a tensor, or raise as it would."""
        info = self.info(part)
        if info.dtype is None or info.dtype not in dtypes:
            raise self.error(part, f"has the type {info.dtype}, which Piton does not read here")
        matching = [shape for shape in shapes if _squeezed(shape) == _squeezed(info.shape)]
        if not matching:
            expected = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
            raise self.error(part, f"has the shape {list(info.shape)}, not {expected}")
        return tuple(matching[0])

    def read_floats(self, part: str, *shapes: Sequence[int]) -> Tensor:
        """Read scales, zero points or a bias as float32, like `read`. Raise on NaN or infinity."""
        return self.require_finite(part, self.read(part, REAL_DTYPES, *shapes).float())

    def view_floats(self, part: str, *shapes: Sequence[int]) -> Tensor:
        """Like `read_floats`, but return an unchecked, read-only view in the stored dtype."""
        shape = self.matching_shape(part, REAL_DTYPES, *shapes)
        return self._view(part).reshape(shape)

    def require_finite(self, part: str, values: Tensor) -> Tensor:
        """Return `values`, which are from the tensor `part`. Raise on NaN or infinity."""
        # This is ten times as fast as `isfinite`.
        if values.numel() and not all(map(math.isfinite, (values.amin(), values.amax()))):
            raise self.damaged(part, "holds NaN or infinity")
        return values

    def layout(self, part: str) -> tuple[int, tuple[int, int]]:
        """Return a matrix's first element within what `viewing` gives, and its strides."""
        return 0, (self.matrix_shape(part)[1], 1)

    @contextmanager
    def viewing(self, part: str) -> Iterator[Tensor]:
        """Yield the bytes of the stored tensor that holds `part`. They must not be written to."""
        assert self._reader
        yield self._reader.view(self._stored(part)).flatten().view(torch.uint8)
        self._reader.release(self.parts[part])

    def _stored(self, part: str) -> TensorInfo:
        return self.parts[part]

    def _copy(self, part: str) -> Tensor:
        assert self._reader
        return self._reader.copy(self.parts[part])

    def _view(self, part: str) -> Tensor:
        assert self._reader
        return self._reader.view(self.parts[part])


class _StoredExpert(StoredModule):
    """One expert of a stack, as if it had tensors of its own. All experts share a scalar."""

    def __init__(self, stack: StoredModule, index: int, is_transposed: bool) -> None:
        super().__init__(stack.name, {}, stack._reader)
        self._stack, self._index = stack, index
        self._is_transposed = is_transposed and "blocks" not in stack
        for part, info in stack.parts.items():
            self.parts[part] = self._entry(part, info) if self._is_stacked(part) else info

    def _is_stacked(self, part: str) -> bool:
        return self._stack.parts[part].shape[:1] == (self._stack.stack_size,)

    def _entry(self, part: str, info: TensorInfo) -> TensorInfo:
        count, *shape = info.shape
        if part == "blocks":
            shape = [shape[0], math.prod(shape[1:])]
        shape = shape[::-1] if self._is_transposed else shape
        size = info.nbytes // max(count, 1)
        start = info.start + self._index * size
        return info._replace(shape=tuple(shape), start=start, end=start + size)

    def layout(self, part: str) -> tuple[int, tuple[int, int]]:
        if not self._is_stacked(part):
            return super().layout(part)
        n, k = self.matrix_shape(part)
        return self._index * n * k, (1, n) if self._is_transposed else (k, 1)

    def _stored(self, part: str) -> TensorInfo:
        return self._stack.parts[part]

    def _copy(self, part: str) -> Tensor:
        if not self._is_stacked(part):
            return super()._copy(part)
        assert self._reader
        return self._oriented(self._reader.copy_entry(self._stack.parts[part], self._index))

    def _view(self, part: str) -> Tensor:
        stack = self._stack._view(part)
        return self._oriented(stack[self._index]) if self._is_stacked(part) else stack

    def _oriented(self, entry: Tensor) -> Tensor:
        return entry.T if self._is_transposed and entry.dim() == 2 else entry


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
