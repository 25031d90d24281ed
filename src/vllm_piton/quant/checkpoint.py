"""A checkpoint's files, read so that each fault names its file and its tensor."""

import json
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from vllm_piton.errors import StartupError

_DTYPES = MappingProxyType(
    {
        "F64": torch.float64,
        "F32": torch.float32,
        "F16": torch.float16,
        "BF16": torch.bfloat16,
        "F8_E4M3": torch.float8_e4m3fn,
        "F8_E5M2": torch.float8_e5m2,
        "F8_E8M0": torch.float8_e8m0fnu,
        "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
        "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
        "C64": torch.complex64,
        "I64": torch.int64,
        "I32": torch.int32,
        "I16": torch.int16,
        "I8": torch.int8,
        "U64": torch.uint64,
        "U32": torch.uint32,
        "U16": torch.uint16,
        "U8": torch.uint8,
        "BOOL": torch.bool,
    }
)
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_REAL = frozenset(dtype for dtype in _DTYPES.values() if not dtype.is_complex)
# As safetensors has it.
_LONGEST_HEADER = 100_000_000
_AGAIN = "Download the checkpoint again, or check that its config.json belongs to it."


def parse_json(content: bytes, file: object) -> dict[str, Any]:
    """In any encoding that an editor saves, with or without a byte-order mark."""
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{file} is not valid JSON: {error}. Download it again.") from None
    if not isinstance(parsed, dict):
        raise StartupError(f"{file} must hold a JSON object. Download it again.")
    return parsed


class TensorInfo(NamedTuple):
    file: Path
    dtype: torch.dtype | None  # None for one that no format here uses.
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def nbytes(self) -> int:
        return self.end - self.start

    @staticmethod
    def from_header(
        file: Path, dtype: str, shape: Sequence[int], start: int, end: int
    ) -> "TensorInfo":
        """`dtype` is a name that safetensors uses."""
        return TensorInfo(file, _DTYPES.get(dtype), tuple(shape), start, end)


_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Stated(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[_Size, _Size]


def _entries(file: Path) -> Iterator[tuple[str, TensorInfo]]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = 8 + int.from_bytes(stream.read(8), "little")
        if start > min(size, _LONGEST_HEADER):
            raise StartupError(
                f"{file} is cut short within its header, or is no safetensors file (it has "
                f"{size} bytes). Download it again."
            )
        header = parse_json(stream.read(start - 8), f"The header of {file}")
    header.pop("__metadata__", None)
    try:
        stated = msgspec.convert(header, dict[str, _Stated])
        for name, own in sorted(stated.items(), key=lambda item: item[1].data_offsets):
            begin, end = (start + offset for offset in own.data_offsets)
            entry = TensorInfo.from_header(file, own.dtype, own.shape, begin, end)
            if end > size:
                raise StartupError(
                    f"{file} is cut short: it has {size} bytes, but the tensor {name} ends at "
                    f"byte {end}. Download it again."
                )
            if entry.dtype and math.prod(entry.shape) * entry.dtype.itemsize != end - begin:
                raise ValueError(f"the bytes of {name} do not match its shape")
            yield name, entry
    except (msgspec.ValidationError, ValueError) as error:
        raise StartupError(f"The header of {file} is damaged: {error}. {_AGAIN}") from None


def read_index(index: Path | None) -> dict[str, Path]:
    """Return the file of each tensor, or nothing if there is no such index."""
    if not (index and index.is_file()):
        return {}
    weight_map = parse_json(index.read_bytes(), index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise StartupError(f"{index} lists no tensors. Download it again.")
    files = {name: index.parent / name for name in set(map(str, weight_map.values()))}
    return {tensor: files[str(name)] for tensor, name in weight_map.items()}


def files_in_index(index: Mapping[str, Path]) -> list[Path]:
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
    """Return the file to read each tensor from. Where several have it, the index must name one."""
    holders: dict[str, list[Path]] = defaultdict(list)
    for file, names in contents.items():
        for name in names:
            holders[name].append(file)
    for name, files in holders.items():
        if len(files) > 1 and index.get(name) not in files:
            raise StartupError(
                f"Both {files[0]} and {files[1]} have the tensor {name}, and no index says which "
                "to read. Remove the file that does not belong to this checkpoint."
            )
    return {name: index[name] if len(files) > 1 else files[0] for name, files in holders.items()}


class Checkpoint:
    def __init__(
        self, files: Iterable[Path], index: Mapping[str, Path] = MappingProxyType({})
    ) -> None:
        """Read the headers of safetensors files. `index` is the result of `read_index`."""
        headers = {file: dict(_entries(file)) for file in files}
        chosen = resolve_duplicates(headers, index)
        self.tensors = {name: headers[file][name] for name, file in chosen.items()}
        self.modules = group_by_module(self.tensors)

    def module(self, name: str) -> "StoredModule":
        if name not in self.modules:
            folder = next(iter(self.tensors.values())).file.parent
            raise StartupError(f"In {folder}, the tensors of {name} are missing. {_AGAIN}")
        return self.modules[name]


def group_by_module(entries: Mapping[str, TensorInfo]) -> dict[str, "StoredModule"]:
    by_module: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name, entry in entries.items():
        module, _, part = name.rpartition(".")
        by_module[module][part] = entry
    return {name: StoredModule(name, parts) for name, parts in by_module.items()}


class StoredModule:
    """The tensors whose names differ only in their last part."""

    def __init__(self, name: str, parts: dict[str, TensorInfo]) -> None:
        self.name, self.parts = name, parts

    def __contains__(self, part: str) -> bool:
        return part in self.parts

    def error(self, part: str, problem: str, way_out: str = _AGAIN) -> StartupError:
        file = self.parts.get(part, next(iter(self.parts.values()))).file
        return StartupError(f"In {file}, the tensor {self.name}.{part} {problem}. {way_out}")

    def info(self, part: str) -> TensorInfo:
        if part not in self.parts:
            raise self.error(part, "is missing")
        return self.parts[part]

    def matrix_shape(self, part: str) -> tuple[int, int]:
        shape = self.info(part).shape
        if len(shape) != 2 or 0 in shape:
            raise self.error(part, f"has the shape {list(shape)}, which is no matrix")
        return shape[0], shape[1]

    def read(self, part: str, dtypes: Container[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        """Refuses another type, or a shape that differs from each of `shapes` by more than ones.

        The result has the first of `shapes` that fits.
        """
        entry = self.info(part)
        if entry.dtype is None or entry.dtype not in dtypes:
            raise self.error(part, f"has the unexpected type {entry.dtype}")
        fitting = [shape for shape in shapes if _squeezed(shape) == _squeezed(entry.shape)]
        if not fitting:
            wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
            raise self.error(part, f"has the shape {list(entry.shape)}, not {wanted}")
        content = torch.empty(entry.nbytes, dtype=torch.uint8)
        with entry.file.open("rb") as stream:
            stream.seek(entry.start)
            if stream.readinto(content.numpy().data) != len(content):
                raise self.error(part, "is cut short")
        return content.view(entry.dtype).view(tuple(fitting[0]))

    def read_floats(self, part: str, *shapes: Sequence[int]) -> Tensor:
        """Scales or offsets, in float32."""
        numbers = self.read(part, _REAL, *shapes).float()
        if not numbers.isfinite().all():
            raise self.error(part, "holds NaN or infinity")
        return numbers


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
