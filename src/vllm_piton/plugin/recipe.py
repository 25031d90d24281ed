"""The steps of loading in which a drafter differs from the model that is served."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn
from vllm.config import ModelConfig, VllmConfig

from vllm_piton.parallel.regrouping import Regroupings
from vllm_piton.plugin.checkpoint import is_of_draft_layer
from vllm_piton.plugin.placement import Placement


@dataclass
class Recipe:
    # What vLLM's code builds the model with, and what describes its checkpoint.
    config: VllmConfig
    model_config: ModelConfig
    regroupings: Regroupings
    layer_sharding: Sequence[str] = ()
    prefix: str = ""

    def adapt(self, model: nn.Module) -> None:
        """Before it has its weights."""

    def wants(self, tensor: str) -> bool:
        return not is_of_draft_layer(self.model_config, tensor)

    def may_lack(self, model: nn.Module, placement: Placement) -> set[nn.Parameter]:
        """The parameters that the checkpoint need not have filled."""
        return set()

    def trim(self, model: nn.Module, placement: Placement) -> None:
        """Before its matrices are packed."""
