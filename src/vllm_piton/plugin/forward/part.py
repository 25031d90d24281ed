"""A rank's part of one model: the target or the drafter."""

from typing import NamedTuple

from torch import nn
from vllm.config import VllmConfig

from vllm_piton.plugin.forward.model_call import Stage
from vllm_piton.plugin.forward.parallel_plan import Partition


class Part(NamedTuple):
    config: VllmConfig
    model: nn.Module
    partition: Partition
    stage: Stage
