"""Checks the `VllmConfig` at start-up, and points it at Piton's worker, scheduler and executor.

vLLM calls `before_engine_config` before it opens the model, and `configure` once it has built the
`VllmConfig`. Every check that protects the user is made in `configure`.
"""

import sys
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

import torch
from vllm.config import CompilationMode, CUDAGraphMode, ModelConfig, VllmConfig
from vllm.config.quantization import resolve_quantization_config
from vllm.engine.arg_utils import EngineArgs

from vllm_piton.devices import identity_of, open_device, profile_of
from vllm_piton.devices.interface.device import Device
from vllm_piton.devices.interface.profile import DeviceProfile
from vllm_piton.errors import Obstacles, StartupError, collecting
from vllm_piton.plugin.compat.caller import calling_instance
from vllm_piton.plugin.compat.device_choice import chosen_device
from vllm_piton.plugin.compat.json_bom import without_bom
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.compat.model_fixes import fix_model_config
from vllm_piton.plugin.compat.versions import warning_if_untested
from vllm_piton.plugin.config import carry_over
from vllm_piton.plugin.config.conflicts import refuse_conflicts, without_void_settings
from vllm_piton.plugin.config.features import BATCH_INVARIANT, has_bidirectional_images
from vllm_piton.plugin.config.ignored import reset_ignored_options
from vllm_piton.plugin.config.kv_cache_dtype import resolve_fp8_kv_cache
from vllm_piton.plugin.config.mindspore import check_mindspore_model, lacks_gemm_for
from vllm_piton.plugin.config.mindspore_registry import MODEL_IMPL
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
from vllm_piton.plugin.gguf.names import names_gguf
from vllm_piton.plugin.kv_connector.config import configure_kv_transfer, remove_ignored_connectors
from vllm_piton.plugin.kv_connector.local_store import (
    add_local_store,
    check_local_store,
    remove_local_store,
    take_offloading_size,
)
from vllm_piton.plugin.spec_decode.config import configure_spec_decode
from vllm_piton.settings import (
    CHIP,
    ENGINES_ON_HOST,
    NOTES,
    Settings,
    parse_settings,
    read_settings,
)

_FP8_SHORTHANDS = "fp8_per_tensor", "fp8_per_channel", "fp8_per_block"
_WORKER, _DISTRIBUTED_WORKER = (
    "vllm_piton.plugin.engine.worker.PitonWorker",
    "vllm_piton.plugin.engine.distributed_worker.PitonDistributedWorker",
)
_ALL2ALL_BACKEND: Any = "naive"
_PREFILL_CHUNK = "prefill_tokens_beside_decode"
_SCHEDULER_MODULE = "vllm_piton.plugin.scheduler"


def device_of(config: VllmConfig) -> Device:
    """Return the `Device` for the engine's settings. The device is not claimed yet."""
    settings = parse_settings(config.additional_config)
    if config.model_config.enable_sleep_mode and "weight_nz_mode" not in settings.model_fields_set:
        settings = settings.without_nz()
    return open_device(chosen_device(), settings, bool(BATCH_INVARIANT.is_on(config, settings)))


def before_engine_config() -> None:
    """Prepare the `EngineArgs` whose `create_engine_config` is running on this thread."""
    if warning := warning_if_untested():
        logger.warning("%s", warning)
    if (arguments := calling_instance(EngineArgs.create_engine_config)) is None:
        logger.warning(
            "Piton could not find the engine's arguments, so it cannot read JSON files with a "
            "byte-order mark, and --model-impl mindspore on a CPU needs --dtype float32."
        )
        return
    rewrite_engine_args(arguments)
    reasons: list[str] = []
    with collecting(reasons):
        check_parallel_arguments(arguments)
    # vLLM would not get as far as `configure` with these sizes.
    if reasons:
        raise Obstacles(reasons + read_settings(arguments.additional_config)[1].problems)


