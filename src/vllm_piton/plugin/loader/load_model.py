"""Loads a model: builds it, reads the checkpoint into it, and packs its matrices."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader, get_model_loader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import require_memory_for_weights
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.attention.complete_specs import complete_layer_specs
from vllm_piton.plugin.attention.custom_caches import CustomCache
from vllm_piton.plugin.attention.dsa import replace_indexers, separate_indexer_projections
from vllm_piton.plugin.attention.kv_cache import kv_cache_layers
from vllm_piton.plugin.compat.model_fixes import fix_model_layers
from vllm_piton.plugin.config.features import has_ssm_layers
from vllm_piton.plugin.config.mindspore_registry import is_mindspore
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.config.quantization import online_quant_bits, quant_format_of
from vllm_piton.plugin.layers.basic import replace_torch_norms_and_gelus
from vllm_piton.plugin.layers.finegrained_tp import apply_finegrained_tp
from vllm_piton.plugin.layers.layer_sharding import LayerSharding
from vllm_piton.plugin.loader import pack_weights
from vllm_piton.plugin.loader.checkpoint_loader import Loader
from vllm_piton.plugin.loader.copy_tracker import CopyTracker
from vllm_piton.plugin.loader.load_hooks import LoadHooks
from vllm_piton.plugin.loader.other_loaders import load_with
from vllm_piton.plugin.loader.out_of_memory import explaining_out_of_memory
from vllm_piton.quant.checkpoint import Checkpoint

_HOST = torch.device("cpu")


@torch.no_grad()
def load_model(recipe: LoadHooks, device: Device, ranks: Ranks) -> nn.Module:
    """On the host, from where each matrix goes to the device as soon as it is packed."""
    config, earlier = recipe.config, set(kv_cache_layers(recipe.config))
    if has_ssm_layers(recipe.model_config):
        # Only here, since vLLM's own take seconds to import.
        import_module("vllm_piton.plugin.attention.ssm")
    with explaining_out_of_memory(device):
        with _building_on_host(config), set_current_vllm_config(config):
            model, checkpoint = _load(recipe, device, ranks)
        layers = {name: x for name, x in kv_cache_layers(config).items() if name not in earlier}
        paged = {name: x for name, x in layers.items() if not isinstance(x, CustomCache)}
        complete_layer_specs(model, layers, config, recipe.model_config, checkpoint, device, ranks)
        _require_stated_windows(recipe.model_config, paged)
        _move_the_rest(model, device.torch_device)
    return model.eval().requires_grad_(False)


@contextmanager
def _building_on_host(config: VllmConfig) -> Iterator[None]:
    """Some models make their parameters on the device that the configuration names."""
    device, config.device_config.device = config.device_config.device, _HOST
    try:
        yield
    finally:
        config.device_config.device = device


def _require_known_caches(config: VllmConfig) -> None:
    for layer in config.compilation_config.static_forward_context.values():
        if isinstance(layer, MambaBase | PrefillPrefixLMAttention):
            name = type(layer).__name__
            raise StartupError(
                f"Piton does not support the layer {name} yet. Choose another model."
            )


def _require_stated_windows(model: ModelConfig, layers: dict[str, Any]) -> None:
    """Some of vLLM's models give all their layers one window, whatever `layer_types` says."""
    kinds = getattr(model.hf_text_config, "layer_types", None) or ()
    mixed = set(kinds) == {"sliding_attention", "full_attention"}
    is_vllms = model.runner_type != "draft" and not is_mindspore(model)
    if not (mixed and is_vllms and model.get_sliding_window()):
        return
    for name, layer in layers.items():
        if bool(layer.impl.spec.sliding_window) != (
            kinds[extract_layer_index(name)] == "sliding_attention"
        ):
            raise StartupError(
                f"vLLM's code for this model does not follow its layer_types at {name}, and would "
                "give wrong text. Pass --model-impl transformers."
            )


def _move_the_rest(model: nn.Module, device: torch.device) -> None:
    """Layers also keep tensors as plain attributes, of their own or of what computes for them."""

    @cache
    def moved(tensor: Tensor) -> Tensor:
        copy = tensor.data.to(device)
        return nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy

    for module in model.modules() if device != _HOST else ():
        holders = [
            module,
            *(getattr(module, name, None) for name in ("impl", "quant_method", "router")),
        ]
        attributes = (getattr(each, "__dict__", {}) for each in holders)
        tables: list[dict[str, Any]] = [module._parameters, module._buffers, *attributes]
        for table in tables:
            for name, value in table.items():
                if isinstance(value, Tensor) and value.is_cpu:
                    table[name] = moved(value)
                elif type(value) is list and all(isinstance(x, Tensor) and x.is_cpu for x in value):
                    value[:] = map(moved, value)


