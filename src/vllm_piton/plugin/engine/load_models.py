"""Loads what a rank runs: its part of the served model, and of any drafter."""

from collections.abc import Iterable
from inspect import signature
from typing import NamedTuple

from torch import Tensor, nn
from vllm.config import VllmConfig

from vllm_piton.attention_metadata.per_token import token_type_feed
from vllm_piton.batch.inputs import Room
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.parallel.finegrained_tp import regroupings_of
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.pipeline import Pipe
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.attention.context_parallel import spread_of
from vllm_piton.plugin.attention.custom_caches import StateCache
from vllm_piton.plugin.attention.kv_cache import attention_layers
from vllm_piton.plugin.forward.forward import room_of, worst_step_bytes
from vllm_piton.plugin.forward.model_call import ModelStage
from vllm_piton.plugin.forward.parallel_plan import partition_of
from vllm_piton.plugin.forward.part import Part
from vllm_piton.plugin.forward.probe import probe_model
from vllm_piton.plugin.kv_connector.config import moves_cache
from vllm_piton.plugin.kv_connector.fingerprint import describe_config
from vllm_piton.plugin.loader import load_model
from vllm_piton.plugin.loader.file_versions import FileVersions
from vllm_piton.plugin.loader.load_hooks import Recipe
from vllm_piton.plugin.loader.weight_hash import TensorHashes, fingerprint
from vllm_piton.plugin.lora.slots import Slots
from vllm_piton.plugin.lora.targets import Sites
from vllm_piton.plugin.multimodal.encoder import Encoder
from vllm_piton.plugin.multimodal.setup import add_axes, add_images, encoder_bytes
from vllm_piton.plugin.spec_decode.aux_hidden_states import tap_of
from vllm_piton.plugin.spec_decode.draft_call import DraftStage, spread_for_drafter
from vllm_piton.plugin.spec_decode.load_drafter import config_for_drafter, load_drafter
from vllm_piton.settings import parse_settings


class Models(NamedTuple):
    target: Part
    # Only the last stage has one.
    drafter: Part | None
    sites: Sites | None
    slots: Slots | None
    encoder: Encoder | None
    # What P/D servers compare: the configs and the weights' fingerprints. None without a connector.
    name: str | None
    # The files of the target's checkpoint. None if a caller has given its tensors.
    files: FileVersions | None

    @property
    def parts(self) -> list[Part]:
        return [part for part in (self.target, self.drafter) if part]

    def weights(self) -> list[Tensor]:
        own = load_model.weights_of(nn.ModuleList(part.model for part in self.parts))
        return [*own, *(self.slots.weights if self.slots else ())]

    def worst_step_bytes(self, device: Device) -> int:
        steps = (worst_step_bytes(p.config, device, p.stage, p.partition) for p in self.parts)
        images = encoder_bytes(self.target.config, self.target.model) if self.encoder else 0
        unseen = getattr(self.target.model, "unseen_step_bytes", 0)
        return sum(steps) + images + unseen + device.scratch_bytes


def load_models(
    config: VllmConfig,
    device: Device,
    ranks: Ranks,
    tensors: Iterable[tuple[str, Tensor]] | None = None,
    failing_together: Peers = Peers(),  # noqa: B008  # It is frozen.
) -> Models:
    """`tensors` stand for the target's checkpoint."""
    settings = parse_settings(config.additional_config)
    regroupings = regroupings_of(ranks, settings)
    recipe = Recipe(config, config.model_config, regroupings, settings.layer_sharding or ())
    recipe.tensors = tensors
    drafters_config = config_for_drafter(config)
    drafting = config.speculative_config if drafters_config else None
    name = drafters_name = None
    if moves_cache(config):
        recipe.hashes = TensorHashes(ranks.stage_peers)
        name = describe_config(config.model_config)
        drafters_name = drafting and describe_config(drafting.draft_model_config)
    model = failing_together.all_or_none(lambda: load_model.load_model(recipe, device, ranks))
    drafter = drafters_hashes = None
    if drafters_config and ranks.is_last_stage:
        drafters_hashes = TensorHashes(ranks.stage_peers) if name else None
        drafter = load_drafter(drafters_config, recipe, model, device, ranks, drafters_hashes)
    if name:
        name += f", weights {fingerprint(recipe.hashes, ranks.everyone)}"
        if drafting:
            name += f", with the {drafting.method} drafter {drafters_name}"
            name += f", weights {fingerprint(drafters_hashes, ranks.everyone)}"
    Pipe(ranks.pipeline).open(device.torch_device)

    spread = spread_of(config, device, ranks)
    partition = partition_of(config, device, ranks, model, spread)
    room, tap = room_of(config, device, partition), tap_of(config, ranks, model, drafter)
    own = ModelStage(config, model, partition, room, tap)
    further = _further_inputs(own, recipe, model, ranks, room)
    probe_model(config, model, own, partition.modes[0], device)
    target, files = Part(config, model, partition, own), recipe.files if tensors is None else None
    if not (drafters_config and drafter):
        return Models(target, None, recipe.sites, *further, name, files)
    if any(isinstance(x, StateCache) and x.of_drafter for x in attention_layers(config).values()):
        raise StartupError(
            "Piton cannot draft with a state-space model yet. Choose another drafter."
        )
    spread = spread_for_drafter(config, drafter, spread)
    partition = partition_of(drafters_config, device, ranks, drafter, spread)
    room = room_of(drafters_config, device, partition)
    stage = DraftStage(drafters_config, drafter, spread.rows, room)
    probe_model(drafters_config, drafter, stage, partition.modes[0], device)
    drafters_part = Part(drafters_config, drafter, partition, stage)
    return Models(target, drafters_part, recipe.sites, *further, name, files)


def _further_inputs(
    stage: ModelStage, recipe: Recipe, model: nn.Module, ranks: Ranks, room: Room
) -> tuple[Slots | None, Encoder | None]:
    config, slots, encoder = recipe.config, None, None
    if recipe.sites and (limits := config.lora_config):
        stage.add(slots := Slots(recipe.sites, limits.max_loras, limits.max_lora_rank, room))
    if config.model_config.uses_mrope:
        add_axes(stage, config, room)
    if config.model_config.supports_multimodal_inputs:
        encoder = add_images(stage, config, model, ranks, room)
    if "token_type_ids" in signature(model.forward).parameters and not stage.most_draws:
        types = token_type_feed(getattr(config.model_config.hf_config, "type_vocab_size", 2), room)
        stage.add(types, lambda token_ids: {"token_type_ids": types.view(token_ids.shape[0])})
    return slots, encoder
