"""One rank's shard of a loaded model: the target or the drafter."""

from typing import NamedTuple

from torch import nn
from vllm.config import VllmConfig

from vllm_piton.plugin.forward.model_call import ModelCall
from vllm_piton.plugin.forward.parallel_setup import ParallelSetup


class RankModel(NamedTuple):
    """One rank's shard of a loaded model, with everything that `Forward` needs to run it."""

    config: VllmConfig
    model: nn.Module
    parallel: ParallelSetup
    call: ModelCall
