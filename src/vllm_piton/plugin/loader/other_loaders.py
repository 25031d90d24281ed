"""Runs a `--load-format` that has its own loader class in vLLM, such as dummy or runai_streamer."""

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
from vllm_piton.quant.file_versions import FileVersions


def load_with(
    loader: BaseModelLoader, model: nn.Module, hooks: LoadHooks, tracker: CopyTracker, ranks: Ranks
) -> FileVersions:
    """Load `model` with `loader`, and return the files that it may have read.

    The tensors that `loader` passes to `model.load_weights` are made copy-on-write, and hashed.
    """
    hashes, load_weights = hooks.hashes, getattr(model, "load_weights")  # noqa: B009

    def offer_all(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            tensor = tracker.offer(name, tensor)
            # Ranks cannot take turns: such a loader may give each its tensors in a different order.
            if hashes and hooks.wants_tensor(name):
                hashes.hash_now(name, tensor)
            yield name, tensor

    def tracked(weights: Iterable[tuple[str, Tensor]], *args: Any, **kwargs: Any) -> Any:
        return load_weights(offer_all(weights), *args, **kwargs)

    # There is no telling which files in the folder the loader reads.
    files = FileVersions(sorted(Path(hooks.model_config.model).glob("*.*")))
    vars(model)["load_weights"] = tracked
    try:
        loader.load_weights(model, hooks.model_config)
    finally:
        del vars(model)["load_weights"]
    tracker.materialize_retained()
    if not hashes or tracker.sources:
        return files
    if hooks.config.load_config.load_format == "dummy":
        # Each rank generates its own shard, so only the seed is common to all parallel layouts.
        hashes.hash_now("dummy seed", torch.tensor([hooks.model_config.seed]))
        return files
    # The loader has written this rank's parameters itself, from files made for this layout.
    for name, tensor in model.state_dict().items():
        hashes.hash_now(f"{name} on rank {tuple(ranks.coords)}", borrow(tensor))
    return files
