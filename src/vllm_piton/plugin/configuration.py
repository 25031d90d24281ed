"""Checks an engine's configuration, and points it at Piton's classes."""

from vllm import envs
from vllm.config import CompilationMode, VllmConfig

from vllm_piton.devices import open_device
from vllm_piton.devices.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.plugin.checkpoint import check_fit
from vllm_piton.plugin.features import refuse_unbuilt
from vllm_piton.plugin.quantization import check_quantization
from vllm_piton.plugin.selection import chosen_device
from vllm_piton.settings import parse_settings

_WORKER = "vllm_piton.plugin.worker.PitonWorker"
_SCHEDULERS = "vllm_piton.plugin.scheduler"


def device_of(config: VllmConfig) -> Device:
    settings = parse_settings(config.additional_config)
    return open_device(chosen_device(), settings, envs.VLLM_BATCH_INVARIANT)


def configure(config: VllmConfig) -> None:
    # vLLM's layers must call Piton's operators as they are, not through torch.compile.
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.custom_ops = ["all"]
    config.compilation_config.ir_enable_torch_wrap = False
    config.quant_config = None
    # vLLM also builds configurations without a model, and checks each one again in every process.
    if config.model_config is None or config.parallel_config.worker_cls == _WORKER:
        return

    device = device_of(config)
    refuse_unbuilt(config)
    check_quantization(config)
    if (block_size := config.cache_config.block_size) % device.block_multiple:
        raise StartupError(
            f"--block-size is {block_size}, but this device needs a multiple of "
            f"{device.block_multiple}. Change it, or leave it out."
        )
    _choose_scheduler(config)
    if config.parallel_config.worker_cls == "auto":
        # Only on this first pass: by a later one, the weights have taken their memory.
        check_fit(config, device)
        config.parallel_config.worker_cls = _WORKER


def _choose_scheduler(config: VllmConfig) -> None:
    scheduling = config.scheduler_config
    ours = f"{_SCHEDULERS}.Piton{'Async' if scheduling.async_scheduling else ''}Scheduler"
    if scheduling.scheduler_cls is None:
        scheduling.scheduler_cls = ours
        return
    from vllm_piton.plugin.scheduler import PitonScheduler

    if not issubclass(scheduling.get_scheduler_cls(), PitonScheduler):
        raise StartupError(f"--scheduler-cls cannot end a failed request. Derive it from {ours}.")
