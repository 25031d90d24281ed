"""Checks an engine's configuration, and points it at Piton's classes."""

import math
from pathlib import Path

from vllm.config import CompilationMode, VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_piton.cache.budget import require_room_for_weights
from vllm_piton.devices import open_device
from vllm_piton.devices.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.plugin.features import refuse_unbuilt
from vllm_piton.plugin.selection import chosen_device
from vllm_piton.settings import parse_settings

_WORKER = "vllm_piton.plugin.worker.PitonWorker"
_SCHEDULERS = "vllm_piton.plugin.scheduler"
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt")


def device_of(config: VllmConfig) -> Device:
    return open_device(chosen_device(), parse_settings(config.additional_config))


def configure(config: VllmConfig) -> None:
    # vLLM's layers must call Piton's operators as they are, not through torch.compile.
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.custom_ops = ["all"]
    config.compilation_config.ir_enable_torch_wrap = False
    # vLLM also builds configurations without a model, and checks each one again in every process.
    if config.model_config is None or config.parallel_config.worker_cls == _WORKER:
        return

    device = device_of(config)
    refuse_unbuilt(config)
    if (block_size := config.cache_config.block_size) % device.block_multiple:
        raise StartupError(
            f"--block-size is {block_size}, but this device needs a multiple of "
            f"{device.block_multiple}. Change it, or leave it out."
        )
    _check_checkpoint(config, device)
    _choose_scheduler(config)
    if config.parallel_config.worker_cls == "auto":
        config.parallel_config.worker_cls = _WORKER


def _check_checkpoint(config: VllmConfig, device: Device) -> None:
    """Refuses early, before any download. The worker checks what the headers cannot tell."""
    model = config.model_config
    if config.load_config.load_format not in ("auto", "safetensors") or model.model_weights:
        return
    folder = Path(model.model)
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
        raise StartupError(
            f"The folder {model.model!r} has no weights ({', '.join(_WEIGHT_FILES)}). Finish "
            "its download, or name another model."
        )
    # A folder may hold several copies, and only a part of a multimodal model is loaded.
    if model.is_multimodal_model or any(folder.glob("consolidated*")):
        return
    tensors = get_safetensors_params_metadata(model.model, revision=model.revision)
    elements = sum(math.prod(tensor["shape"]) for tensor in tensors.values())
    require_room_for_weights(elements * model.dtype.itemsize, device.memory())


def _choose_scheduler(config: VllmConfig) -> None:
    scheduling = config.scheduler_config
    ours = f"{_SCHEDULERS}.Piton{'Async' if scheduling.async_scheduling else ''}Scheduler"
    if scheduling.scheduler_cls is None:
        scheduling.scheduler_cls = ours
        return
    from vllm_piton.plugin.scheduler import PitonScheduler

    if not issubclass(scheduling.get_scheduler_cls(), PitonScheduler):
        raise StartupError(
            f"--scheduler-cls names a class that cannot end a failed request. Derive it from {ours}."
        )
