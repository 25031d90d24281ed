"""Reads from vLLM's configuration how a model is spread, and refuses what cannot be."""

import shutil
from dataclasses import replace
from pathlib import Path

from vllm.config import ModelConfig, ParallelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size

from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import format_bytes
from vllm_piton.parallel.layout import (
    ModelSizes,
    ParallelLayout,
    require_valid_dcp,
    require_valid_finegrained_tp,
    require_valid_layout,
)
from vllm_piton.settings import Settings

_SHARED, _QUEUE_BYTES = Path("/dev/shm"), 256 << 20


def layout_of(config: VllmConfig) -> ParallelLayout:
    return _layout(config.parallel_config, config.model_config)


def _layout(sizes: EngineArgs | ParallelConfig, model: ModelConfig) -> ParallelLayout:
    return ParallelLayout(
        sizes.tensor_parallel_size,
        sizes.pipeline_parallel_size,
        sizes.data_parallel_size if model.is_moe else 1,
        sizes.enable_expert_parallel and model.is_moe,
        sizes.prefill_context_parallel_size,
        sizes.decode_context_parallel_size,
    )


def cp_interleave_size(config: VllmConfig) -> int:
    """The older flag wins, as it does where vLLM reads both."""
    sizes = config.parallel_config
    if sizes.decode_context_parallel_size == 1:
        return 1
    older = sizes.dcp_kv_cache_interleave_size
    return older if older > 1 else sizes.cp_kv_cache_interleave_size


def _sizes_of(model: ModelConfig) -> ModelSizes:
    def stated(*names: str) -> int:
        values = (getattr(model.hf_text_config, name, None) for name in names)
        return next((each for each in values if isinstance(each, int)), 0)

    # Mamba 2 has no attention, but heads all the same.
    heads = model.model_arch_config.total_num_attention_heads or stated("num_heads")
    only_experts = model.is_moe and not stated("first_k_dense_replace")
    return ModelSizes(
        num_layers=model.get_total_num_hidden_layers(),
        num_heads=heads,
        num_kv_heads=1 if model.use_mla else model.get_total_num_kv_heads() or 1,
        vocab_size=pad_vocab_size(model.get_vocab_size()),
        o_proj_input_size=heads * (stated("v_head_dim") or model.get_head_size()),
        intermediate_size=0 if only_experts else stated("intermediate_size"),
        num_output_groups=stated("o_groups"),
        num_experts=model.get_num_experts(),
        moe_intermediate_size=stated("moe_intermediate_size", "intermediate_size") * model.is_moe,
        needs_even_experts=model.hf_text_config.model_type == "gpt_oss",
        tie_word_embeddings=getattr(model.hf_text_config, "tie_word_embeddings", False),
    )


def check_parallel_arguments(arguments: EngineArgs) -> None:
    """Before vLLM's own checks of the heads, which do not say what would work."""
    if max(arguments.tensor_parallel_size, arguments.decode_context_parallel_size) > 1:
        model = arguments.create_model_config()
        _require_layout(_sizes_of(model), _layout(arguments, model))


def _require_layout(sizes: ModelSizes, layout: ParallelLayout) -> None:
    require_valid_layout(sizes, layout)
    require_valid_dcp(sizes, layout)


def check_cp_interleave_size(config: VllmConfig) -> None:
    interleave, block = cp_interleave_size(config), config.cache_config.block_size
    if interleave < 1 or block % interleave:
        raise StartupError(
            f"--cp-kv-cache-interleave-size is {interleave}, but must divide the block size of "
            f"{block}."
        )


def check_layout(config: VllmConfig, settings: Settings) -> None:
    sizes, layout = _sizes_of(config.model_config), layout_of(config)
    if layout.world_size > 1:
        _require_layout(sizes, layout)
    require_valid_finegrained_tp(sizes, layout, settings)
    if config.parallel_config.distributed_executor_backend not in ("uni", "external_launcher"):
        _require_room_for_queues()


def check_drafter_layout(config: VllmConfig, drafter: ModelConfig) -> None:
    """It is cut like the target's last stage."""
    layout = replace(layout_of(config), pp_size=1)
    if not drafter.is_moe:
        layout = replace(layout, dp_size=1, use_ep=False)
    try:
        if layout.world_size > 1:
            _require_layout(_sizes_of(drafter)._replace(num_layers=1), layout)
    except StartupError as error:
        raise StartupError(f"The drafter runs on the target's ranks. For it: {error}") from None


def _require_room_for_queues() -> None:
    """vLLM would find out in a worker, and end in a traceback."""
    if _SHARED.is_dir() and (free := shutil.disk_usage(_SHARED).free) < _QUEUE_BYTES:
        raise StartupError(
            f"vLLM's queues to its workers need {format_bytes(_QUEUE_BYTES)} in {_SHARED}, which "
            f"has {format_bytes(free)} free. Enlarge it, as with Docker's --shm-size=1g."
        )
