"""Loads what a rank runs: its part of the served model, and of any drafter."""

from collections.abc import Iterable
from inspect import signature
from typing import NamedTuple

from torch import Tensor, nn
from vllm.config import VllmConfig

from vllm_piton.attention_metadata.per_token import token_type_builder
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.parallel.finegrained_tp import build_finegrained_tp
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.pipeline import PipelineLink
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.attention.context_parallel import context_parallel_of
from vllm_piton.plugin.attention.custom_caches import SSMCache
from vllm_piton.plugin.attention.kv_cache import kv_cache_layers
from vllm_piton.plugin.forward.forward import buffer_limits_of, worst_step_bytes
from vllm_piton.plugin.forward.model_call import TargetCall, is_pooling
from vllm_piton.plugin.forward.parallel_setup import set_up_parallelism
from vllm_piton.plugin.forward.probe import probe_model
from vllm_piton.plugin.forward.rank_model import RankModel
from vllm_piton.plugin.kv_connector.config import uses_kv_transfer
from vllm_piton.plugin.kv_connector.fingerprint import describe_config
from vllm_piton.plugin.loader import load_model
from vllm_piton.plugin.loader.load_hooks import LoadHooks
from vllm_piton.plugin.loader.weight_hash import TensorHashes, fingerprint
from vllm_piton.plugin.lora.slots import LoRASlots
from vllm_piton.plugin.lora.targets import LoRATargets
from vllm_piton.plugin.multimodal.encoder import MultimodalEncoder
from vllm_piton.plugin.multimodal.setup import (
    add_mrope_positions,
    add_multimodal_inputs,
    encoder_bytes,
)
from vllm_piton.plugin.spec_decode.aux_hidden_states import setup_aux_hidden_states
from vllm_piton.plugin.spec_decode.draft_call import DraftCall, drafter_context_parallel
from vllm_piton.plugin.spec_decode.load_drafter import config_for_drafter, load_drafter
from vllm_piton.quant.file_versions import FileVersions
from vllm_piton.settings import parse_settings


class LoadedModels(NamedTuple):
    target: RankModel
    # Only the last stage has one.
    drafter: RankModel | None
    lora_targets: LoRATargets | None
    lora_slots: LoRASlots | None
    encoder: MultimodalEncoder | None
    # What P/D servers compare: the configs and the weights' fingerprints. None without a connector.
    fingerprint: str | None
    # The files of the target's checkpoint. None if a caller has given its tensors.
    checkpoint_files: FileVersions | None

    @property
    def parts(self) -> list[RankModel]:
        return [part for part in (self.target, self.drafter) if part]

    def weights(self) -> list[Tensor]:
        own = load_model.model_weights(nn.ModuleList(part.model for part in self.parts))
        return [*own, *(self.lora_slots.weights if self.lora_slots else ())]

    def worst_step_bytes(self, device: Device) -> int:
        steps = (worst_step_bytes(p.config, device, p.call, p.parallel) for p in self.parts)
        images = encoder_bytes(self.target.config, self.target.model) if self.encoder else 0
        unseen = getattr(self.target.model, "untracked_step_bytes", 0)
        return sum(steps) + images + unseen + device.scratch_bytes


def load_models(
    config: VllmConfig,
    device: Device,
    ranks: Ranks,
    tensors: Iterable[tuple[str, Tensor]] | None = None,
    failing_together: Peers = Peers(),  # noqa: B008  # It is frozen.
) -> LoadedModels:
    """`tensors` stand for the target's checkpoint."""
    settings = parse_settings(config.additional_config)
    regroupings = build_finegrained_tp(ranks, settings)
    recipe = LoadHooks(config, config.model_config, regroupings, settings.layer_sharding or ())
    recipe.tensors = tensors
    drafters_config = config_for_drafter(config)
    drafting = config.speculative_config if drafters_config else None
    name = drafters_name = None
    if uses_kv_transfer(config):
        recipe.hashes = TensorHashes(ranks.stage_peers)
        name = describe_config(config.model_config)
        drafters_name = drafting and describe_config(drafting.draft_model_config)
    loaded = failing_together.all_or_none(lambda: load_model.load_model(recipe, device, ranks))
    model = loaded.model
    drafter = drafters_hashes = None
    if drafters_config and ranks.is_last_stage:
        drafters_hashes = TensorHashes(ranks.stage_peers) if name else None
        drafter = load_drafter(drafters_config, recipe, model, device, ranks, drafters_hashes)
    if name:
        name += f", weights {fingerprint(recipe.hashes, ranks.world_peers)}"
        if drafting:
            name += f", with the {drafting.method} drafter {drafters_name}"
            name += f", weights {fingerprint(drafters_hashes, ranks.world_peers)}"
    PipelineLink(ranks.pp_group).open(device.torch_device)

    spread = context_parallel_of(config, device, ranks)
    partition = set_up_parallelism(config, device, ranks, model, spread)
    room, tap = (
        buffer_limits_of(config, device, partition),
        setup_aux_hidden_states(config, ranks, model, drafter),
    )
    own = TargetCall(config, model, partition, room, tap)
    further = _further_inputs(own, config, loaded, ranks, room)
    probe_model(config, model, own, partition.modes[0], device)
    target, files = (
        RankModel(config, model, partition, own),
        loaded.files if tensors is None else None,
    )
    if not (drafters_config and drafter):
        return LoadedModels(target, None, loaded.lora_targets, *further, name, files)
    if any(isinstance(x, SSMCache) and x.spec.is_draft for x in kv_cache_layers(config).values()):
        raise StartupError(
            "Piton cannot draft with a state-space model yet. Choose another drafter."
        )
    spread = drafter_context_parallel(config, drafter, spread)
    partition = set_up_parallelism(drafters_config, device, ranks, drafter, spread)
    room = buffer_limits_of(drafters_config, device, partition)
    stage = DraftCall(drafters_config, drafter, spread.pcp_group, room)
    probe_model(drafters_config, drafter, stage, partition.modes[0], device)
    drafters_part = RankModel(drafters_config, drafter, partition, stage)
    return LoadedModels(target, drafters_part, loaded.lora_targets, *further, name, files)


def _further_inputs(
    stage: TargetCall,
    config: VllmConfig,
    loaded: load_model.LoadedModel,
    ranks: Ranks,
    room: BufferLimits,
) -> tuple[LoRASlots | None, MultimodalEncoder | None]:
    model, slots, encoder = loaded.model, None, None
    if loaded.lora_targets and (limits := config.lora_config):
        stage.add_input(
            slots := LoRASlots(loaded.lora_targets, limits.max_loras, limits.max_lora_rank, room)
        )
    if config.model_config.uses_mrope:
        add_mrope_positions(stage, config, room)
    if config.model_config.supports_multimodal_inputs:
        encoder = add_multimodal_inputs(stage, config, model, ranks, room)
    if "token_type_ids" in signature(model.forward).parameters and is_pooling(config):
        types = token_type_builder(
            getattr(config.model_config.hf_config, "type_vocab_size", 2), room
        )
        stage.add_input(types, lambda token_ids: {"token_type_ids": types.view(token_ids.shape[0])})
    return slots, encoder
