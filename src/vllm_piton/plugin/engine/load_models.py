"""Loads the models that a rank runs: its shard of the target, and of any speculative drafter."""

from collections.abc import Iterable
from contextlib import nullcontext
from inspect import signature
from typing import NamedTuple

from torch import Tensor, nn
from vllm.config import VllmConfig

from vllm_piton.attention_metadata.per_token import token_type_builder
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import total_step_bytes
from vllm_piton.parallel.context.rank import ContextParallel
from vllm_piton.parallel.finegrained_tp import build_finegrained_tp
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.pipeline import PipelineLink
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.attention.context_parallel import context_parallel_of
from vllm_piton.plugin.attention.custom_caches import SSMCache
from vllm_piton.plugin.attention.kv_cache import kv_cache_layers
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.forward.forward import buffer_limits_of
from vllm_piton.plugin.forward.model_call import TargetCall, is_pooling
from vllm_piton.plugin.forward.parallel_setup import ParallelSetup, set_up_parallelism
from vllm_piton.plugin.forward.probe import probe_model, probing_input_embeddings
from vllm_piton.plugin.forward.rank_model import RankModel
from vllm_piton.plugin.forward.routed_experts import RoutedExpertsRecorder
from vllm_piton.plugin.forward.step_memory import step_memory
from vllm_piton.plugin.kv_connector.config import uses_kv_transfer
from vllm_piton.plugin.kv_connector.fingerprint import describe_config
from vllm_piton.plugin.loader import load_model
from vllm_piton.plugin.loader.load_hooks import LoadHooks
from vllm_piton.plugin.loader.weight_cache.cache import WeightCache, WeightSource
from vllm_piton.plugin.loader.weight_cache.location import cache_folder
from vllm_piton.plugin.loader.weight_hash import TensorHashes, fingerprint
from vllm_piton.plugin.loader.weight_memory import model_weights
from vllm_piton.plugin.lora.other_layers import SlotShape
from vllm_piton.plugin.lora.slots import LoRASlots
from vllm_piton.plugin.lora.targets import LoRATargets
from vllm_piton.plugin.multimodal.encoder import MultimodalEncoder
from vllm_piton.plugin.multimodal.setup import (
    add_input_embeddings,
    add_mrope_positions,
    encoder_bytes,
)
from vllm_piton.plugin.spec_decode.aux_hidden_states import setup_aux_hidden_states
from vllm_piton.plugin.spec_decode.draft_call import DraftCall, drafter_context_parallel
from vllm_piton.plugin.spec_decode.load_drafter import config_for_drafter, load_drafter
from vllm_piton.quant.file_versions import FileVersions
from vllm_piton.settings import parse_settings


class LoadedModels(NamedTuple):
    """This rank's share of the target model and of any drafter, ready for the model runner."""

    target: RankModel
    # Only the last PP stage has a drafter.
    drafter: RankModel | None
    lora_targets: LoRATargets | None
    lora_slots: LoRASlots | None
    encoder: MultimodalEncoder | None
    # What P/D servers compare: the configs and the weight hashes. None without a KV connector.
    fingerprint: str | None
    # The files of the target's checkpoint. None if a caller supplied the tensors.
    checkpoint_files: FileVersions | None
    # None without `--enable-return-routed-experts`.
    routed_experts: RoutedExpertsRecorder | None
    # None if no weight comes from the weight cache.
    weight_cache: WeightCache | None
    weight_source: WeightSource | None

    @property
    def parts(self) -> list[RankModel]:
        """The target, followed by the drafter if this rank has one."""
        return [part for part in (self.target, self.drafter) if part]

    def weights(self) -> list[Tensor]:
        """Return every weight tensor on this rank once, the LoRA slots included."""
        base = model_weights(nn.ModuleList(part.model for part in self.parts))
        return [*base, *(self.lora_slots.weights if self.lora_slots else ())]

    def worst_step_bytes(self, device: Device) -> int:
        """Return the activation and scratch memory to reserve for the largest step."""
        steps = total_step_bytes(step_memory(part, device) for part in self.parts)
        encoder = encoder_bytes(self.target.config, self.target.model) if self.encoder else 0
        untracked = getattr(self.target.model, "untracked_step_bytes", 0)
        return steps + encoder + untracked + device.scratch_bytes


def load_models(
    config: VllmConfig,
    device: Device,
    ranks: Ranks,
    tensors: Iterable[tuple[str, Tensor]] | None = None,
    failing_together: Peers = Peers(),  # noqa: B008  # It is frozen.
    is_reload: bool = False,
) -> LoadedModels:
    """Load the target and any drafter, and set up their parallelism and inputs. A collective call.

    `tensors` replace the target's checkpoint files. If the target fails to load on one rank of
    `failing_together`, all of those ranks raise. A reload does not use the weight cache, since a
    trainer's weights are loaded only once.
    """
    weight_cache = None if is_reload else _weight_cache_of(config, device)
    draft_config = config_for_drafter(config)
    loaded, draft_model, model_fingerprint = _load_weights(
        config, draft_config, device, ranks, tensors, failing_together, weight_cache
    )
    PipelineLink(ranks.pp_group).open(device.torch_device)

    model, context_parallel = loaded.model, context_parallel_of(config, device, ranks)
    parallel = set_up_parallelism(config, device, ranks, model, context_parallel)
    limits = buffer_limits_of(config, device, parallel)
    aux_hidden_states = setup_aux_hidden_states(config, ranks, model, draft_model)
    call = TargetCall(config, model, parallel, limits, aux_hidden_states)
    lora_slots, encoder = _add_extra_inputs(call, config, loaded, device, parallel, limits)
    if config.aux_output_config.enabled:
        call.routed_experts = RoutedExpertsRecorder(config.model_config, model, limits)
    probe_model(config, model, call, parallel.modes[0], device)
    target, drafter = RankModel(config, model, parallel, call), None
    if draft_config and draft_model:
        drafter = _set_up_drafter(
            config, draft_config, draft_model, context_parallel, device, ranks
        )
    files = loaded.files if tensors is None else None
    return LoadedModels(
        target,
        drafter,
        loaded.lora_targets,
        lora_slots,
        encoder,
        model_fingerprint,
        files,
        call.routed_experts,
        weight_cache,
        loaded.source,
    )


