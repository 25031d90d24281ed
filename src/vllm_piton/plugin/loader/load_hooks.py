"""The steps of loading in which a drafter differs from the model that is served."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig

from vllm_piton.parallel.finegrained_tp import FinegrainedTP
from vllm_piton.plugin.config.preflight import is_mtp_weight
from vllm_piton.plugin.layers.basic import replace_torch_linears
from vllm_piton.plugin.loader.copy_tracker import CopyTracker
from vllm_piton.plugin.loader.file_versions import FileVersions
from vllm_piton.plugin.loader.weight_hash import TensorHashes
from vllm_piton.plugin.lora.targets import LoadedTensor, LoRATargets, find_lora_targets
from vllm_piton.quant.checkpoint import TensorInfo


@dataclass
class LoadHooks:
    # What vLLM's code builds the model with, and what describes its checkpoint.
    config: VllmConfig
    model_config: ModelConfig
    regroupings: FinegrainedTP
    layer_sharding: Sequence[str] = ()
    prefix: str = ""
    # By their names in a checkpoint, if they do not come from one.
    tensors: Iterable[tuple[str, Tensor]] | None = None
    # Filled while it loads, if a KV connector needs the fingerprint of its weights.
    hashes: TensorHashes | None = None
    # Filled while it loads.
    files: FileVersions = field(default_factory=FileVersions)
    # Known once it is loaded, if it takes adapters.
    sites: LoRATargets | None = None

    def before_reading(self, model: nn.Module) -> None:
        """Before it has its weights."""
        if self.model_config.supports_multimodal_inputs:
            replace_torch_linears(model, exclude=set(model.get_language_model().modules()))  # type: ignore[operator]

    def wants_tensor(self, name: str) -> bool:
        return not is_mtp_weight(self.model_config, name)

    def hashes_tensor(self, name: str, info: TensorInfo) -> bool:
        """True if a tensor in a safetensors file counts towards this model's fingerprint."""
        return self.wants_tensor(name)

    def optional_parameters(self, model: nn.Module, tracker: CopyTracker) -> set[nn.Parameter]:
        """The parameters that the checkpoint need not have filled."""
        return set()

    def before_packing(self, model: nn.Module, tracker: CopyTracker) -> None:
        """Before its matrices are packed."""
        if self.config.lora_config:
            sources = tracker.sources.values()
            loaded = (LoadedTensor(x.name, tuple(x.shape), x.places) for x in sources)
            self.sites = find_lora_targets(model, loaded, self.config)
