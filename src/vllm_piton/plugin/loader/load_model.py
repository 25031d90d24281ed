"""Loads one model, in phases: build, read the checkpoint, validate, pack, move to the device.

The model is built on the host, as if it were in float, with parameters that take no memory until
they are written. Reading only records where each matrix goes (see `copy_tracker.py`). Packing then
reads, merges and packs one matrix at a time, so loading never holds the model twice.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, PrefillPrefixLMAttention
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader, get_model_loader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import MemoryInfo, require_memory_for_weights
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.attention.complete_specs import complete_layer_specs
from vllm_piton.plugin.attention.custom_caches import CustomCache
from vllm_piton.plugin.attention.dsa import replace_indexers, separate_indexer_projections
from vllm_piton.plugin.attention.kv_cache import kv_cache_layers
from vllm_piton.plugin.attention.kv_layer import KVCacheLayer
from vllm_piton.plugin.compat.model_fixes import fix_model_layers
from vllm_piton.plugin.config.features import has_ssm_layers
from vllm_piton.plugin.config.mindspore_registry import is_mindspore
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.config.quantization import (
    online_quant_bits,
    online_quant_method,
    quant_format_of,
)
from vllm_piton.plugin.layers.basic import replace_torch_norms_and_gelus
from vllm_piton.plugin.layers.finegrained_tp import apply_finegrained_tp
from vllm_piton.plugin.layers.layer_sharding import LayerSharding
from vllm_piton.plugin.loader import pack_weights
from vllm_piton.plugin.loader.checkpoint_loader import CheckpointLoader
from vllm_piton.plugin.loader.copy_tracker import CopyTracker
from vllm_piton.plugin.loader.load_hooks import LoadHooks
from vllm_piton.plugin.loader.other_loaders import load_with
from vllm_piton.plugin.loader.out_of_memory import explaining_out_of_memory
from vllm_piton.plugin.loader.token_classifier import load_classifier_from_tokens
from vllm_piton.plugin.loader.validate import (
    LoadReport,
    require_parameters_written,
    require_tensors_fully_used,
)
from vllm_piton.plugin.loader.weight_cache.cache import WeightSource
from vllm_piton.plugin.loader.weight_cache.entry import Contents
from vllm_piton.plugin.loader.weight_cache.source import weight_source
from vllm_piton.plugin.loader.weight_memory import min_peak_bytes, quantized_peak_bytes
from vllm_piton.plugin.lora.targets import (
    LoadedTensor,
    LoRATargets,
    find_lora_targets,
    vocab_shapes,
)
from vllm_piton.quant.checkpoint import Checkpoint
from vllm_piton.quant.file_versions import FileVersions
from vllm_piton.quant.format import CheckpointFormat

_HOST = torch.device("cpu")


class LoadedModel(NamedTuple):
    """The result of `load_model`."""

    model: nn.Module
    # The checkpoint's files, as they were when they were read.
    files: FileVersions
    # None without `--enable-lora`.
    lora_targets: LoRATargets | None
    # What names the weights in the weight cache. None if they do not use it.
    source: WeightSource | None


class _BuiltModel(NamedTuple):
    """A model as it was built, before any weight is read, and the settings for loading it."""

    model: nn.Module
    vllm_loader: BaseModelLoader
    # The parameters that will be packed.
    matrices: list[nn.Parameter]
    layer_sharding: LayerSharding
    # The checkpoint's quantization format, and the method of online quantization.
    format: CheckpointFormat | None
    online_method: str | None
    # Whether the quantized weights go from the files to their packed form with no copy.
    in_place: bool
    # What was available before the build, since even unwritten parameters take address space.
    memory: MemoryInfo
    host_memory: MemoryInfo


class _ReadResult(NamedTuple):
    """Where the checkpoint's tensors go in the model. No matrix has been read yet."""

    tracker: CopyTracker
    checkpoint: Checkpoint
    files: FileVersions
    # None for a `--load-format` with a loader class of its own, whose load is not validated.
    report: LoadReport | None


@torch.no_grad()
def load_model(hooks: LoadHooks, device: Device, ranks: Ranks) -> LoadedModel:
    """Load this rank's shard of a model onto `device`. All ranks of a PP stage call it together."""
    config, earlier = hooks.config, set(kv_cache_layers(hooks.config))
    if has_ssm_layers(hooks.model_config):
        # Imported only if needed, since vLLM's SSM layers take seconds to import.
        import_module("vllm_piton.plugin.attention.ssm")
    with explaining_out_of_memory(device):
        with _building_on_host(config), set_current_vllm_config(config):
            with set_default_torch_dtype(dtype_of(config)):
                built = _build(hooks, device, ranks)
                read = _read_checkpoint(built, hooks, ranks)
                _validate(built, read, hooks, ranks)
                if hooks.hashes and read.report:
                    hooks.hashes.assign(read.report.used_tensors)
                lora_targets = _lora_targets(built.model, read.tracker, config)
                _post_process(built.model, read.tracker, hooks, device, ranks)
            source = _merge_and_pack(built, read, hooks, device)
        _set_kv_cache_specs(built, read.checkpoint, earlier, hooks, device, ranks)
        read.checkpoint.reader.close()
        _move_to_device(built.model, device.torch_device)
    return LoadedModel(built.model.eval().requires_grad_(False), read.files, lora_targets, source)


