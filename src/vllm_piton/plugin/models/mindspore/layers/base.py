"""`KernelLayer`, the base of the MindSpore Cells that compute on Piton's kernels."""

from collections.abc import Mapping
from typing import Any

import mindspore
from torch import Tensor, nn
from vllm.config import VllmConfig

from vllm_piton.parallel.group import Group
from vllm_piton.plugin.models.mindspore.parameters import LoadTarget
from vllm_piton.plugin.models.mindspore.rank import Rank
from vllm_piton.plugin.models.mindspore.runtime import to_torch


def sibling(path: str, name: str) -> str:
    """Return the path of the attribute `name` in the Cell that holds the layer at `path`."""
    return f"{path.rpartition('.')[0]}.{name}".removeprefix(".")


class KernelLayer(mindspore.nn.Cell):
    """A Cell whose weights lie in a torch module, which the loader packs as it does a vLLM model's.

    The layer's path among the model's Cells names its tensors in the checkpoint, so `build` creates
    the module only once the model is complete. `output_size` is the width of its result.
    """

    # Whether the layer has the weights that `--quantization` and quantized checkpoints are about.
    has_matrices = False

    def __init__(self, rank: Rank, output_size: int) -> None:
        super().__init__()
        self.dtype, self.output_size = rank.dtype, output_size
        self.module: Any = None

    def build(self, path: str, config: VllmConfig, tp_group: Group) -> nn.Module:
        """Create and return the torch module, with uninitialized weights."""
        self.tp_group, self.module = tp_group, self.create_module(path, config)
        return self.module

    def create_module(self, path: str, config: VllmConfig) -> nn.Module:
        """Return a new torch module for this TP rank's weights."""
        raise NotImplementedError

    def load_targets(self, path: str) -> Mapping[str, LoadTarget]:
        """Return where each of the layer's checkpoint tensors goes, by its name.

        The result may keep the float weights alive, and must not outlive the load.
        """
        return {}

    def checked(self, x: mindspore.Tensor, size: int, dims: tuple[int, ...] = (2,)) -> Tensor:
        """Return an input for torch, after checking that it is [num_tokens, ..., size].

        `dims` are the numbers of dimensions that it may have.
        """
        self.require_built()
        name = type(self).__name__
        if x.dtype != self.dtype:
            raise ValueError(f"{name} takes a tensor in {self.dtype}, not in {x.dtype}.")
        tensor = to_torch(x)
        if tensor.dim() not in dims or tensor.shape[-1] != size:
            shapes = " or ".join(f"[num_tokens, {'heads, ' * (n - 2)}{size}]" for n in dims)
            raise ValueError(f"{name} takes {shapes}, not {list(tensor.shape)}.")
        return tensor if tensor.stride(-1) == 1 else tensor.contiguous()

    def checked_indices(self, indices: mindspore.Tensor) -> Tensor:
        """Return token ids or positions for torch, as contiguous int64 [num_tokens]."""
        self.require_built()
        if indices.ndim != 1 or indices.dtype not in (mindspore.int64, mindspore.int32):
            raise ValueError(
                f"{type(self).__name__} takes integers as [num_tokens], not {indices.dtype} as "
                f"{list(indices.shape)}."
            )
        return to_torch(indices).long().contiguous()

    def require_built(self) -> None:
        """Raise `ValueError` if the model did not hold this layer when it was loaded."""
        if self.module is None:
            raise ValueError(
                f"This {type(self).__name__} is no part of the model. Create it in `__init__`, and "
                "keep it in an attribute of a Cell or in an nn.CellList."
            )
