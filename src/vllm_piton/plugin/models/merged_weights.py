"""Loads checkpoint tensors into a model whose layers merge several projections into one GEMM."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.models.utils import AutoWeightsLoader

# The name of each merged module, and those of the checkpoint's modules that are its parts.
Merges = Sequence[tuple[str, Sequence[str]]]


def load_with_merged(
    model: nn.Module, weights: Iterable[tuple[str, Tensor]], merges: Merges
) -> set[str]:
    """Load each tensor into its part of a merged parameter, or else into the one of its name."""
    parameters: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))

    def unmerged_weights() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            for merged_name, part in _merged_names(name, merges):
                if (merged := parameters.get(merged_name)) is not None:
                    merged.weight_loader(merged, tensor, part)
                    break
            else:
                yield name, tensor

    return AutoWeightsLoader(model).load_weights(unmerged_weights())


def _merged_names(name: str, merges: Merges) -> Iterator[tuple[str, int]]:
    """Yield the name of any merged parameter that a tensor may be a part of, and which part."""
    for merged, parts in merges:
        for index, part in enumerate(parts):
            if f".{part}." in name:
                yield name.replace(f".{part}.", f".{merged}."), index