def _build(hooks: LoadHooks, device: Device, ranks: Ranks) -> _BuiltModel:
    """Build the model without weights, and refuse one that cannot fit in any format."""
    config, model_config = hooks.config, hooks.model_config
    loader = get_model_loader(config.load_config)
    format, bits = quant_format_of(model_config), online_quant_bits(model_config)
    memory = device.memory.info()
    host_memory = Host().memory() if memory.dedicated else memory
    model = _create_model(loader, hooks, device, ranks)
    refuse_unsupported_layers(config)
    fix_model_layers(model, model_config)
    load_classifier_from_tokens(model, model_config)
    separate_indexer_projections(model)
    hooks.before_reading(model)
    apply_finegrained_tp(model, hooks.finegrained_tp, ranks.engine_peers)
    layer_sharding = LayerSharding(model, hooks.layer_sharding, ranks, device.torch_device)
    matrices = pack_weights.matrices_of(model)
    # No format has fewer than 4 bits.
    quantized = matrices if format else pack_weights.gemm_matrices_of(model)
    in_place = bool(format and format.leaves_weights_unread and device.weights.packs_unread_weights)
    peak = min_peak_bytes(model, quantized, 4 if format else bits, in_place)
    require_memory_for_weights(peak, memory)
    method = online_quant_method(model_config)
    return _BuiltModel(
        model, loader, matrices, layer_sharding, format, method, in_place, memory, host_memory
    )


def _read_checkpoint(built: _BuiltModel, hooks: LoadHooks, ranks: Ranks) -> _ReadResult:
    """Run the model's `load_weights` under a `CopyTracker`."""
    model = built.model
    float_bytes = min_peak_bytes(model, built.matrices, None)
    require_memory_for_floats = partial(require_memory_for_weights, float_bytes, built.host_memory)
    kept_shapes = vocab_shapes(model) if hooks.config.lora_config else ()
    tracker = CopyTracker(model, built.matrices, kept_shapes)
    with tracker:
        if type(built.vllm_loader) is DefaultModelLoader or hooks.tensors is not None:
            loader = CheckpointLoader(hooks, built.format, tracker, require_memory_for_floats)
            return _ReadResult(tracker, *loader.read_into(model))
        require_memory_for_floats()
        files = load_with(built.vllm_loader, model, hooks, tracker, ranks)
        return _ReadResult(tracker, Checkpoint([]), files, None)


def _validate(built: _BuiltModel, read: _ReadResult, hooks: LoadHooks, ranks: Ranks) -> None:
    """Refuse a checkpoint that does not match the model, or that will not fit once it is packed."""
    if report := read.report:
        optional = hooks.optional_parameters(built.model, read.tracker)
        require_parameters_written(report, read.tracker, optional)
        require_tensors_fully_used(report, read.tracker, ranks.stage_peers)
    if built.format:
        peak = quantized_peak_bytes(built.model, built.matrices, read.tracker, built.in_place)
        require_memory_for_weights(peak, built.memory)


def _lora_targets(model: nn.Module, tracker: CopyTracker, config: VllmConfig) -> LoRATargets | None:
    loaded = (
        LoadedTensor(
            x.name, tuple(x.shape), x.destinations, x.whole_matrix if x.decode else x.reread
        )
        for x in tracker.sources.values()
    )
    return find_lora_targets(model, loaded, config) if config.lora_config else None


def _post_process(
    model: nn.Module, tracker: CopyTracker, hooks: LoadHooks, device: Device, ranks: Ranks
) -> None:
    """Put Piton's MLA, DSA and norm layers in place, and run vLLM's post-load processing."""
    hooks.before_packing(model, tracker)
    device.on_all_cores(
        partial(pack_weights.pack_by_head, model, tracker, hooks.config, device, ranks)
    )
    replace_indexers(model, hooks.config, ranks)
    with tracker:
        process_weights_after_loading(model, hooks.model_config, _HOST)
    replace_torch_norms_and_gelus(model)