def rewrite_engine_args(arguments: EngineArgs) -> None:
    """Make, in place, every change to the engine's arguments that vLLM must see from the start.

    tests/contract/test_engine_arguments.py checks that this runs before vLLM opens config.json.
    """
    notes = []
    if names_gguf(arguments):
        # Imported only if needed, since `gguf` and transformers' tokenizers take their time.
        from vllm_piton.plugin.gguf.stand_in import open_gguf_models

        notes = open_gguf_models(arguments)
    if (model := without_bom(arguments.model)) != arguments.model:
        arguments.served_model_name = arguments.served_model_name or arguments.model
        arguments.model = model
    arguments.tokenizer = arguments.tokenizer and without_bom(arguments.tokenizer)
    is_mindspore_auto = arguments.model_impl == MODEL_IMPL and arguments.dtype == "auto"
    if is_mindspore_auto and lacks_gemm_for(torch.bfloat16):
        arguments.dtype = "float32"
    # Piton's FP8 has a scale for each output channel, whichever of these names asks for it.
    is_fp8 = (method := arguments.quantization) in _FP8_SHORTHANDS
    if is_fp8 and arguments.quantization_config == resolve_quantization_config(method, None):
        arguments.quantization, arguments.quantization_config = "fp8", None
    carry_over.apply_to_arguments(arguments, read_settings(arguments.additional_config)[0])
    if arguments.max_num_batched_tokens and isinstance(arguments.additional_config, dict):
        # The user has chosen the size of a step.
        arguments.additional_config = {_PREFILL_CHUNK: 0} | arguments.additional_config
    if notes := notes + carry_over.drop_void_dp_arguments(arguments):
        arguments.additional_config = arguments.additional_config | {NOTES: notes}


def configure(config: VllmConfig) -> None:
    """Check `config` and complete it in place, or raise `StartupError`."""
    # vLLM's layers must call Piton's operators as they are, not through torch.compile.
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.custom_ops = ["all"]
    config.compilation_config.ir_enable_torch_wrap = False
    config.quant_config = None
    requested_all2all = config.parallel_config.all2all_backend
    # Most other back ends turn on vLLM's sequence-parallel MoE, which is wrong for a 1-token step.
    config.parallel_config.all2all_backend = _ALL2ALL_BACKEND
    # vLLM also builds configs without a model, and validates each config again in every process.
    is_configured = config.parallel_config.worker_cls in (_WORKER, _DISTRIBUTED_WORKER)
    if config.model_config is None or is_configured:
        return

    take_offloading_size(config)
    settings, given = read_settings(config.additional_config)
    notes, reasons = given.notes, given.problems
    if requested_all2all not in (_ALL2ALL_BACKEND, "allgather_reducescatter"):
        notes.append("--all2all-backend has no effect: Piton chooses the MoE dispatch itself.")
    if "kv_store_gib" in settings.model_fields_set and not settings.kv_store_dir:
        notes.append("kv_store_gib has no effect: there is no store without kv_store_dir.")
    chip = _additional_config(config).get(CHIP)
    settings = _adapt(config, settings, profile_of(chosen_device(), chip, settings), notes, reasons)
    device = device_of(config)
    if settings.recompute_scheduler_enable and not (chip or may_skip_dp_token_sync(config, device)):
        notes.append("recompute_scheduler_enable has no effect: it needs DP and EP with plain MC2.")
    if chip and device.batch_invariant:
        reasons.append("An NPU is not batch invariant. Leave out what asks for that.")
    elif not chip:
        with collecting(reasons):
            device.check_local_ranks(_num_local_ranks(config))
    _check(config, settings, not chip, notes, reasons)
    _additional_config(config)[NOTES] = notes = list(dict.fromkeys(notes))
    for note in notes:
        logger.warning("%s", note)
    if reasons:
        raise Obstacles(reasons, config)

    if has_bidirectional_images(config.model_config):
        # A step must not end inside an image, whose first tokens attend to its last.
        config.scheduler_config.disable_chunked_mm_input = True
    add_local_store(config, settings)
    _keep_graph_options(config, device)
    _choose_scheduler(config)
    _size_prefill_chunks(config, settings, device)
    if settings.recompute_scheduler_enable and may_skip_dp_token_sync(config, device):
        _limit_steps_to_decode_size(config)
    _choose_executor(config)
    if config.parallel_config.worker_cls == "auto":
        # Only on this first pass: by a later one, the weights have taken their memory.
        if device.usable_before_claim:
            check_model_fits(config, device)
        config.parallel_config.worker_cls = (
            _DISTRIBUTED_WORKER if layout_of(config).world_size > 1 else _WORKER
        )


