"""Checks an engine's configuration, and points it at Piton's classes."""

from multiprocessing import resource_tracker
from typing import Any

from vllm import envs
from vllm.config import CompilationMode, ModelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_piton import migration
from vllm_piton.devices import identity_of, open_device
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat.device_choice import chosen_device
from vllm_piton.plugin.compat.json_bom import read_marked_files_as_clean
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.compat.model_fixes import fix_model_config
from vllm_piton.plugin.compat.versions import warning_if_untested
from vllm_piton.plugin.config.conflicts import refuse_conflicts
from vllm_piton.plugin.config.mindspore import check_cell, check_mindspore_arguments
from vllm_piton.plugin.config.mindspore_registry import is_mindspore
from vllm_piton.plugin.config.parallel import (
    check_cp_interleave_size,
    check_layout,
    check_parallel_arguments,
    layout_of,
)
from vllm_piton.plugin.config.preflight import check_model_fits
from vllm_piton.plugin.config.quantization import check_quantization
from vllm_piton.plugin.config.unsupported import refuse_unsupported
from vllm_piton.plugin.forward.parallel_setup import may_skip_dp_token_sync
from vllm_piton.plugin.kv_connector.config import configure_kv_transfer
from vllm_piton.plugin.spec_decode.config import configure_spec_decode
from vllm_piton.settings import ENGINES_ON_HOST, Settings, parse_settings

_WORKER, _RANK = (
    "vllm_piton.plugin.engine.worker.PitonWorker",
    "vllm_piton.plugin.engine.distributed_worker.PitonDistributedWorker",
)
_OWN_EXCHANGE: Any = "naive"
_SCHEDULERS = "vllm_piton.plugin.scheduler"


def device_of(config: VllmConfig) -> Device:
    settings = parse_settings(config.additional_config)
    if config.model_config.enable_sleep_mode and "weight_nz_mode" not in settings.model_fields_set:
        settings = settings.without_nz()
    return open_device(chosen_device(), settings, envs.VLLM_BATCH_INVARIANT)


def prepare_arguments(arguments: object) -> None:
    if isinstance(arguments, EngineArgs):
        if warning := warning_if_untested():
            logger.warning("%s", warning)
        read_marked_files_as_clean(arguments)
        check_mindspore_arguments(arguments)
        check_parallel_arguments(arguments)


def configure(config: VllmConfig) -> None:
    # vLLM's layers must call Piton's operators as they are, not through torch.compile.
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.custom_ops = ["all"]
    config.compilation_config.ir_enable_torch_wrap = False
    config.quant_config = None
    asked_exchange = config.parallel_config.all2all_backend
    # With most others, vLLM's models split their rows in a way that is wrong for a step of one.
    config.parallel_config.all2all_backend = _OWN_EXCHANGE
    # vLLM also builds configurations without a model, and checks each one again in every process.
    if config.model_config is None or config.parallel_config.worker_cls in (_WORKER, _RANK):
        return

    device = device_of(config)
    fix_model_config(config)
    refuse_unsupported(config)
    settings = parse_settings(config.additional_config)
    check_cell(config.model_config)
    _settle_graph_mode(config.model_config, settings)
    refuse_conflicts(config, settings)
    check_layout(config, settings)
    check_quantization(config.model_config, config.load_config)
    configure_spec_decode(config)
    configure_kv_transfer(config)
    cache = config.cache_config
    if device.default_block_size and not cache.user_specified_block_size:
        cache.block_size, cache.user_specified_block_size = device.default_block_size, True
    check_cp_interleave_size(config)
    _keep_graph_sizes(config, device)
    _choose_scheduler(config)
    if may_skip_dp_token_sync(config, device):
        _keep_steps_small(config)
    _choose_executor(config)
    if config.parallel_config.worker_cls == "auto":
        # Only on this first pass: by a later one, the weights have taken their memory.
        if device.usable_before_claim:
            check_model_fits(config, device)
        for note in migration.no_effect_notes(_given(config)):
            logger.warning("%s", note)
        if asked_exchange not in (_OWN_EXCHANGE, "allgather_reducescatter"):
            logger.warning("--all2all-backend has no effect: Piton chooses by the size of a step.")
        config.parallel_config.worker_cls = _RANK if layout_of(config).world_size > 1 else _WORKER


def _given(config: VllmConfig) -> dict[str, Any]:
    assert isinstance(config.additional_config, dict), "parse_settings has seen it"
    return config.additional_config


def _settle_graph_mode(model: ModelConfig, settings: Settings) -> None:
    if settings.enable_graph_mode and model.enforce_eager:
        raise StartupError("enable_graph_mode contradicts --enforce-eager. Leave one of them out.")
    if settings.enable_graph_mode is False or is_mindspore(model):
        model.enforce_eager = True


def _keep_graph_sizes(config: VllmConfig, device: Device) -> None:
    """vLLM is about to clear them, as it does for any platform without its own kind of graph."""
    sizes = config.compilation_config.cudagraph_capture_sizes
    largest = config.compilation_config.max_cudagraph_capture_size
    if (sizes or largest) and (offered := device.graph_sizes(largest or 1)):
        config.additional_config = {"npu_graph_sizes": sizes or offered} | _given(config)


def _keep_steps_small(config: VllmConfig) -> None:
    """No larger than decoding makes them. A prompt whose cache is lost goes in such chunks too."""
    scheduling, drafting = config.scheduler_config, config.speculative_config
    if not scheduling.enable_chunked_prefill:
        return
    reserved = drafting.max_num_new_slots_for_drafting if drafting else 0
    rows = scheduling.max_num_seqs * (1 + config.num_speculative_tokens + reserved)
    rows = scheduling.max_num_batched_tokens = min(rows, scheduling.max_num_batched_tokens)
    scheduling.max_num_scheduled_tokens = min(rows, scheduling.max_num_scheduled_tokens or rows)


def _choose_executor(config: VllmConfig) -> None:
    sizes = config.parallel_config
    if sizes.distributed_executor_backend == "ray":
        from vllm_piton.plugin.engine.ray_executor import CpuRayExecutor, RayExecutor

        on_cores = identity_of(chosen_device()).resource == "CPU"
        sizes.distributed_executor_backend = CpuRayExecutor if on_cores else RayExecutor
    if sizes.world_size_across_dp > 1:
        # It removes the queues' shared memory. One that an engine started would be killed with it.
        resource_tracker.ensure_running()
    if not config.model_config.is_moe and sizes.data_parallel_size_local > 1:
        config.additional_config = _given(config) | {
            ENGINES_ON_HOST: sizes.data_parallel_size_local
        }


def _choose_scheduler(config: VllmConfig) -> None:
    scheduling = config.scheduler_config
    ours = f"{_SCHEDULERS}.Piton{'Async' if scheduling.async_scheduling else ''}Scheduler"
    if scheduling.scheduler_cls is None:
        scheduling.scheduler_cls = ours
        return
    from vllm_piton.plugin.scheduler import PitonScheduler

    if not issubclass(scheduling.get_scheduler_cls(), PitonScheduler):
        raise StartupError(f"--scheduler-cls cannot end a failed request. Derive it from {ours}.")
