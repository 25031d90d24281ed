"""All that differs between the vLLM releases that Piton runs on. See docs/upgrading.md.

The rest of the plugin is written for the newer one, and asks `VLLM` wherever the older differs.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from vllm import ir
from vllm.config import VllmConfig
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.worker import worker_base

from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat import versions
from vllm_piton.plugin.config.spec_methods import kind_of

# What vLLM is told of one layer's cache: a KVCacheLayerConfig, or in the older release a spec.
Description = Any
Rotary = Callable[[Tensor, Tensor, Tensor, int, Tensor, bool], tuple[Tensor, Tensor]]


class _Newer:
    ir_operators: tuple[str, ...] = "rms_norm", "fused_add_rms_norm", "rotary_embedding"

    def check_arguments(self, arguments: EngineArgs) -> None:
        """Refuses what this release cannot do, before its own checks."""

    def check_configuration(self, config: VllmConfig) -> None:
        """The same, after them."""

    def check_model(self, model: nn.Module, dtype: torch.dtype) -> None:
        """The same, for what only the layers tell."""

    def description_of(self, layer: Any, config: VllmConfig) -> Description:
        return layer.get_kv_cache_config(config)

    def spec_in(self, description: Description) -> Any:
        return description.spec

    def changed(self, description: Description, spec: Any, is_draft: bool) -> Description:
        return replace(description, spec=spec, is_draft=is_draft)

    def described_states(self, spec: Any, config: VllmConfig) -> Description:
        return managers.MambaManager.layer_config(
            spec,
            enable_prefix_caching=config.cache_config.enable_prefix_caching,
            num_speculative_blocks=config.num_speculative_tokens,
        )

    def described_entries(self, window: int, **page: Any) -> Description:
        spec = caches.MLAAttentionSpec(**page)
        if window:
            return managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
        return managers.FullAttentionManager.layer_config(spec)

    def grouped_by_kind(self, layers: Mapping[str, Description]) -> list[Any]:
        kinds: dict[Any, dict[str, Description]] = defaultdict(dict)
        for name, own in layers.items():
            kinds[self._kind_of(own)][name] = own
        return list(map(self._group_of, kinds.values()))

    def _kind_of(self, description: Description) -> Any:
        return description.manager_config, description.spec.block_size

    def _group_of(self, layers: dict[str, Description]) -> Any:
        return caches.KVCacheGroup.from_layers(layers)

    def group(self, group: Any) -> "caches.KVCacheGroup":
        """With the newer release's members."""
        return group

    def plan(self, plan: caches.KVCacheConfig) -> caches.KVCacheConfig:
        own = copy(plan)
        own.kv_cache_groups = list(map(self.group, plan.kv_cache_groups))
        return own

    def register_rotary(self, rotary: Rotary, supports: Callable[..., bool]) -> None:
        ir.ops.rotary_embedding.register_impl("piton", supports_args=supports)(rotary)

    def adopt_rotary(self, layer: nn.Module, forward: Callable[..., Any]) -> None:
        """Gives a plain rotary layer this `forward`, unless `register_rotary` has reached it."""

    def separate_projections(self, model: nn.Module) -> None:
        """Two of an indexer's lie in one piece of memory, where they must be of one format."""
        for indexer in model.modules():
            if hasattr(indexer, "wk_weights_proj") and hasattr(indexer, "weights_proj"):
                weight = indexer.get_parameter("weights_proj.weight")
                weight.data = weight.new_empty(weight.shape)

    def index_projections(self, indexer: Any) -> list[nn.Module]:
        """The first one's result begins with the key, and the last one's ends with the weights."""
        return [indexer.wk, indexer.weights_proj]

    def drafts_from_anchor(self, given: Any) -> bool:
        """Whether a block drafter's first row, which is no mask, gives a draft too."""
        return given.speculator_config.sample_from_anchor

    def down_bias_of(self, experts: Any) -> Tensor | None:
        """Of the ranks whose products are added up, only the first has it."""
        return getattr(experts, "w2_bias", None)

    def masked_tokens(self, config: VllmConfig) -> list[int]:
        return config.model_config.masked_token_ids or []

    def mark_embedding(self, embedding: Tensor, modality: str, placement: Any) -> None:
        import_module("vllm.multimodal.utils").set_mm_embedding_modality(
            embedding, modality, placement
        )

    def as_one_stage(self) -> AbstractContextManager[None]:
        """Within it, a drafter's code takes its rank for the first stage and the last."""
        return parallel_state.single_pp_stage()

    def decoder_with_states(self, model: Any) -> Any:
        return import_module("vllm.model_executor.models.interfaces").get_eagle_decoder(model)

    def names_of_states(self, decoder: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Under which earlier stages, and then this one, pass their inner states on."""
        return decoder.aux_hidden_state_slot_keys()

    def report_drafts(self, scheduled: Any, output: Any, checked: Mapping[str, int]) -> None:
        """Tells the scheduler's metrics how many drafts each request has really had."""
        counts = [checked.get(name, 0) for name in output.req_ids]
        output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = counts

    def real_drafts(self, num_draft_tokens: int, **others: Any) -> int:
        """From the arguments of the scheduler's `make_spec_decoding_stats`."""
        return num_draft_tokens

    def init_ray(self, **options: Any) -> None:
        import_module("vllm.v1.executor.ray_utils").init_ray(**options)

    def rebalanced(self, policy: Any, load: Tensor, now: Tensor, *counts: int) -> Tensor:
        """`counts` are those of groups of experts, of hosts and of ranks."""
        stats = import_module("vllm.distributed.eplb.policy.abstract").EplbStats
        return policy.rebalance_experts(stats(load, now.shape[1], *counts), now)


class _OlderGroup:
    """A KVCacheGroupSpec, which has one spec for all its layers or a table of them."""

    def __init__(self, group: Any) -> None:
        self._spec = spec = group.kv_cache_spec
        each = getattr(spec, "kv_cache_specs", {})
        self.layer_names, self.block_size = group.layer_names, spec.block_size
        self.kv_cache_specs = {name: each.get(name, spec) for name in group.layer_names}
        self.page_size_bytes = sum(own.page_size_bytes for own in self.kv_cache_specs.values())
        self.sliding_window_reach = getattr(
            next(iter(each.values()), spec), "num_retained_tokens", 0
        )

    def max_allocated_blocks_per_request(self, config: VllmConfig) -> int:
        return self._spec.max_memory_usage_bytes(config) // self._spec.page_size_bytes

    def block_table_width(self, config: VllmConfig, tokens: int) -> int:
        return caches.get_block_table_width(
            self._spec.max_num_blocks_per_req(config, tokens),
            self.block_size,
            token_alignment=self._spec.block_table_token_alignment,
        )


def _refuse(feature: str, reason: str) -> None:
    raise StartupError(
        f"Piton cannot run {feature} on vLLM {versions.OLDER}, which {reason}. Run "
        f"`pip install vllm=={versions.NEWER}`."
    )


def _shrinks_shared_experts(layer: Any) -> bool:
    """In float16 the older runner does that, where it should scale the routed ones."""
    is_mixed = type(layer).__name__ == "MoERunner" and layer.shared_experts is not None
    return is_mixed and layer.routed_scaling_factor != 1


def _shrinks_residual(layer: Any) -> bool:
    """These make up for it."""
    names = {each.__name__ for each in type(layer).__mro__}
    if "DeepseekV2DecoderLayer" in names:
        return not layer.use_mha
    return bool(names & {"AXK1DecoderLayer", "OpenPanguDecoderLayer"})


class _Older(_Newer):
    ir_operators = "rms_norm", "fused_add_rms_norm"

    def check_arguments(self, arguments: EngineArgs) -> None:
        if arguments.enable_eplb:
            _refuse("--enable-eplb", "allows it only on its own platforms")
        sizes = arguments.prefill_context_parallel_size, arguments.decode_context_parallel_size
        if min(sizes) > 1 and not arguments.create_model_config().use_mla:
            _refuse("both context-parallel sizes with grouped heads", "has that only for latents")

    def check_configuration(self, config: VllmConfig) -> None:
        kind = kind_of(config)
        if kind and kind.is_learned and config.parallel_config.pipeline_parallel_size > 1:
            _refuse("a learned drafter with --pipeline-parallel-size", "would cut it into stages")
        given: Any = config.speculative_config
        if given and given.method == "dflash":
            own = getattr(given.draft_model_config.hf_config, "dflash_config", None) or {}
            if own.get("sample_from_anchor"):
                _refuse("dflash with sample_from_anchor", "makes no room for such a block")

    def check_model(self, model: nn.Module, dtype: torch.dtype) -> None:
        layers = list(model.modules()) if dtype == torch.float16 else []
        if any(map(_shrinks_shared_experts, layers)) and not any(map(_shrinks_residual, layers)):
            _refuse("this mixture of experts in float16", "would scale its shared experts wrongly")

    def description_of(self, layer: Any, config: VllmConfig) -> Description:
        describe = getattr(layer, "get_kv_cache_spec", None) or layer.get_kv_cache_config
        return describe(config)

    def spec_in(self, description: Description) -> Any:
        return description

    def changed(self, description: Description, spec: Any, is_draft: bool) -> Description:
        return replace(spec, is_draft=is_draft)

    def described_states(self, spec: Any, config: VllmConfig) -> Description:
        mode = "align" if config.cache_config.enable_prefix_caching else "none"
        drafts = config.num_speculative_tokens
        return replace(spec, mamba_cache_mode=mode, num_speculative_blocks=drafts)

    def described_entries(self, window: int, **page: Any) -> Description:
        if window:
            return vars(caches)["SlidingWindowMLASpec"](sliding_window=window, **page)
        return caches.MLAAttentionSpec(**page)

    def _kind_of(self, description: Description) -> Any:
        return getattr(description, "sliding_window", None), description.block_size

    def _group_of(self, layers: dict[str, Description]) -> Any:
        spec = vars(caches)["UniformTypeKVCacheSpecs"].from_specs(layers)
        return vars(caches)["KVCacheGroupSpec"](list(layers), spec)

    def group(self, group: Any) -> Any:
        return _OlderGroup(group)

    def register_rotary(self, rotary: Rotary, supports: Callable[..., bool]) -> None:
        """It has no such operator."""

    def adopt_rotary(self, layer: nn.Module, forward: Callable[..., Any]) -> None:
        plain = import_module("vllm.model_executor.layers.rotary_embedding").RotaryEmbedding
        own = (getattr(type(layer), name, None) for name in ("forward_native", "forward"))
        if tuple(own) == (plain.forward_native, plain.forward):
            vars(layer)["forward"] = partial(forward, layer)

    def index_projections(self, indexer: Any) -> list[nn.Module]:
        return [indexer.wk_weights_proj]

    def drafts_from_anchor(self, given: Any) -> bool:
        stated = given.draft_model_config.hf_config
        return given.method == "dspark" and getattr(stated, "sample_from_anchor", True)

    def down_bias_of(self, experts: Any) -> Tensor | None:
        bias = super().down_bias_of(experts)
        return bias.zero_() if bias is not None and experts.moe_config.tp_rank else bias

    def masked_tokens(self, config: VllmConfig) -> list[int]:
        return []

    def mark_embedding(self, embedding: Tensor, modality: str, placement: Any) -> None:
        import_module("vllm.multimodal.utils").set_mm_embedding_modality(embedding, modality)

    def as_one_stage(self) -> AbstractContextManager[None]:
        return nullcontext()

    def decoder_with_states(self, model: Any) -> Any:
        inner = model.get_language_model() if hasattr(model, "get_language_model") else model
        return getattr(inner, "model", inner)

    def names_of_states(self, decoder: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return (), ()

    def report_drafts(self, scheduled: Any, output: Any, checked: Mapping[str, int]) -> None:
        room = scheduled.scheduled_spec_decode_tokens
        scheduled.num_invalid_spec_tokens = {x: len(room[x]) - checked.get(x, 0) for x in room}

    def real_drafts(self, num_draft_tokens: int, **others: Any) -> int:
        return num_draft_tokens - (others["num_invalid_spec_tokens"] or {}).get(
            others["request_id"], 0
        )

    def init_ray(self, **options: Any) -> None:
        import_module("ray").init(**options)


VLLM = _Older() if versions.release() == versions.OLDER else _Newer()


class WorkerBase(worker_base.WorkerBase):
    def get_kv_cache_spec(self) -> dict[str, Description]:
        """The older release's name."""
        return self.get_kv_cache_layer_configs()
