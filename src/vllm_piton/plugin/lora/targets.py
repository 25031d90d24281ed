"""Where an adapter's matrices belong. That is where the base's own went, as they were loaded."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

from torch import nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import LinearBase

from vllm_piton.plugin.attention.mla import LinearByHead

# transformers and checkpoints differ in which of these stand before a layer's name.
_WRAPPERS = frozenset(
    {
        "base_model",
        "model",
        "language_model",
        "text_model",
        "transformer",
        "backbone",
        "bert",
        "roberta",
    }
)


def plain_name(module: str) -> str:
    return ".".join(part for part in module.split(".") if part not in _WRAPPERS)


class Submatrix(NamedTuple):
    rows: range
    columns: range


class LoadedTensor(NamedTuple):
    """A checkpoint tensor, and the parameter rows that each block of it was copied to."""

    name: str
    shape: tuple[int, ...]
    places: list[tuple[nn.Parameter, range, Submatrix]]


class LoRATarget(NamedTuple):
    """A block of the checkpoint's matrix `name` is these columns of a layer's result."""

    name: str
    block: Submatrix
    columns: range


class BaseMatrix(NamedTuple):
    name: str
    shape: tuple[int, ...]


class LoRATargets(NamedTuple):
    # On this rank, each layer's in order.
    by_layer: dict[LinearBase, list[LoRATarget]]
    # The matrices that an adapter can change, by each name that it may have for them.
    matrices: dict[str, BaseMatrix]


def _adaptable(model: Any, config: VllmConfig) -> dict[nn.Parameter, LinearBase]:
    """The linear layers that multiply a step's rows."""
    assert config.lora_config
    inner = model.get_language_model() if config.model_config.is_multimodal_model else model
    absorbed = (each.kv_b_proj for each in inner.modules() if isinstance(each, MLAAttention))
    heads = (
        getattr(inner, "classifier", None),
        getattr(inner, "score", None),
        getattr(inner, "pooler", None),
    )
    others = {*absorbed, *(layer for head in heads if head for layer in head.modules())}
    layers = (
        x for x in inner.modules() if isinstance(x, LinearBase) and not isinstance(x, LinearByHead)
    )
    return {x.weight: x for x in layers if x not in others and x.weight.dim() == 2}  # type: ignore[misc, operator]


def _renaming_for(model_type: str) -> Callable[[str], str]:
    """From a tensor's name in a checkpoint to that in transformers, which peft goes by."""
    conversions = get_checkpoint_conversion_mapping(model_type) or ()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    return lambda tensor: reduce(lambda x, own: own.rename_source_key(x)[0], renamings, tensor)


def find_lora_targets(
    model: nn.Module, loaded: Iterable[LoadedTensor], config: VllmConfig
) -> LoRATargets:
    assert config.lora_config
    layers, wanted = _adaptable(model, config), config.lora_config.target_modules
    renamed = _renaming_for(config.model_config.hf_text_config.model_type)
    found: dict[LinearBase, list[LoRATarget]] = defaultdict(list)
    matrices: dict[str, BaseMatrix] = {}
    for source in loaded:
        name, alias = (
            plain_name(x.removesuffix(".weight")) for x in (source.name, renamed(source.name))
        )
        for parameter, columns, block in source.places:
            if parameter in layers:
                found[layers[parameter]].append(LoRATarget(name, block, columns))
                matrices[name] = matrices[alias] = BaseMatrix(name, source.shape)

    def is_wanted(layer: LinearBase, sites: list[LoRATarget]) -> bool:
        stored = {site.name for site in sites}
        names = (layer.prefix, *(name for name, own in matrices.items() if own.name in stored))
        return not wanted or any(name.rpartition(".")[2] in wanted for name in names)

    kept = {
        x: sorted(own, key=lambda site: site.columns.start)
        for x, own in found.items()
        if is_wanted(x, own)
    }
    names = {site.name for own in kept.values() for site in own}
    return LoRATargets(kept, {name: own for name, own in matrices.items() if own.name in names})
