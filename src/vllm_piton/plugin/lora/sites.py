"""Where an adapter's matrices belong. That is where the base's own went, as they were loaded."""

from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import LinearBase

from vllm_piton.plugin.latent import LinearByHead
from vllm_piton.plugin.placement import Block, Placement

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


class Site(NamedTuple):
    """A block of the checkpoint's matrix `name` is these columns of a layer's result."""

    name: str
    block: Block
    columns: range


class Sites(NamedTuple):
    # On this rank, each layer's in order.
    by_layer: dict[LinearBase, list[Site]]
    # Of the matrices that an adapter can change.
    shapes: dict[str, tuple[int, ...]]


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


def sites_of(model: nn.Module, placement: Placement, config: VllmConfig) -> Sites:
    assert config.lora_config
    layers, wanted = _adaptable(model, config), config.lora_config.target_modules
    found: dict[LinearBase, list[Site]] = defaultdict(list)
    for source in placement.sources.values():
        name = plain_name(source.name.removesuffix(".weight"))
        for parameter, columns, block in source.places:
            if parameter in layers:
                found[layers[parameter]].append(Site(name, block, columns))

    def is_wanted(layer: LinearBase, sites: list[Site]) -> bool:
        names = {name.rpartition(".")[2] for name in (layer.prefix, *(site.name for site in sites))}
        return not wanted or bool(names.intersection(wanted))

    kept = {
        x: sorted(own, key=lambda site: site.columns.start)
        for x, own in found.items()
        if is_wanted(x, own)
    }
    names = {site.name for own in kept.values() for site in own}
    stored = (
        (plain_name(x.name.removesuffix(".weight")), x.shape) for x in placement.sources.values()
    )
    return Sites(kept, {name: tuple(shape) for name, shape in stored if name in names})
