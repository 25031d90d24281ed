"""The steps of loading in which a drafter differs from the model that is served."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig

from vllm_piton.parallel.finegrained_tp import Regroupings
from vllm_piton.plugin.config.preflight import is_of_draft_layer
from vllm_piton.plugin.layers.basic import adopt_linears
from vllm_piton.plugin.loader.copy_tracker import Placement
from vllm_piton.plugin.loader.file_versions import FileVersions
from vllm_piton.plugin.loader.weight_hash import TensorHashes
from vllm_piton.plugin.lora.targets import LoadedTensor, Sites, sites_of
from vllm_piton.quant.files import Entry


@dataclass
class Recipe:
    # What vLLM's code builds the model with, and what describes its checkpoint.
    config: VllmConfig
    model_config: ModelConfig
    regroupings: Regroupings
    layer_sharding: Sequence[str] = ()
    prefix: str = ""
    # By their names in a checkpoint, if they do not come from one.
    tensors: Iterable[tuple[str, Tensor]] | None = None
    # Filled while it loads, if a KV connector needs the fingerprint of its weights.
    hashes: TensorHashes | None = None
    # Filled while it loads.
    files: FileVersions = field(default_factory=FileVersions)
    # Known once it is loaded, if it takes adapters.
    sites: Sites | None = None

    def adapt(self, model: nn.Module) -> None:
        """Before it has its weights."""
        if self.model_config.supports_multimodal_inputs:
            adopt_linears(model, but=set(model.get_language_model().modules()))  # type: ignore[operator]

    def wants(self, tensor: str) -> bool:
        return not is_of_draft_layer(self.model_config, tensor)

    def hashes_entry(self, tensor: str, entry: Entry) -> bool:
        """True if a tensor in a safetensors file counts towards this model's fingerprint."""
        return self.wants(tensor)

    def may_lack(self, model: nn.Module, placement: Placement) -> set[nn.Parameter]:
        """The parameters that the checkpoint need not have filled."""
        return set()

    def trim(self, model: nn.Module, placement: Placement) -> None:
        """Before its matrices are packed."""
        if self.config.lora_config:
            sources = placement.sources.values()
            loaded = (LoadedTensor(x.name, tuple(x.shape), x.places) for x in sources)
            self.sites = sites_of(model, loaded, self.config)
