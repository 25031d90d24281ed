"""Runs a `--load-format` that has a loader class of its own, such as dummy or runai_streamer."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader import BaseModelLoader

from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.loader.copy_on_write import borrow
from vllm_piton.plugin.loader.copy_tracker import CopyTracker
from vllm_piton.plugin.loader.load_hooks import LoadHooks


def load_with(
    loader: BaseModelLoader,
    model: nn.Module,
    recipe: LoadHooks,
    placement: CopyTracker,
    ranks: Ranks,
) -> None:
    """Load the weights. What the loader passes to `model.load_weights` is borrowed and hashed."""
    hashes, load_weights = recipe.hashes, getattr(model, "load_weights")  # noqa: B009

    def offered(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            tensor = placement.offer(name, tensor)
            # Such a loader may give each rank its tensors in another order.
            if hashes and recipe.wants_tensor(name):
                hashes.add_own(name, tensor)
            yield name, tensor

    def watched(weights: Iterable[tuple[str, Tensor]], *args: Any, **kwargs: Any) -> Any:
        return load_weights(offered(weights), *args, **kwargs)

    # Which files of a folder such a loader reads is its own affair.
    recipe.files.add(sorted(Path(recipe.model_config.model).glob("*.*")))
    vars(model)["load_weights"] = watched
    try:
        loader.load_weights(model, recipe.model_config)
    finally:
        del vars(model)["load_weights"]
    placement.keep_adopted()
    if not hashes or placement.sources:
        return
    if recipe.config.load_config.load_format == "dummy":
        # Each rank draws its own part, so only the seed is common to all layouts.
        hashes.add_own("dummy seed", torch.tensor([recipe.model_config.seed]))
        return
    # The loader has written this rank's parameters itself, from files made for this layout.
    for name, tensor in model.state_dict().items():
        hashes.add_own(f"{name} on rank {tuple(ranks.coords)}", borrow(tensor))