def _load(recipe: LoadHooks, device: Device, ranks: Ranks) -> tuple[nn.Module, Checkpoint | None]:
    """Also returns the checkpoint, if it is quantized."""
    config, model_config = recipe.config, recipe.model_config
    loader = get_model_loader(config.load_config)
    format, bits = quant_format_of(model_config), online_quant_bits(model_config)
    # Before the parameters are made, since they count against a limit on the address space.
    memory = device.memory.info()
    host_memory = Host().memory() if memory.dedicated else memory
    with set_default_torch_dtype(dtype_of(config)):
        model = _create(loader, recipe, device, ranks)
        _require_known_caches(config)
        fix_model_layers(model, model_config)
        separate_indexer_projections(model)
        recipe.before_reading(model)
        apply_finegrained_tp(model, recipe.regroupings, ranks.engine_peers)
        streamed = LayerSharding(model, recipe.layer_sharding, ranks, device.torch_device)
        matrices = pack_weights.matrices_of(model)
        # The parameters take no memory until they are written. No format has under 4 bits.
        require_memory_for_weights(_least_peak(model, matrices, 4 if format else bits), memory)
        require_room_for_floats = partial(
            require_memory_for_weights, _least_peak(model, matrices, None), host_memory
        )

        placement, own_loader = CopyTracker(model, matrices), None
        with placement:
            if type(loader) is DefaultModelLoader or recipe.tensors is not None:
                stage = ranks.stage_peers
                own_loader = Loader(recipe, format, placement, stage, require_room_for_floats)
                own_loader.load_weights(model, model_config)
            else:
                require_room_for_floats()
                load_with(loader, model, recipe, placement, ranks)
        if format:
            # No matrix has been read yet, but now the format of each is known.
            require_memory_for_weights(_quantized_peak(model, matrices, placement), memory)
        recipe.before_packing(model, placement)
        pack_weights.pack_by_head(model, placement, config, device, ranks)
        replace_indexers(model, config, ranks)
        with placement:
            process_weights_after_loading(model, model_config, _HOST)
        replace_torch_norms_and_gelus(model)
    pack_weights.pack_matrices(model, placement, device, bits, streamed)
    if recipe.hashes:
        recipe.hashes.finish()
    if own_loader:
        own_loader.close()
    return model, own_loader.checkpoint if own_loader and format else None


def model_weights(model: nn.Module) -> list[Tensor]:
    """Each once."""
    holders = {
        x for module in model.modules() for x in (module, getattr(module, "quant_method", None))
    }
    weights = (each.weights for each in holders if isinstance(each, pack_weights.Packed))
    packed = (part for own in weights for weight in own for part in weight)
    return list({x.data_ptr(): x for x in (*model.parameters(), *packed) if x.numel()}.values())


def weight_bytes(model: nn.Module) -> int:
    return sum(each.nbytes for each in model_weights(model))


def _least_peak(model: nn.Module, matrices: list[nn.Parameter], bits: int | None) -> int:
    """The memory that loading takes, if the matrices are packed into `bits`."""
    if not bits:
        # Those of a Cell are on the card already, and would have failed there.
        return sum(each.nbytes for each in model_weights(model) if each.is_cpu)
    saved = sum(each.nbytes - each.numel() * bits // 8 for each in matrices)
    # On its way, a matrix or stack has a byte for each code: as pieces, joined, and stacked.
    return weight_bytes(model) - saved + 3 * max(each.numel() for each in matrices)


def _quantized_peak(model: nn.Module, matrices: list[nn.Parameter], placement: CopyTracker) -> int:
    """The memory that loading a quantized checkpoint takes, once `placement` has seen all of it."""
    saved = {each: each.nbytes - placement.packed_bytes(each) for each in matrices}
    largest = max((each.numel() for each in matrices if saved[each]), default=0)
    return weight_bytes(model) - sum(saved.values()) + 3 * largest


def _create(loader: BaseModelLoader, recipe: LoadHooks, device: Device, ranks: Ranks) -> nn.Module:
    if is_mindspore(recipe.model_config):
        from vllm_piton.plugin.models.mindspore.model import MindSporeModel

        return MindSporeModel(recipe.config, device, ranks.tp_group)
    return loader.create_model(recipe.config, recipe.model_config, recipe.prefix)
