"""Gives an engine's memory back between two uses, as trainers want it."""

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
    def __init__(self, device: Device, engine: Peers) -> None:
        self._device, self._engine = device, engine
        self._restorers: dict[str, Callable[[], None]] = {}
        # After level 2, until new ones are loaded.
        self.lacks_weights = False

    @property
    def tags(self) -> set[str]:
        """Of the parts that are away."""
        return set(self._restorers)

    def begin(self, level: int, weights: Iterable[Tensor], cache: Iterable[Tensor]) -> None:
        """The weights come first, since keeping them may fail."""
        if WEIGHTS not in self.tags and not self.lacks_weights:
            folder = None if level > 1 else Path(envs.VLLM_CACHE_ROOT, "piton")
            release = partial(self._device.memory.release, weights, folder)
            restore = self._engine.all_or_none(release, undo=lambda restore: restore())
            self.lacks_weights = not folder
            self._restorers[WEIGHTS] = (lambda: None) if self.lacks_weights else restore
        self.drop_kv_cache(cache)

    def drop_kv_cache(self, cache: Iterable[Tensor]) -> None:
        if KV_CACHE not in self.tags:
            self._restorers[KV_CACHE] = self._device.memory.release(cache, None)

    def end(self, tags: Iterable[str] | None) -> None:
        for tag in self.tags.intersection(self.tags if tags is None else tags):
            self._restorers.pop(tag)()

    def note_new_weights(self) -> None:
        self._restorers.pop(WEIGHTS, None)
        self.lacks_weights = False


def unchanged_checkpoint(models: LoadedModels, model: ModelConfig) -> str | None:
    """The `weights_path` that gives these models' weights again. Raises ValueError if none does."""
    if models.checkpoint_files is None:
        raise ValueError("they were given as tensors")
    files = models.checkpoint_files.files
    if changed := next(filter(models.checkpoint_files.has_changed, files), None):
        raise ValueError(f"{changed} has changed")
    # A name on a hub may have a newer revision by now.
    return str(files[0].parent) if files and not Path(model.model).is_dir() else None


def reload_models(
    config: VllmConfig,
    device: Device,
    ranks: Ranks,
    tensors: Iterable[tuple[str, Tensor]] | None,
    path: str | None,
    is_checkpoint_format: bool,
) -> LoadedModels:
    """If that fails, the models that there were go on."""
    model = config.model_config
    if not is_checkpoint_format or (tensors is not None and quant_format_of(model)):
        raise ValueError(
            "Piton takes weights in float, named as in their checkpoint. For a quantized one, give "
            "weights_path."
        )
    if uses_kv_transfer(config):
        raise ValueError("Other servers would keep caches of the old weights. Restart this one.")
    if path and Path(path).is_absolute() and not Path(path).is_dir():
        raise ValueError(f"weights_path is {path!r}, but there is no such folder.")
    layers = config.compilation_config.static_forward_context
    earlier, folder = dict(layers), model.model
    layers.clear()
    model.model = path or folder
    try:
        return load_models(config, device, ranks, tensors, ranks.engine_peers)
    except Exception:
        model.model = folder
        layers.clear()
        layers.update(earlier)
        raise