def _weight_cache_of(config: VllmConfig, device: Device) -> WeightCache | None:
    max_bytes = int(parse_settings(config.additional_config).weight_cache_gib * 2**30)
    if not (max_bytes and device.weights.files) or config.load_config.load_format == "dummy":
        return None
    # Sleep mode frees the weights' pages, and writes them again on waking.
    may_share = not config.model_config.enable_sleep_mode
    return WeightCache(cache_folder(), max_bytes, device.weights.files, may_share)


def _load_weights(
    config: VllmConfig,
    draft_config: VllmConfig | None,
    device: Device,
    ranks: Ranks,
    tensors: Iterable[tuple[str, Tensor]] | None,
    failing_together: Peers,
    weight_cache: WeightCache | None,
) -> tuple[load_model.LoadedModel, nn.Module | None, str | None]:
    """Return the target, this rank's draft model if any, and their fingerprint if P/D needs it."""
    settings = parse_settings(config.additional_config)
    finegrained_tp, layer_sharding = build_finegrained_tp(ranks, settings), settings.layer_sharding
    hooks = LoadHooks(config, config.model_config, finegrained_tp, layer_sharding or ())
    hooks.tensors, hooks.weight_cache = tensors, weight_cache
    spec_config = config.speculative_config if draft_config else None
    description = draft_description = None
    if uses_kv_transfer(config):
        hooks.hashes = TensorHashes(ranks.stage_peers)
        description = describe_config(config.model_config)
        draft_description = spec_config and describe_config(spec_config.draft_model_config)
    loaded = failing_together.all_or_none(lambda: load_model.load_model(hooks, device, ranks))
    draft_model = draft_hashes = None
    if draft_config and ranks.is_last_stage:
        draft_hashes = TensorHashes(ranks.stage_peers) if description else None
        draft_model = load_drafter(draft_config, hooks, loaded.model, device, ranks, draft_hashes)
    if description:
        description += f", weights {fingerprint(hooks.hashes, ranks.world_peers)}"
        if spec_config:
            description += f", with the {spec_config.method} drafter {draft_description}"
            description += f", weights {fingerprint(draft_hashes, ranks.world_peers)}"
    return loaded, draft_model, description


def _set_up_drafter(
    config: VllmConfig,
    draft_config: VllmConfig,
    model: nn.Module,
    target_context_parallel: ContextParallel,
    device: Device,
    ranks: Ranks,
) -> RankModel:
    if any(isinstance(x, SSMCache) and x.spec.is_draft for x in kv_cache_layers(config).values()):
        raise StartupError(
            "Piton cannot draft with a state-space model yet. Choose another drafter."
        )
    context_parallel = drafter_context_parallel(config, model, target_context_parallel)
    parallel = set_up_parallelism(draft_config, device, ranks, model, context_parallel)
    limits = buffer_limits_of(draft_config, device, parallel)
    call = DraftCall(draft_config, model, context_parallel.pcp_group, limits)
    probe_model(draft_config, model, call, parallel.modes[0], device)
    return RankModel(draft_config, model, parallel, call)


def _add_extra_inputs(
    call: TargetCall,
    config: VllmConfig,
    loaded: load_model.LoadedModel,
    device: Device,
    parallel: ParallelSetup,
    limits: BufferLimits,
) -> tuple[LoRASlots | None, MultimodalEncoder | None]:
    """Add the inputs that only some models take: LoRA slots, M-RoPE, embeddings, token types."""
    model, slots = loaded.model, None
    if loaded.lora_targets and (lora := config.lora_config):
        shape = SlotShape(lora.max_loras, lora.max_lora_rank, dtype_of(config), limits.device)
        call.logit_input = slots = LoRASlots(
            loaded.lora_targets, shape, limits, call.max_num_logits
        )
        call.add_input(slots, slots.model_kwargs)
    if config.model_config.uses_mrope:
        add_mrope_positions(call, config, limits)
    # A multimodal model takes embeddings with or without the flag.
    is_probed = (
        config.model_config.enable_prompt_embeds
        and not config.model_config.supports_multimodal_inputs
    )
    with (
        probing_input_embeddings(config, model, call, parallel.modes[0], device)
        if is_probed
        else nullcontext()
    ):
        encoder = add_input_embeddings(call, config, model, parallel.ranks, limits, device.copies)
    if "token_type_ids" in signature(model.forward).parameters and is_pooling(config):
        num_types = getattr(config.model_config.hf_config, "type_vocab_size", 2)
        types = token_type_builder(num_types, limits)
        call.add_input(types, lambda token_ids: {"token_type_ids": types.view(token_ids.shape[0])})
    return slots, encoder
