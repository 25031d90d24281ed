"""Packs a loaded model's weights into the device's layouts, and installs their quant methods.

Layers are converted by instance, since vLLM replaces layers by exact class name and so misses
subclasses.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm import tqdm
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_piton.devices.interface.device import Device
from vllm_piton.devices.interface.profile import DeviceProfile
from vllm_piton.devices.interface.weights import DeviceWeights, WeightRole, WeightUsage
from vllm_piton.errors import StartupError
from vllm_piton.ops.weight import PackedPart, PackedWeight
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.attention.dsa import PitonDSAAttention
from vllm_piton.plugin.attention.mla import LinearByHead, PitonMLAAttention
from vllm_piton.plugin.layers.basic import PackedLinearMethod, is_sharded_vocab_layer
from vllm_piton.plugin.layers.layer_sharding import LayerSharding
from vllm_piton.plugin.layers.moe import MoERunner, PackedMoEMethod
from vllm_piton.plugin.loader.copy_tracker import CopyTracker
from vllm_piton.plugin.loader.merge_shards import MergedShards
from vllm_piton.quant.matrix import map_output_channels
from vllm_piton.quant.online import Quantizer, WeightSite

# The objects whose `weights` attribute holds packed weights.
Packed = PackedLinearMethod | PackedMoEMethod | PitonMLAAttention | PitonDSAAttention | LinearByHead
# MoE routers stay in float: they are small, and quantizing them changes which experts run.
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
# The format of a float embedding. It stays a plain table, which models may read themselves.
_TABLE = "table"


def matrices_of(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that will be packed: of linear layers, embeddings and experts."""
    return [
        *_linear_weights(model),
        *(stack for layer in _moe_layers(model) for stack in _expert_weights(layer)),
    ]


def gemm_matrices_of(model: nn.Module) -> list[nn.Parameter]:
    """Return `matrices_of(model)` without the embeddings that no GEMM reads."""
    lookups = {
        x for x, layers in _linear_weights(model).items() if not _is_gemm_weight(model, layers)
    }
    return [x for x in matrices_of(model) if x not in lookups]


def pack_by_head(
    model: nn.Module, tracker: CopyTracker, config: VllmConfig, device: Device, ranks: Ranks
) -> None:
    """Pack the per-head weights, and replace vLLM's MLA layers with Piton's MLA or DSA layers.

    This must precede vLLM's post-load processing, which would keep a second copy of `kv_b_proj`.
    """
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if not isinstance(layer, MLAAttention | LinearByHead):
                continue
            weight: Any = (
                layer.kv_b_proj.weight if isinstance(layer, MLAAttention) else layer.weight
            )
            matrix = MergedShards(tracker, weight).as_float()
            if isinstance(layer, LinearByHead):
                layer.pack(matrix, device)
            elif layer.attn_backend.is_sparse():
                setattr(parent, name, PitonDSAAttention(layer, matrix, config, device, ranks))
            else:
                setattr(parent, name, PitonMLAAttention(layer, matrix, device, ranks.dcp_tp_peers))
            _release(weight)


class PackJob(NamedTuple):
    """The packing of one weight: a linear layer's, an embedding's, or a MoE layer's two stacks."""

    parameters: Sequence[nn.Parameter]
    usage: WeightUsage
    # Whatever else the packed bytes depend on, beside the device and the parameters' values.
    options: object
    # Reads, merges, quantizes and packs the parameters.
    pack: Callable[[], Sequence[PackedPart]]
    # Gives the packed parts to the layers, and frees the float parameters.
    install: Callable[[Sequence[PackedPart]], None]