def _merge_and_pack(
    built: _BuiltModel, read: _ReadResult, hooks: LoadHooks, device: Device
) -> WeightSource | None:
    """Read, merge and pack one matrix at a time, or take them all from the weight cache."""
    num_layers = hooks.model_config.get_total_num_hidden_layers()
    packer = pack_weights.ModelPacker(
        built.model, read.tracker, device, built.online_method, built.layer_sharding, num_layers
    )
    jobs, cache = packer.jobs(), hooks.weight_cache
    # EPLB and layer sharding overwrite the weights that they move.
    cacheable = [job for job in jobs if cache and not job.usage.movable]
    uncached = [job for job in jobs if not cache or job.usage.movable]
    pack = partial(pack_weights.pack_with_progress, device=device, config=hooks.config)
    for job, parts in pack(uncached):
        job.install(parts)

    def pack_all() -> Contents:
        packed = [parts for _, parts in pack(cacheable)]
        # This raises if a file has changed since its digest was taken.
        read.checkpoint.reader.close()
        return packed

    source = None
    if cache and cacheable:
        source = weight_source(hooks, cacheable, read.tracker, read.files)
        for job, parts in zip(cacheable, cache.get_or_pack(source, pack_all), strict=True):
            job.install(parts)
    packer.finish()
    if hooks.hashes:
        hooks.hashes.finish()
    return source


def _set_kv_cache_specs(
    built: _BuiltModel,
    checkpoint: Checkpoint,
    earlier: set[str],
    hooks: LoadHooks,
    device: Device,
    ranks: Ranks,
) -> None:
    """Complete the KV cache specs of this model's layers. `earlier` names those of other models."""
    layers = {name: x for name, x in kv_cache_layers(hooks.config).items() if name not in earlier}
    model_config, quantized = hooks.model_config, checkpoint if built.format else None
    complete_layer_specs(built.model, layers, hooks.config, model_config, quantized, device, ranks)
    paged = {name: x for name, x in layers.items() if not isinstance(x, CustomCache)}
    _check_sliding_windows(model_config, paged)


@contextmanager
def _building_on_host(config: VllmConfig) -> Iterator[None]:
    """Make the config name the CPU, since some models create parameters on the device it names."""
    device, config.device_config.device = config.device_config.device, _HOST
    try:
        yield
    finally:
        config.device_config.device = device


def refuse_unsupported_layers(config: VllmConfig) -> None:
    """Raise `StartupError` if a built model has a kind of attention layer without a kernel."""
    for layer in config.compilation_config.static_forward_context.values():
        # A model's code may choose a GPU's backend without asking the platform.
        is_foreign = isinstance(layer, Attention) and not isinstance(layer.impl, KVCacheLayer)
        if is_foreign or isinstance(layer, MambaBase | PrefillPrefixLMAttention):
            name = type(layer.impl if is_foreign else layer).__name__
            raise StartupError(
                f"Piton does not support the layer {name} yet. Choose another model."
            )


def _check_sliding_windows(model: ModelConfig, layers: dict[str, Any]) -> None:
    """Refuse a vLLM model that gives every layer one sliding window, against its `layer_types`."""
    layer_types = getattr(model.hf_text_config, "layer_types", None) or ()
    is_mixed = set(layer_types) == {"sliding_attention", "full_attention"}
    is_vllm_target = model.runner_type != "draft" and not is_mindspore(model)
    if not (is_mixed and is_vllm_target and model.get_sliding_window()):
        return
    for name, layer in layers.items():
        is_sliding = layer_types[extract_layer_index(name)] == "sliding_attention"
        if bool(layer.impl.spec.sliding_window) != is_sliding:
            raise StartupError(
                f"vLLM's code for this model does not follow its layer_types at {name}, and would "
                "give wrong text. Pass --model-impl transformers."
            )


def _move_to_device(model: nn.Module, device: torch.device) -> None:
    """Move all unpacked tensors, including plain attributes of layers and of their helpers."""

    @cache
    def moved(tensor: Tensor) -> Tensor:
        copy = tensor.data.to(device)
        return nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy

    for module in model.modules() if device != _HOST else ():
        holders = [
            module,
            *(getattr(module, name, None) for name in ("impl", "quant_method", "router")),
        ]
        attributes = (getattr(holder, "__dict__", {}) for holder in holders)
        tables: list[dict[str, Any]] = [module._parameters, module._buffers, *attributes]
        for table in tables:
            for name, value in table.items():
                if isinstance(value, Tensor) and value.is_cpu:
                    table[name] = moved(value)
                elif type(value) is list and all(isinstance(x, Tensor) and x.is_cpu for x in value):
                    value[:] = map(moved, value)


def _create_model(
    loader: BaseModelLoader, hooks: LoadHooks, device: Device, ranks: Ranks
) -> nn.Module:
    if is_mindspore(hooks.model_config):
        from vllm_piton.plugin.models.mindspore.model import MindSporeModel

        return MindSporeModel(hooks.config, device, ranks.tp_group)
    return loader.create_model(hooks.config, hooks.model_config, hooks.prefix)
