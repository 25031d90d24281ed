"""Sleep mode and weight reloading, for RL trainers that share an engine's memory."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from torch import Tensor
from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from vllm_piton.devices.interface.device import Device
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.config.quantization import quant_format_of
from vllm_piton.plugin.engine.load_models import LoadedModels, load_models
from vllm_piton.plugin.kv_connector.config import uses_kv_transfer

WEIGHTS, KV_CACHE = "weights", "kv_cache"


class SleepState:
    """Frees and restores the memory of one rank's weights and KV cache."""

    def __init__(self, device: Device, peers: Peers) -> None:
        self._device, self._peers = device, peers
        self._restorers: dict[str, Callable[[], None]] = {}
        # True from a level 2 sleep until new weights are loaded.
        self.lacks_weights = False

    @property
    def tags(self) -> set[str]:
        """The parts that are asleep: "weights", "kv_cache", both or neither."""
        return set(self._restorers)

    def begin(self, level: int, weights: Iterable[Tensor], kv_cache: Iterable[Tensor]) -> None:
        """Free the weights and the KV cache. Level 1 saves the weights, and level 2 drops them.

        If any rank fails to save its weights, all ranks stay awake and raise.
        """
        # The weights come first, since saving a copy of them may fail.
        if WEIGHTS not in self.tags and not self.lacks_weights:
            folder = None if level > 1 else Path(envs.VLLM_CACHE_ROOT, "piton")
            release = partial(self._device.memory.release, weights, folder)
            restore = self._peers.all_or_none(release, undo=lambda restore: restore())
            self.lacks_weights = not folder
            self._restorers[WEIGHTS] = (lambda: None) if self.lacks_weights else restore
        self.drop_kv_cache(kv_cache)

    def drop_kv_cache(self, kv_cache: Iterable[Tensor]) -> None:
        """Free the memory of the `kv_cache` tensors, and lose their content."""
        if KV_CACHE not in self.tags:
            self._restorers[KV_CACHE] = self._device.memory.release(kv_cache, None)

    def end(self, tags: Iterable[str] | None) -> None:
        """Wake up: allocate again the parts that `tags` names, or all of them if `tags` is None."""
        for tag in self.tags.intersection(self.tags if tags is None else tags):
            self._restorers.pop(tag)()

    def note_new_weights(self) -> None:
        """Record that new weights have been loaded, so that the old ones are not restored."""
        self._restorers.pop(WEIGHTS, None)
        self.lacks_weights = False


def unchanged_checkpoint(models: LoadedModels, model: ModelConfig) -> str | None:
    """Return the `weights_path` that loads the same weights again, or None for the model's own.

    Raises ValueError if the weights were given as tensors, or if their files have changed.
    """
    if models.checkpoint_files is None:
        raise ValueError("they were given as tensors")
    files = models.checkpoint_files.files
    if changed := next(filter(models.checkpoint_files.has_changed, files), None):
        raise ValueError(f"{changed} has changed")
    # A model name on the Hub may have a newer revision by now.
    return str(files[0].parent) if files and not Path(model.model).is_dir() else None


def reload_models(
    config: VllmConfig,
    device: Device,
    ranks: Ranks,
    tensors: Iterable[tuple[str, Tensor]] | None,
    path: str | None,
    is_checkpoint_format: bool,
) -> LoadedModels:
    """Load the models again, from `tensors` or `path`. On failure the old models stay usable."""
    model = config.model_config
    if not is_checkpoint_format or (tensors is not None and quant_format_of(model)):
        raise ValueError(
            "reload_weights takes float tensors with their checkpoint's names "
            "(is_checkpoint_format=True). For a quantized checkpoint, pass weights_path."
        )
    if uses_kv_transfer(config):
        raise ValueError(
            "reload_weights cannot be used with --kv-transfer-config or a KV store: the KV "
            "cache of the old weights would live on. Restart this server with the new ones."
        )
    if path and Path(path).is_absolute() and not Path(path).is_dir():
        raise ValueError(f"weights_path is {path!r}, but there is no such folder.")
    layers = config.compilation_config.static_forward_context
    old_layers, old_path = dict(layers), model.model
    layers.clear()
    model.model = path or old_path
    try:
        return load_models(config, device, ranks, tensors, ranks.engine_peers, is_reload=True)
    except Exception:
        model.model = old_path
        layers.clear()
        layers.update(old_layers)
        raise