def pack_with_progress(
    jobs: Sequence[PackJob], device: Device, config: VllmConfig
) -> Iterator[tuple[PackJob, Sequence[PackedPart]]]:
    """Run each job on all cores, and yield its result. The first rank shows a progress bar."""
    sizes = [sum(x.numel() for x in job.parameters) for job in jobs]
    is_first_rank = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    with tqdm(
        total=sum(sizes),
        desc="Packing weights",
        unit="weights",
        unit_scale=True,
        mininterval=2,
        # A line for each update, like vLLM's bar, since the logs of several processes mix.
        bar_format="{desc}: {percentage:3.0f}% | {n_fmt}/{total_fmt} [{elapsed}<{remaining}]\n",
        disable=not (jobs and config.load_config.use_tqdm_on_load and is_first_rank),
    ) as bar:
        for job, size in zip(jobs, sizes, strict=True):
            yield job, device.on_all_cores(job.pack)
            bar.update(size)


@dataclass(frozen=True)
class ModelPacker:
    """Makes the jobs that pack a model. `online_method` is a value of `--quantization`, or None."""

    model: nn.Module
    tracker: CopyTracker
    device: Device
    online_method: str | None
    layer_sharding: LayerSharding
    num_layers: int

    def jobs(self) -> list[PackJob]:
        """Return a job for every linear, embedding and MoE weight."""
        weights = _linear_weights(self.model).items()
        linear = [self._linear_job(weight, layers) for weight, layers in weights if weight.numel()]
        return [*linear, *map(self._moe_job, _moe_layers(self.model))]

    def finish(self) -> None:
        """Complete the model, once every job's weights are installed."""
        self.layer_sharding.allocate()
        for runner in (x for x in self.model.modules() if isinstance(x, MoERunner)):
            if isinstance(router := getattr(runner.gate, "quant_method", None), PackedLinearMethod):
                # In 16 bits, close router logits would tie.
                router.out_dtype = torch.float32

    def _linear_job(self, weight: nn.Parameter, layers: list[Any]) -> PackJob:
        role, in_features = _role_of(self.model, layers), weight.shape[1]
        usage = WeightUsage(weight.dtype, role, layers[0] in self.layer_sharding)
        is_lookup = role is WeightRole.EMBEDDING and not is_sharded_vocab_layer(layers[0])
        is_lm_head = any(isinstance(layer, VocabParallelEmbedding) for layer in layers)
        site = self._site_of(layers[0], usage, is_lm_head)

        def pack() -> list[PackedPart]:
            quantize = self._quantizer(role, site)
            matrices = MergedShards(self.tracker, weight, quantize).as_matrices()
            if is_lookup and isinstance(matrices[0], torch.Tensor):
                parts = [PackedPart(PackedWeight(_TABLE, weight.data), len(weight))]
            else:
                pack_part = partial(self.device.weights.pack, usage=usage)
                parts = [PackedPart(pack_part(x), x.shape[0]) for x in matrices]
            _release(weight)
            return parts

        def install(parts: Sequence[PackedPart]) -> None:
            if parts[0].weight.format == _TABLE:
                weight.data = parts[0].weight.data
                return
            method = PackedLinearMethod(parts, in_features, usage.dtype)
            for layer in layers:
                layer.quant_method = method
            if usage.movable:
                self.layer_sharding.add_weights(layers[0], method.weights)
            _release(weight)

        return PackJob([weight], usage, (self.online_method, is_lookup, site), pack, install)

    def _moe_job(self, layer: Any) -> PackJob:
        method, stacks = PackedMoEMethod(layer), _expert_weights(layer)
        is_movable = layer.moe_config.moe_parallel_config.enable_eplb
        usage = WeightUsage(layer.params_dtype, WeightRole.EXPERTS, is_movable)
        site = self._site_of(layer, usage, is_lm_head=False)

        def pack() -> list[PackedPart]:
            quantize = self._quantizer(WeightRole.EXPERTS, site)
            gate_up, down = (
                MergedShards(self.tracker, x, quantize).as_expert_stack(layer.layer_name)
                for x in stacks
            )
            parts = [
                PackedPart(self.device.weights.pack(x, usage), x.shape[1])
                for x in (map_output_channels(gate_up, method.gate_then_up), down)
            ]
            _release(*stacks)
            return parts

        def install(parts: Sequence[PackedPart]) -> None:
            method.weights = [part.weight for part in parts]
            # vLLM's method is an `nn.Module`, which torch lets only another module replace.
            del layer.quant_method
            layer.quant_method = method
            _release(*stacks)

        return PackJob(
            stacks, usage, (self.online_method, method.is_interleaved, site), pack, install
        )

    def _site_of(self, layer: nn.Module, usage: WeightUsage, is_lm_head: bool) -> WeightSite:
        # Layer sharding needs all layers in one format.
        num_layers = 0 if usage.movable and usage.role is WeightRole.LINEAR else self.num_layers
        return WeightSite(self._names[layer], num_layers, is_lm_head)

    @cached_property
    def _names(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self.model.named_modules()}

    def _quantizer(self, role: WeightRole, site: WeightSite) -> Quantizer | None:
        return online_quantizer(self.device.weights, self.online_method, role, site)


