"""A rank's part of one model: the target or the drafter."""

from typing import NamedTuple

from torch import nn
from vllm.config import VllmConfig

from vllm_piton.plugin.forward.model_call import ModelCall
from vllm_piton.plugin.forward.parallel_setup import ParallelSetup


class RankModel(NamedTuple):
    config: VllmConfig
    model: nn.Module
    parallel: ParallelSetup
    call: ModelCall
