"""Maps the modules that a LoRA adapter names to slices of the model's fused, sharded layers.

The mapping comes from the load: an update belongs wherever its base weight was copied to.
"""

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

# transformers and checkpoints differ in which of these prefix a layer's name.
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


def canonical_name(module: str) -> str:
    """Return a module's name without wrapper components such as `model` or `language_model`."""
    return ".".join(part for part in module.split(".") if part not in _WRAPPERS)


class Submatrix(NamedTuple):
    """A rectangle of a weight [N, K]: `rows` are output channels, `columns` are input channels."""

    rows: range
    columns: range


class LoadedTensor(NamedTuple):
    """A checkpoint tensor, and the parameter rows that each part of it was copied to."""

    name: str
    shape: tuple[int, ...]
    destinations: list[tuple[nn.Parameter, range, Submatrix]]


class LoRATarget(NamedTuple):
    """One checkpoint weight's part of a linear layer on this rank, such as q_proj in qkv_proj.

    `name` is the weight's canonical name, and `submatrix` the rows and columns loaded from it.
    `outputs` is the range of the layer's output channels that they fill.
    """

    name: str
    submatrix: Submatrix
    outputs: range


class BaseMatrix(NamedTuple):
    """A checkpoint weight that an adapter can update: its canonical name and unsharded shape."""

    name: str
    shape: tuple[int, ...]


class LoRATargets(NamedTuple):
    """Where LoRA applies on this rank."""

    # The slices of each linear layer, in output order.
    by_layer: dict[LinearBase, list[LoRATarget]]
    # The base matrices, under every name that an adapter may use for them.
    matrices: dict[str, BaseMatrix]


def _adaptable_layers(model: Any, config: VllmConfig) -> dict[nn.Parameter, LinearBase]:
    """Return the language model's linear layers that run on every token of a step, by weight."""
    assert config.lora_config
    inner = model.get_language_model() if config.model_config.is_multimodal_model else model
    absorbed = (x.kv_b_proj for x in inner.modules() if isinstance(x, MLAAttention))
    heads = (
        getattr(inner, "classifier", None),
        getattr(inner, "score", None),
        getattr(inner, "pooler", None),
    )
    excluded = {*absorbed, *(layer for head in heads if head for layer in head.modules())}
    layers = (
        x for x in inner.modules() if isinstance(x, LinearBase) and not isinstance(x, LinearByHead)
    )
    return {x.weight: x for x in layers if x not in excluded and x.weight.dim() == 2}  # type: ignore[misc, operator]


def _transformers_renamer(model_type: str) -> Callable[[str], str]:
    """Return the map from a tensor's checkpoint name to its transformers name, which PEFT uses."""
    conversions = get_checkpoint_conversion_mapping(model_type) or ()
    rules = [rule for rule in conversions if isinstance(rule, WeightRenaming)]
    return lambda tensor: reduce(lambda name, rule: rule.rename_source_key(name)[0], rules, tensor)


def find_lora_targets(
    model: nn.Module, loaded: Iterable[LoadedTensor], config: VllmConfig
) -> LoRATargets:
    """Find the layers that adapters can update, within `--lora-target-modules` if that is set."""
    assert config.lora_config
    layers, target_modules = _adaptable_layers(model, config), config.lora_config.target_modules
    rename = _transformers_renamer(config.model_config.hf_text_config.model_type)
    by_layer: dict[LinearBase, list[LoRATarget]] = defaultdict(list)
    matrices: dict[str, BaseMatrix] = {}
    for source in loaded:
        name, alias = (
            canonical_name(x.removesuffix(".weight")) for x in (source.name, rename(source.name))
        )
        for parameter, outputs, submatrix in source.destinations:
            if parameter in layers:
                by_layer[layers[parameter]].append(LoRATarget(name, submatrix, outputs))
                matrices[name] = matrices[alias] = BaseMatrix(name, source.shape)

    def is_selected(layer: LinearBase, targets: list[LoRATarget]) -> bool:
        stored = {target.name for target in targets}
        names = (layer.prefix, *(name for name, x in matrices.items() if x.name in stored))
        return not target_modules or any(x.rpartition(".")[2] in target_modules for x in names)

    selected = {
        layer: sorted(targets, key=lambda target: target.outputs.start)
        for layer, targets in by_layer.items()
        if is_selected(layer, targets)
    }
    names = {target.name for targets in selected.values() for target in targets}
    return LoRATargets(selected, {name: x for name, x in matrices.items() if x.name in names})
