"""One model's GGUF file, or all of its parts: their tensors, and checked access to the metadata."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from vllm_piton.errors import StartupError
from vllm_piton.quant.gguf.header import StoredTensor, read_header

# How `llama-gguf-split` and the converter name the parts of a file.
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_REQUIRED: Any = object()


def part_names(name: str) -> list[str]:
    """Return the names of all parts of the file that `name` is one part of, or else only `name`."""
    if not (part := PART.fullmatch(name)) or not int(part[3]):
        return [name]
    return [f"{part[1]}-{index:05}-of-{part[3]}.gguf" for index in range(1, int(part[3]) + 1)]


class GgufModel:
    """The headers of a model. In keys, a leading "." stands for the model's architecture."""

    def __init__(self, file: Path, with_vocabulary: bool = False) -> None:
        """`file` may be any of the parts. `with_vocabulary` is as for `read_header`."""
        self.files = [file.with_name(name) for name in part_names(file.name)]
        self.file = self.files[0]
        if missing := next((x for x in self.files if not x.exists()), None):
            way_out = (
                f"Download all {len(self.files)} parts." if self.files[1:] else "Check the path."
            )
            raise StartupError(f"{missing} is missing. {way_out}")
        self.headers = [read_header(x, with_vocabulary) for x in self.files]
        self.metadata = self.headers[0].metadata
        self.tensors: dict[str, StoredTensor] = {}
        for header in self.headers:
            self.tensors |= header.tensors
        self._check_parts()
        self.architecture = ""
        self.architecture = self.text("general.architecture")

    def error(self, problem: str) -> StartupError:
        """Return the error "<file> <problem>"."""
        return StartupError(f"{self.file} {problem}")

    def get(self, key: str) -> Any:
        """Return a value as it is, or None."""
        return self.metadata.get(self._full(key))

    def text(self, key: str, default: Any = _REQUIRED) -> str:
        """Return a string, or `default` if the file lacks the key."""
        return self._checked(key, default, isinstance(self.get(key), str), "text")

    def count(self, key: str, default: Any = _REQUIRED, least: int = 1) -> int:
        """Return an integer from `least` on, or `default` if the file lacks the key."""
        is_valid = type(value := self.get(key)) is int and least <= value < 2**31
        return self._checked(key, default, is_valid, f"a whole number from {least} on")

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        """Return a float with the fewest digits that give its float32, or else `default`."""
        value = self.get(key)
        is_valid = isinstance(value, int | float) and math.fabs(value) < 1e38
        value = self._checked(key, default, is_valid, "a finite number")
        return float(str(np.float32(value))) if is_valid else value

    def items(self, key: str, kind: type, default: Any = _REQUIRED) -> list[Any]:
        """Return an array whose items are of this `kind`, or else `default`."""
        value = self.get(key)
        is_valid = isinstance(value, list) and all(isinstance(x, kind) for x in value[:1])
        return self._checked(key, default, is_valid, f"an array of {kind.__name__}")

    @property
    def num_layers(self) -> int:
        """The number of decoder layers. The file's MTP layers follow them."""
        count = self.count(".block_count") - self.num_mtp_layers
        if not 0 < count <= len(self.tensors):
            raise self.error(f"states {count} layers, but has {len(self.tensors)} tensors.")
        return count

    @property
    def num_mtp_layers(self) -> int:
        """The number of MTP layers."""
        return self.count(".nextn_predict_layers", 0, least=0)

    def has_layer_tensor(self, name: str) -> bool:
        """Return whether any layer has a tensor such as "attn_q.bias"."""
        return any(x.endswith(f".{name}") for x in self.tensors)

    def _full(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key

    def _checked(self, key: str, default: Any, is_valid: bool, expected: str) -> Any:
        if is_valid:
            return self.get(key)
        if self.get(key) is not None:
            raise self.error(f"has a value for {self._full(key)!r} that is not {expected}.")
        if default is _REQUIRED:
            raise self.error(f"lacks the key {self._full(key)!r}. Convert the model again.")
        return default

    def _check_parts(self) -> None:
        for index, (file, header) in enumerate(zip(self.files, self.headers, strict=True)):
            number, count = (header.metadata.get(f"split.{x}", 0) for x in ("no", "count"))
            # `llama-gguf-split --merge` leaves a count of 0.
            if (number, count or 1) != (index, len(self.files)):
                raise StartupError(
                    f"{file} is a part of a split model, but is not named as that part. Keep the "
                    "names that end like -00001-of-00003.gguf, with all parts in one folder."
                )
        total = sum(len(header.tensors) for header in self.headers)
        if not len(self.tensors) == total == self.metadata.get("split.tensors.count", total):
            raise self.error("and its other parts do not belong together. Download them again.")
