"""Gives effect to the settings that other back ends have in place of vLLM's own flags."""

import os
from dataclasses import replace

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_piton.devices.interface.profile import DeviceProfile
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import format_bytes
from vllm_piton.migration.translate import with_variable
from vllm_piton.plugin.config.features import DSA
from vllm_piton.plugin.config.kv_cache_dtype import INT8_KV_CACHE, typical_block_shape
from vllm_piton.plugin.config.parallel import moe_shape_of
from vllm_piton.settings import Settings

# Every device takes the multiples of this, if it takes the model at all.
_MAX_FACTOR = 128


def apply_to_arguments(arguments: EngineArgs, settings: Settings) -> None:
    """Turn `eplb_config` and `rl_config` into the flags and the variable that they stand for."""
    if (eplb := settings.eplb_config).dynamic_eplb:
        window = eplb.expert_heat_collection_interval
        arguments.enable_eplb = True
        arguments.eplb_config = replace(
            arguments.eplb_config,
            num_redundant_experts=eplb.num_redundant_experts,
            window_size=window,
            step_interval=window + eplb.algorithm_execution_interval,
        )
    if settings.rl_config.enabled:
        # vLLM's server takes this only from the environment.
        os.environ["VLLM_SERVER_DEV_MODE"] = "1"


def drop_void_dp_arguments(arguments: EngineArgs) -> list[str]:
    """Remove the DP flags that vLLM refuses for a server that is independent anyway."""
    if arguments.data_parallel_size == 1 and arguments.data_parallel_start_rank == 0:
        arguments.data_parallel_start_rank = None
        return ["--data-parallel-start-rank has no effect: there is one DP rank."]
    is_external = arguments.data_parallel_size > 1 and arguments.data_parallel_rank is not None
    if not is_external or arguments.nnodes > 1 or arguments.create_model_config().is_moe:
        return []
    arguments.data_parallel_size, arguments.data_parallel_external_lb = 1, False
    arguments.data_parallel_rank = arguments.data_parallel_size_local = None
    return ["--data-parallel-rank has no effect: a dense model's servers are independent."]


def size_kv_cache(config: VllmConfig, settings: Settings, device: DeviceProfile) -> list[str]:
    """Apply `cpu_kv_cache_gib`, and return a note if it overrides a flag."""
    cache, size, name = (
        config.cache_config,
        settings.cpu_kv_cache_gib << 30,
        with_variable("cpu_kv_cache_gib"),
    )
    # vLLM validates a config again later, when the weights and the KV cache have their memory.
    if not size or device.memory.dedicated or cache.kv_cache_memory_bytes == size:
        return []
    if size > device.memory.available:
        raise StartupError(
            f"{name} asks for a KV cache of {format_bytes(size)}, but only "
            f"{format_bytes(device.memory.available)} of memory is available. Lower or unset it."
        )
    is_overriding = cache.kv_cache_memory_bytes is not None or cache.gpu_memory_utilization
    cache.kv_cache_memory_bytes = size
    return [f"{name} overrides the flags that size the KV cache."] * bool(is_overriding)


def switched_off_notes(settings: Settings) -> list[str]:
    """Return a note for each of `eplb_config` and `rl_config` that has keys, and is not on."""
    switches = (("eplb_config", "dynamic_eplb"), ("rl_config", "enabled"))
    return [
        f"{key} has no effect: its {switch} is not set."
        for key, switch in switches
        if (config := getattr(settings, key)) != type(config)() and not getattr(config, switch)
    ]


def choose_dsa_dtypes(config: VllmConfig, settings: Settings) -> list[str]:
    """Set the dtypes of DSA's two KV caches from the settings for them, and return any notes."""
    cache, is_dsa = config.cache_config, DSA.is_on(config, settings)
    if is_dsa and settings.enable_sparse_sfa_c8:
        cache.cache_dtype = INT8_KV_CACHE
    if is_dsa and settings.enable_sparse_li_c8:
        config.attention_config.indexer_kv_dtype = "int8"
    keys = () if is_dsa else ("enable_sparse_li_c8", "enable_sparse_sfa_c8")
    return [f"{x} has no effect: the model has no DSA." for x in keys if getattr(settings, x)]


def without_missing_mc2(
    config: VllmConfig, settings: Settings, device: DeviceProfile
) -> tuple[Settings, list[str]]:
    """Return `settings` without the forms of MC2 that the device lacks, and a note for each."""
    notes, limits = (
        [],
        {
            "enable_mc2_hierarchy_comm": device.why_no_hierarchical_mc2,
            "enable_fused_mc2": device.why_no_fused_mc2,
        },
    )
    for key, why_not in limits.items():
        if getattr(settings, key) and (why := why_not(moe_shape_of(config))):
            notes.append(f"{with_variable(key)} has no effect: {why}.")
            settings = settings.with_defaults([key])
    return settings, notes


def fit_block_size(config: VllmConfig, device: DeviceProfile) -> list[str]:
    """Raise `--block-size` to its first multiple that the device takes, and return any note."""
    cache = config.cache_config
    if not cache.user_specified_block_size or config.model_config.is_attention_free:
        return []
    shape, requested = typical_block_shape(config, cache.cache_dtype), cache.block_size
    for size in range(requested, requested * _MAX_FACTOR + 1, requested):
        try:
            device.page_size_bytes(replace(shape, block_size=size))
        except StartupError:
            continue
        cache.block_size = size
        note = f"--block-size is {size}, since this device's kernels do not take {requested}."
        return [note] * (size != requested)
    # No size helps. The check of the KV cache says what is wrong.
    return []