def _adapt(
    config: VllmConfig,
    settings: Settings,
    profile: DeviceProfile,
    notes: list[str],
    reasons: list[str],
) -> Settings:
    """Make of the launch line what Piton serves, and return the settings that have an effect.

    What has no effect is added to `notes`, and what is wrong to `reasons`.
    """
    if reasons:
        # With every key set, no wrong variable is read again, and the other checks can run.
        settings = Settings(**settings.model_dump())
    config.additional_config = settings.as_additional_config()
    remove_local_store(config)
    fix_model_config(config)
    notes += reset_ignored_options(config)
    _apply_static_expert_placement(config)
    with collecting(reasons):
        _resolve_graph_mode(config.model_config, settings)
    with collecting(reasons):
        notes += remove_ignored_connectors(config)
    settings, void = without_void_settings(config, settings)
    notes += void + carry_over.switched_off_notes(settings)
    notes += carry_over.choose_dsa_dtypes(config, settings)
    with collecting(reasons):
        notes += carry_over.size_kv_cache(config, settings, profile)
    settings, void = carry_over.without_missing_mc2(config, settings, profile)
    notes += void
    config.additional_config = settings.as_additional_config()
    cache = config.cache_config
    if profile.default_block_size and not cache.user_specified_block_size:
        cache.block_size, cache.user_specified_block_size = profile.default_block_size, True
    notes += carry_over.fit_block_size(config, profile)
    resolve_fp8_kv_cache(config, profile)
    return settings


def _check(
    config: VllmConfig, settings: Settings, is_this_host: bool, notes: list[str], reasons: list[str]
) -> None:
    """Run the checks that do not depend on each other, and add all that they find to `reasons`."""
    checks = (
        partial(refuse_unsupported, config),
        partial(check_mindspore_model, config.model_config),
        partial(refuse_conflicts, config, settings),
        partial(check_local_store, config, settings, is_this_host),
        partial(check_layout, config, settings),
        partial(check_cp_interleave_size, config),
        partial(check_quantization, config.model_config, config.load_config),
        partial(configure_spec_decode, config),
        partial(configure_kv_transfer, config, notes),
    )
    for check in checks:
        with collecting(reasons):
            check()


def _num_local_ranks(config: VllmConfig) -> int:
    parallel = config.parallel_config
    return parallel.local_world_size * max(parallel.data_parallel_size_local, 1)


def _additional_config(config: VllmConfig) -> dict[str, Any]:
    assert isinstance(config.additional_config, dict), "parse_settings has checked the type"
    return config.additional_config


def _resolve_graph_mode(model: ModelConfig, settings: Settings) -> None:
    if settings.enable_graph_mode and model.enforce_eager:
        raise StartupError("enable_graph_mode contradicts --enforce-eager. Leave one of them out.")
    if settings.enable_graph_mode is False:
        model.enforce_eager = True


def _apply_static_expert_placement(config: VllmConfig) -> None:
    """Express EPLB's `rebalance: false`, which vLLM 0.35 lacks, as an interval that never ends."""
    eplb = config.parallel_config.eplb_config
    if not getattr(eplb, "rebalance", True):
        eplb.step_interval = sys.maxsize


