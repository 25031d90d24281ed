"""A GGUF tensor that is yet to be read, and the rearrangements that need none of its values."""

import math
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from vllm_piton.errors import StartupError
from vllm_piton.quant.gguf.header import StoredTensor

FLOAT_TYPES = Type.F32, Type.F16, Type.BF16
_ALL = slice(None)


class LazyTensor(NamedTuple):
    """A tensor that is made from `origin`. Its `shape` counts weights, not bytes."""

    origin: StoredTensor
    type: Type
    shape: tuple[int, ...]
    # Takes an index into the first dimension. Returns floats for a float type, with bfloat16 as its
    # bits in int16, and otherwise blocks in uint8.
    read: Callable[[Any], np.ndarray]

    @classmethod
    def of(cls, stored: StoredTensor) -> "LazyTensor":
        """Return a tensor as it is stored. Each read maps it anew, until the result is freed."""
        dtypes = {Type.F32: np.float32, Type.F16: np.float16, Type.BF16: np.int16}

        def read(index: Any) -> np.ndarray:
            skipped = stored.offset % mmap.ALLOCATIONGRANULARITY
            size, start = skipped + stored.nbytes, stored.offset - skipped
            with stored.file.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=start)
            values = np.frombuffer(mapping, dtypes.get(stored.type, np.uint8), offset=skipped)
            return values.reshape(*stored.shape[:-1], -1)[index]

        if stored.type not in FLOAT_TYPES:
            _require_decoder(stored)
        return cls(stored, stored.type, stored.shape, read)

    def require(self, condition: object) -> None:
        """Raise `StartupError` unless `condition`, which is about this tensor's shape, holds."""
        if not condition:
            raise StartupError(
                f"In {self.origin.file}, the tensor {self.origin.name!r} has the shape "
                f"{list(self.origin.shape)}, which does not fit the sizes that the file states. "
                "Convert the model again."
            )

    def values(self, index: Any = _ALL) -> np.ndarray:
        """Read `self[index]` as float32."""
        return gguf.dequantize(np.ascontiguousarray(self.read(index)).view(np.uint8), self.type)

    def entry(self, index: int) -> "LazyTensor":
        """Return one matrix of a stack."""
        return self._replace(shape=self.shape[1:], read=lambda rows: self.read(index)[rows])

    def rows(self, order: np.ndarray) -> "LazyTensor":
        """Return these rows of a matrix, or these elements of a vector."""
        source = self if self.shape[1:] else self.computed(self.shape, lambda x: x)
        shape = len(order), *self.shape[1:]
        return source._replace(shape=shape, read=lambda index: source.read(order[index]))

    def split(self, *sizes: int) -> list["LazyTensor"]:
        """Cut a matrix or a vector into runs of rows."""
        self.require(sum(sizes) == self.shape[0] and min(sizes) > 0)
        return [self.rows(x) for x in np.split(np.arange(self.shape[0]), np.cumsum(sizes[:-1]))]

    def computed(
        self, shape: tuple[int, ...], change: Callable[[np.ndarray], np.ndarray]
    ) -> "LazyTensor":
        """Return `change` of all the values, as a float32 tensor of this `shape`."""
        return LazyTensor(
            self.origin, Type.F32, shape, lambda index: change(self.values()).reshape(shape)[index]
        )

    def reshaped(self, *shape: int) -> "LazyTensor":
        """Return the same values in float32, in another shape."""
        self.require(math.prod(shape) == math.prod(self.shape))
        return self.computed(shape, lambda x: x)


def _require_decoder(stored: StoredTensor) -> None:
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[stored.type][1], np.uint8), stored.type)
    except NotImplementedError:
        raise StartupError(
            f"In {stored.file}, the tensor {stored.name!r} has the type {stored.type.name}, which "
            "the gguf package cannot decode. Choose a file in another type, such as Q4_K_M."
        ) from None
