"""Loads what a rank runs: its part of the served model, and of any drafter."""

from typing import NamedTuple

from torch import nn
from vllm.config import VllmConfig

from vllm_piton.devices.device import Device
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.parallel.regrouping import regroupings_of
from vllm_piton.parallel.relay import Pipe
from vllm_piton.plugin import weights
from vllm_piton.plugin.context import spread_of
from vllm_piton.plugin.forward import room_of, worst_step_bytes
from vllm_piton.plugin.partition import Partition, partition_of
from vllm_piton.plugin.recipe import Recipe
from vllm_piton.plugin.speculation.loading import config_for_drafter, load_drafter
from vllm_piton.plugin.speculation.stage import DraftStage, spread_for_drafter
from vllm_piton.plugin.speculation.taps import tap_of
from vllm_piton.plugin.stage import ModelStage, Stage
from vllm_piton.settings import parse_settings


class Part(NamedTuple):
    config: VllmConfig
    model: nn.Module
    partition: Partition
    stage: Stage


class Models(NamedTuple):
    target: Part
    # Only the last stage has one.
    drafter: Part | None

    def weight_bytes(self) -> int:
        return weights.weight_bytes(nn.ModuleList(part.model for part in self if part))

    def worst_step_bytes(self, device: Device) -> int:
        steps = (worst_step_bytes(p.config, device, p.stage, p.partition) for p in self if p)
        return sum(steps) + device.scratch_bytes


def load_models(config: VllmConfig, device: Device, ranks: Ranks) -> Models:
    settings = parse_settings(config.additional_config)
    regroupings = regroupings_of(ranks, settings)
    recipe = Recipe(config, config.model_config, regroupings, settings.layer_sharding or ())
    model, drafter = weights.load_model(recipe, device, ranks), None
    drafters_config = config_for_drafter(config)
    if drafters_config and ranks.is_last_stage:
        drafter = load_drafter(drafters_config, recipe, model, device, ranks)
    Pipe(ranks.pipeline).open(device.torch_device)

    spread = spread_of(config, device, ranks)
    partition = partition_of(config, device, ranks, model, spread)
    room, tap = room_of(config, device, partition), tap_of(config, ranks, model, drafter)
    target = Part(config, model, partition, ModelStage(config, model, partition, room, tap))
    if not (drafters_config and drafter):
        return Models(target, None)
    spread = spread_for_drafter(config, drafter, spread)
    partition = partition_of(drafters_config, device, ranks, drafter, spread)
    room = room_of(drafters_config, device, partition)
    stage = DraftStage(drafters_config, drafter, spread.rows, room)
    return Models(target, Part(drafters_config, drafter, partition, stage))
