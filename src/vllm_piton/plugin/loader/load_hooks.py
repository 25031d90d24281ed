"""The inputs of one model load, and the hooks through which a drafter customizes the load."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig

from vllm_piton.parallel.finegrained_tp import FinegrainedTP
from vllm_piton.plugin.config.preflight import is_mtp_weight
from vllm_piton.plugin.layers.basic import replace_torch_linears
from vllm_piton.plugin.layers.whisper import replace_whisper_encoder
from vllm_piton.plugin.loader.copy_tracker import CopyTracker
from vllm_piton.plugin.loader.weight_cache.cache import WeightCache
from vllm_piton.plugin.loader.weight_hash import TensorHashes
from vllm_piton.quant.safetensors_reader import TensorInfo


@dataclass
class LoadHooks:
    """What `load_model` loads, with hooks whose defaults suit the target model."""

    # The config that vLLM's model code is built with.
    config: VllmConfig
    # The config of the checkpoint. For a drafter it can differ from `config.model_config`.
    model_config: ModelConfig
    finegrained_tp: FinegrainedTP
    layer_sharding: Sequence[str] = ()
    prefix: str = ""
    # Weights to load instead of the checkpoint's files, under their checkpoint names.
    tensors: Iterable[tuple[str, Tensor]] | None = None
    # Receives the hash of each loaded tensor, if a KV connector needs the model's fingerprint.
    hashes: TensorHashes | None = None
    # None if the packed weights are not to be cached.
    weight_cache: WeightCache | None = None

    def before_reading(self, model: nn.Module) -> None:
        """Modify the model after it is built and before its weights are read."""
        if self.model_config.supports_multimodal_inputs:
            replace_torch_linears(model, exclude=set(model.get_language_model().modules()))  # type: ignore[operator]
        if self.model_config.is_encoder_decoder:
            replace_whisper_encoder(model)

    def wants_tensor(self, name: str) -> bool:
        """Return whether to pass the checkpoint tensor `name` to `model.load_weights`."""
        return not is_mtp_weight(self.model_config, name)

    def hashes_tensor(self, name: str, info: TensorInfo) -> bool:
        """Return whether a tensor in a safetensors file counts towards the model's fingerprint."""
        return self.wants_tensor(name)

    def optional_parameters(self, model: nn.Module, tracker: CopyTracker) -> set[nn.Parameter]:
        """Return the parameters that the checkpoint is allowed to leave unwritten."""
        return set()

    def before_packing(self, model: nn.Module, tracker: CopyTracker) -> None:
        """Modify the model after the checkpoint is validated and before its weights are packed."""