def online_quantizer(
    device: DeviceWeights | DeviceProfile, method: str | None, role: WeightRole, site: WeightSite
) -> Quantizer | None:
    """Return the quantizer of one weight for a value of `--quantization`, or None for none."""
    if method is None or role in (WeightRole.MOE_ROUTER, WeightRole.EMBEDDING):
        return None
    return None if site.is_lm_head and method == "fp8" else device.quantizer(method, role, site)


def _release(*parameters: nn.Parameter) -> None:
    """Empty parameters, so that code that still reads one gets a shape error, not wrong values."""
    for parameter in parameters:
        parameter.data = parameter.new_empty(0)


def _is_gemm_weight(model: nn.Module, layers: list[Any]) -> bool:
    """Return whether a GEMM reads the weight that `layers` share, on this or the last PP stage.

    A model without an `lm_head` computes its logits with its embedding.
    """
    if any(isinstance(x, LinearBase | ParallelLMHead) for x in layers):
        return True
    if getattr(model, "is_pooling_model", False):
        return False
    if isinstance(getattr(model, "lm_head", None), PPMissingLayer):
        is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    else:
        is_tied = not any(isinstance(module, ParallelLMHead) for module in model.modules())
    return is_tied and any(isinstance(x, VocabParallelEmbedding) for x in layers)


def _role_of(model: nn.Module, layers: list[Any]) -> WeightRole:
    if any(not isinstance(layer, LinearBase | ParallelLMHead) for layer in layers):
        return WeightRole.TIED_EMBEDDING if _is_gemm_weight(model, layers) else WeightRole.EMBEDDING
    is_router = getattr(layers[0], "prefix", "").rpartition(".")[2] in _ROUTER_NAMES
    return WeightRole.MOE_ROUTER if is_router else WeightRole.LINEAR


def _moe_layers(model: nn.Module) -> list[RoutedExperts]:
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def _expert_weights(layer: Any) -> tuple[nn.Parameter, nn.Parameter]:
    return layer.w13_weight, layer.w2_weight


def _linear_weights(model: nn.Module) -> dict[nn.Parameter, list[Any]]:
    """Return the linear and embedding weights to pack, each with the layers that share it."""
    users: dict[nn.Parameter, list[Any]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            users[parameter].append(module)

    packed = {
        parameter: modules
        for parameter, modules in users.items()
        if all(_uses_quant_method(x, parameter) for x in modules)
    }
    if any(is_sharded_vocab_layer(x) and x.weight not in packed for x in model.modules()):
        raise StartupError(
            "Piton cannot shard this model's embedding across TP ranks. Set "
            "--tensor-parallel-size 1, and use --pipeline-parallel-size instead."
        )
    return packed


def _uses_quant_method(module: nn.Module, parameter: nn.Parameter) -> bool:
    return (
        isinstance(module, LinearBase | VocabParallelEmbedding)
        and type(module.quant_method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
        and module.weight is parameter
        and parameter.dim() == 2
    )
