"""Reads the TP, PP, DP, EP, PCP and DCP sizes, and refuses those that do not fit the model."""

import shutil
from dataclasses import replace
from pathlib import Path

from vllm.config import ModelConfig, ParallelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size

from vllm_piton.devices.interface.collectives import MoEShape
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

_SHM_DIR, _MESSAGE_QUEUE_BYTES = Path("/dev/shm"), 256 << 20


def layout_of(config: VllmConfig) -> ParallelLayout:
    """Return the engine's parallel sizes. A dense model's DP replicas count as separate engines."""
    return _layout(config.parallel_config, config.model_config)


def _layout(parallel: EngineArgs | ParallelConfig, model: ModelConfig) -> ParallelLayout:
    return ParallelLayout(
        parallel.tensor_parallel_size,
        parallel.pipeline_parallel_size,
        parallel.data_parallel_size if model.is_moe else 1,
        parallel.enable_expert_parallel and model.is_moe,
        parallel.prefill_context_parallel_size,
        parallel.decode_context_parallel_size,
    )


def moe_shape_of(config: VllmConfig) -> MoEShape:
    """Return the model's MoE layers under EP as far as its config tells, which is without top-k."""
    model, parallel, ep_size = (
        config.model_config,
        config.parallel_config,
        layout_of(config).stage_size,
    )
    num_experts = model.get_num_experts() + (parallel.eplb_config.num_redundant_experts or 0)
    return MoEShape(ep_size, -(-num_experts // ep_size), 1, model.get_hidden_size())


def cp_interleave_size(config: VllmConfig) -> int:
    """Return how many consecutive tokens each DCP rank stores before the next rank's turn.

    The older flag, `--dcp-kv-cache-interleave-size`, wins, as it does in vLLM.
    """
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size == 1:
        return 1
    dcp_interleave = parallel.dcp_kv_cache_interleave_size
    return dcp_interleave if dcp_interleave > 1 else parallel.cp_kv_cache_interleave_size


def _model_sizes(model: ModelConfig) -> ModelSizes:
    def first_int(*keys: str) -> int:
        values = (getattr(model.hf_text_config, key, None) for key in keys)
        return next((value for value in values if isinstance(value, int)), 0)

    # Mamba 2 has heads, but no attention.
    num_heads = model.model_arch_config.total_num_attention_heads or first_int("num_heads")
    has_no_dense_mlp = model.is_moe and not first_int("first_k_dense_replace")
    expert_size = first_int("moe_intermediate_size", "intermediate_size")
    return ModelSizes(
        num_layers=model.get_total_num_hidden_layers(),
        num_heads=num_heads,
        num_kv_heads=1 if model.use_mla else model.get_total_num_kv_heads() or 1,
        vocab_size=pad_vocab_size(model.get_vocab_size()),
        o_proj_input_size=num_heads * (first_int("v_head_dim") or model.get_head_size()),
        intermediate_size=0 if has_no_dense_mlp else first_int("intermediate_size"),
        num_output_groups=first_int("o_groups"),
        num_experts=model.get_num_experts(),
        moe_intermediate_size=expert_size if model.is_moe else 0,
        needs_even_experts=model.hf_text_config.model_type == "gpt_oss",
        tie_word_embeddings=getattr(model.hf_text_config, "tie_word_embeddings", False),
    )


def check_parallel_arguments(arguments: EngineArgs) -> None:
    """Refuse TP and DCP sizes ahead of vLLM, whose own errors do not say which sizes would work.

    This only improves the message: `check_layout` makes the same checks later.
    """
    if max(arguments.tensor_parallel_size, arguments.decode_context_parallel_size) > 1:
        model = arguments.create_model_config()
        _require_layout(_model_sizes(model), _layout(arguments, model))


def _require_layout(sizes: ModelSizes, layout: ParallelLayout) -> None:
    require_valid_layout(sizes, layout)
    require_valid_dcp(sizes, layout)


def check_cp_interleave_size(config: VllmConfig) -> None:
    """Raise `StartupError` unless DCP's interleave size divides the KV cache's block size."""
    interleave, block_size = cp_interleave_size(config), config.cache_config.block_size
    if interleave < 1 or block_size % interleave:
        raise StartupError(
            f"--cp-kv-cache-interleave-size is {interleave}, but must divide the block size of "
            f"{block_size}."
        )


def check_layout(config: VllmConfig, settings: Settings) -> None:
    """Raise `StartupError` if the model cannot be sharded as asked, or /dev/shm is too small."""
    sizes, layout = _model_sizes(config.model_config), layout_of(config)
    if layout.world_size > 1:
        _require_layout(sizes, layout)
    require_valid_finegrained_tp(sizes, layout, settings)
    if config.parallel_config.distributed_executor_backend not in ("uni", "external_launcher"):
        _require_shm_for_message_queues()


def check_drafter_layout(config: VllmConfig, drafter: ModelConfig) -> None:
    """Raise `StartupError` if the draft model cannot be sharded like the target's last PP stage."""
    layout = replace(layout_of(config), pp_size=1)
    if not drafter.is_moe:
        layout = replace(layout, dp_size=1, use_ep=False)
    try:
        if layout.world_size > 1:
            _require_layout(_model_sizes(drafter)._replace(num_layers=1), layout)
    except StartupError as error:
        raise StartupError(f"The drafter runs on the target's ranks. For it: {error}") from None


def _require_shm_for_message_queues() -> None:
    """Refuse a /dev/shm too small for vLLM's message queues, before a worker crashes on it."""
    if _SHM_DIR.is_dir() and (free := shutil.disk_usage(_SHM_DIR).free) < _MESSAGE_QUEUE_BYTES:
        raise StartupError(
            f"vLLM's queues to its workers need {format_bytes(_MESSAGE_QUEUE_BYTES)} in "
            f"{_SHM_DIR}, which has {format_bytes(free)} free. Enlarge it, as with Docker's "
            "--shm-size=1g."
        )