def _keep_graph_options(config: VllmConfig, device: Device) -> None:
    """Keep the graph mode and sizes, which vLLM clears on a platform without CUDA graphs."""
    if config.compilation_config.cudagraph_mode is CUDAGraphMode.FULL and device.graph_sizes(1):
        config.additional_config = {"npu_graph_prefills": True} | _additional_config(config)
    sizes = config.compilation_config.cudagraph_capture_sizes
    max_size = config.compilation_config.max_cudagraph_capture_size
    if (sizes or max_size) and (default_sizes := device.graph_sizes(max_size or 1)):
        setting = {"npu_graph_sizes": sizes or default_sizes}
        config.additional_config = setting | _additional_config(config)


def _size_prefill_chunks(config: VllmConfig, settings: Settings, device: Device) -> None:
    """Settle `prefill_tokens_beside_decode`. A prompt that cannot be cut anywhere gets no limit."""
    scheduler, model = config.scheduler_config, config.model_config
    if (size := settings.prefill_tokens_beside_decode) is None:
        # A step reads every expert, but each gets only its share of the tokens.
        sparsity = model.get_num_experts() // (model.get_num_experts_per_tok() or 1)
        size = device.saturating_tokens * max(sparsity, 1)
    can_cut = scheduler.enable_chunked_prefill and not scheduler.disable_chunked_mm_input
    _additional_config(config)[_PREFILL_CHUNK] = size if can_cut else 0


def log_prefill_chunks(config: VllmConfig, device: Device) -> None:
    """Say how long streams wait for a prompt, on a device whose steps are short by default."""
    if not device.saturating_tokens or config.model_config.runner_type != "generate":
        return
    size = config.scheduler_config.max_num_batched_tokens
    logger.info(
        "While requests decode, Piton prefills up to %d tokens in a step, and they wait for it. "
        "prefill_tokens_beside_decode in --additional-config sets that limit.",
        min(_additional_config(config)[_PREFILL_CHUNK] or size, size),
    )


def _limit_steps_to_decode_size(config: VllmConfig) -> None:
    """Limit a step to the size of a full decode batch.

    A prompt whose KV cache was lost is then prefilled in chunks of that size too.
    """
    scheduler, speculative = config.scheduler_config, config.speculative_config
    if not scheduler.enable_chunked_prefill:
        return
    num_draft_slots = speculative.max_num_new_slots_for_drafting if speculative else 0
    num_tokens = scheduler.max_num_seqs * (1 + config.num_speculative_tokens + num_draft_slots)
    limit = scheduler.max_num_batched_tokens = min(num_tokens, scheduler.max_num_batched_tokens)
    scheduler.max_num_scheduled_tokens = min(limit, scheduler.max_num_scheduled_tokens or limit)


def _choose_executor(config: VllmConfig) -> None:
    parallel = config.parallel_config
    if parallel.distributed_executor_backend == "ray":
        from vllm_piton.plugin.engine.ray_executor import CpuRayExecutor, RayExecutor

        is_on_cpus = identity_of(chosen_device()).resource == "CPU"
        parallel.distributed_executor_backend = CpuRayExecutor if is_on_cpus else RayExecutor
    if parallel.world_size_across_dp > 1:
        # The tracker unlinks the message queues' shared memory. If an engine core started it, it
        # would be killed with that engine core.
        resource_tracker.ensure_running()
    if not config.model_config.is_moe and parallel.data_parallel_size_local > 1:
        config.additional_config = _additional_config(config) | {
            ENGINES_ON_HOST: parallel.data_parallel_size_local
        }


def _choose_scheduler(config: VllmConfig) -> None:
    scheduler = config.scheduler_config
    piton_cls = f"{_SCHEDULER_MODULE}.Piton{'Async' if scheduler.async_scheduling else ''}Scheduler"
    if scheduler.scheduler_cls is None:
        scheduler.scheduler_cls = piton_cls
        return
    from vllm_piton.plugin.scheduler import PitonScheduler

    if not issubclass(scheduler.get_scheduler_cls(), PitonScheduler):
        raise StartupError(
            "The class in --scheduler-cls cannot end a request that the worker has failed. "
            f"Derive it from {piton_cls}."
        )
