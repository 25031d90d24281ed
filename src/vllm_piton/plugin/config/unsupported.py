"""The vLLM options and model kinds that Piton does not support, and refuses at start-up.

An option belongs here if ignoring it would change the answer or break a promise to the user. One
that only tunes speed belongs in `ignored.py`. docs/reference/features.md repeats this table.
"""

from collections.abc import Callable
from typing import NamedTuple

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.config import iter_rope_parameters

from vllm_piton.errors import Obstacles
from vllm_piton.plugin.config.features import has_bidirectional_images, has_ssm_layers
from vllm_piton.plugin.config.kv_cache_dtype import FP8_SPELLINGS, INT8_KV_CACHE
from vllm_piton.plugin.config.mindspore_registry import is_mindspore
from vllm_piton.plugin.config.rope import rope_scalings_of
from vllm_piton.plugin.config.spec_methods import SPEC_METHODS, draft_kind_of


class Refusal(NamedTuple):
    """An unsupported feature, the advice for its user, and its test on the `VllmConfig`."""

    feature: str
    way_out: str
    applies: Callable[[VllmConfig], object]


_LEAVE_OUT = "Leave the option out"
_OTHER_MODEL = "Choose another model"
_TRAINED_LENGTH = "Pass the model's trained length as `--max-model-len`"
_HAVE_ROPE_INTERLEAVE = "axk1", "deepseek_v3", "glm4_moe_lite"


def _has_mla_rope_that_vllm_misreads(model: ModelConfig) -> bool:
    """Whether vLLM's MLA model would ignore the config's `rope_interleave` or RoPE type.

    The MindSpore models read both.
    """
    hf_config = model.hf_text_config
    if is_mindspore(model) or not model.use_mla:
        return False
    rope_type = (getattr(hf_config, "rope_parameters", None) or {}).get("rope_type")
    is_interleaved = getattr(hf_config, "rope_interleave", True)
    is_neox_style = hf_config.model_type in _HAVE_ROPE_INTERLEAVE and not is_interleaved
    return is_neox_style or rope_type in ("linear", "llama3", "dynamic", "longrope")


def _is_minimax_m3(model: ModelConfig) -> bool:
    return model.hf_config.model_type.startswith("minimax_m3")


def _has_context_parallelism(config: VllmConfig) -> bool:
    parallel = config.parallel_config
    return parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size > 1


def _unsupported_kv_cache_dtypes(config: VllmConfig) -> set[str | None]:
    draft_dtype = getattr(config.speculative_config, "kv_cache_dtype", None)
    model_dtype = str(config.model_config.dtype).removeprefix("torch.")
    supported = {None, "auto", INT8_KV_CACHE, *FP8_SPELLINGS, model_dtype}
    return {config.cache_config.cache_dtype, draft_dtype} - supported


# `getattr` covers both a section that is None and an option that the older vLLM lacks.
UNSUPPORTED = (
    Refusal(
        "a replicated query projection in DCP (`--dcp-q-replicate`, `VLLM_DCP_Q_REPLICATE`)",
        _LEAVE_OUT,
        lambda c: (
            c.parallel_config.decode_context_parallel_size > 1
            and (c.parallel_config.dcp_q_replicate or envs.VLLM_DCP_Q_REPLICATE)
        ),
    ),
    Refusal(
        "elastic expert parallelism (`--enable-elastic-ep`)",
        _LEAVE_OUT,
        lambda c: c.parallel_config.enable_elastic_ep,
    ),
    Refusal(
        "fault tolerance (`--enable-fault-tolerance`)",
        _LEAVE_OUT,
        lambda c: c.parallel_config.enable_fault_tolerance,
    ),
    Refusal(
        "dual-batch overlap and micro-batching (`--enable-dbo`, `--ubatch-size`)",
        _LEAVE_OUT,
        lambda c: c.parallel_config.use_ubatching,
    ),
    Refusal(
        "batch-sharded sampling (`--enable-batch-sharded-sampling`)",
        _LEAVE_OUT,
        lambda c: c.parallel_config.enable_batch_sharded_sampling,
    ),
    Refusal(
        "the `external_launcher` executor on several ranks",
        "Set `--distributed-executor-backend` to `mp` or `ray`",
        lambda c: (
            c.parallel_config.distributed_executor_backend == "external_launcher"
            and c.parallel_config.world_size > 1
        ),
    ),
    Refusal(
        "other KV cache dtypes, such as NVFP4 (`--kv-cache-dtype`)",
        "Set it to `auto`, `fp8` or `int8_per_token_head`",
        _unsupported_kv_cache_dtypes,
    ),
    Refusal(
        "an 8-bit SSM state (`--mamba-ssm-cache-dtype`)",
        "Set it to `auto`, `float32`, `bfloat16` or `float16`",
        lambda c: c.cache_config.mamba_ssm_cache_dtype in ("int8", "fp8"),
    ),
    Refusal(
        "other speculative decoding methods (`method` in `--speculative-config`)",
        "Choose one of " + ", ".join(f"`{method}`" for method in SPEC_METHODS),
        lambda c: c.speculative_config and not draft_kind_of(c),
    ),
    Refusal(
        "inexact acceptance of draft tokens (`rejection_sample_method` `synthetic` or `fly`)",
        _LEAVE_OUT,
        lambda c: (
            getattr(c.speculative_config, "rejection_sample_method", "") in ("synthetic", "fly")
        ),
    ),
    Refusal(
        "a quantized `lm_head` for the drafter (`draft_lm_head_quantization`)",
        _LEAVE_OUT,
        lambda c: c.speculative_config and c.speculative_config.draft_lm_head_quantization,
    ),
    Refusal(
        "KV cache checksums (`enable_kv_checksum` in `--kv-transfer-config`)",
        _LEAVE_OUT,
        lambda c: getattr(c.kv_transfer_config, "enable_kv_checksum", False),
    ),
    Refusal(
        "encoder cache transfer (`--ec-transfer-config`)",
        _LEAVE_OUT,
        lambda c: c.ec_transfer_config,
    ),
    Refusal(
        "weight offloading (`--cpu-offload-gb`, `--offload-group-size`)",
        _LEAVE_OUT,
        lambda c: (
            c.offload_config.uva.cpu_offload_gb or c.offload_config.prefetch.offload_group_size
        ),
    ),
    Refusal(
        "weight transfer engines (`--weight-transfer-config`)",
        "Leave the option out, and call `reload_weights`",
        lambda c: c.weight_transfer_config,
    ),
    Refusal(
        "copying weights between engines (`--model-share-config`, `--load-format model_share`)",
        "Leave the option out, and load from the checkpoint",
        lambda c: (
            getattr(c, "model_share_config", None) or c.load_config.load_format == "model_share"
        ),
    ),
    Refusal("watermarking (`--watermark-config`)", _LEAVE_OUT, lambda c: c.watermark_config),
    Refusal(
        "returning sampling masks (`--return-sampling-mask`)",
        _LEAVE_OUT,
        lambda c: c.model_config.return_sampling_mask,
    ),
    Refusal(
        "fast prefill for layers that share a KV cache (`--kv-sharing-fast-prefill`)",
        _LEAVE_OUT,
        lambda c: c.cache_config.kv_sharing_fast_prefill,
    ),
    Refusal(
        "other dtypes for the DSA indexer's KV cache (`indexer_kv_dtype`)",
        "Set it to `int8`, `fp8` or `bf16`, or leave it out",
        lambda c: c.attention_config.indexer_kv_dtype not in ("auto", "bf16", "int8", "fp8"),
    ),
    Refusal(
        "ReplaySSM and sub-block prefix hits for SSMs (`--use-replayssm`, `--prefix-match-unit`)",
        _LEAVE_OUT,
        lambda c: (
            has_ssm_layers(c.model_config)
            and (c.cache_config.use_replayssm or c.cache_config.prefix_match_unit)
        ),
    ),
    Refusal(
        "diffusion models, and encoder-decoder models other than Whisper",
        _OTHER_MODEL,
        lambda c: (
            c.model_config.is_diffusion
            or (
                c.model_config.is_encoder_decoder
                and c.model_config.hf_config.model_type != "whisper"
            )
        ),
    ),
    Refusal(
        "reference sliding windows (R-SWA) and non-causal decoders",
        _OTHER_MODEL,
        lambda c: c.model_config.rswa_window or c.attention_config.use_non_causal,
    ),
    Refusal(
        "MLA with `rope_interleave` off, or with a RoPE scaling other than YaRN",
        _OTHER_MODEL,
        lambda c: _has_mla_rope_that_vllm_misreads(c.model_config),
    ),
    # Such a prefill server leaves out the prompt's last token, and would scale for another length.
    Refusal(
        "dynamic NTK and LongRoPE with SSM layers in P/D disaggregation",
        _TRAINED_LENGTH,
        lambda c: (
            c.kv_transfer_config
            and has_ssm_layers(c.model_config)
            and rope_scalings_of(c.model_config)
        ),
    ),
    Refusal(
        "dynamic NTK and LongRoPE in DeepSeek V4",
        _TRAINED_LENGTH,
        lambda c: (
            c.model_config.hf_text_config.model_type == "deepseek_v4"
            and rope_scalings_of(c.model_config)
        ),
    ),
    Refusal(
        "bidirectional attention over images or prompts, except in Gemma 3 and 4",
        "Pass `--language-model-only`, or choose another model",
        lambda c: (
            has_bidirectional_images(c.model_config)
            and not c.model_config.hf_config.model_type.startswith("gemma")
        ),
    ),
    Refusal(
        "`--long-prefill-token-threshold` with images whose tokens all attend to each other",
        _LEAVE_OUT,
        lambda c: (
            has_bidirectional_images(c.model_config)
            and c.scheduler_config.long_prefill_token_threshold
        ),
    ),
    Refusal(
        "RoPE scaling in MiMo V2, which vLLM's code for it ignores",
        "Remove the scaling from the config",
        lambda c: (
            c.model_config.hf_text_config.model_type.startswith("mimo_v2")
            and any(
                x.get("rope_type", "default") != "default"
                for x in iter_rope_parameters(c.model_config.hf_text_config)
            )
        ),
    ),
    Refusal(
        "Gemma 3n with its image and audio towers",
        _OTHER_MODEL,
        lambda c: c.model_config.hf_config.model_type == "gemma3n",
    ),
    Refusal(
        "sparse attention (DSA) in Kimi's models",
        _OTHER_MODEL,
        lambda c: getattr(c.model_config.hf_text_config, "dsa_config", None),
    ),
    Refusal(
        "context parallelism (PCP or DCP) with MiniMax M3's block-sparse attention",
        "Use tensor, pipeline or data parallelism",
        lambda c: _is_minimax_m3(c.model_config) and _has_context_parallelism(c),
    ),
    # That back end would attend to all keys.
    Refusal(
        "MiniMax M3 with `--model-impl transformers`",
        _LEAVE_OUT,
        lambda c: _is_minimax_m3(c.model_config) and c.model_config.using_transformers_backend(),
    ),
    Refusal(
        "MiniMax M3's MTP modules (`method` `mtp` in `--speculative-config`)",
        "Choose `eagle3`, `ngram` or `suffix`",
        lambda c: (
            _is_minimax_m3(c.model_config) and getattr(c.speculative_config, "method", "") == "mtp"
        ),
    ),
    Refusal(
        "video token pruning (`--video-pruning-rate`)",
        _LEAVE_OUT,
        lambda c: getattr(c.model_config.multimodal_config, "video_pruning_rate", None),
    ),
    Refusal(
        "LoRA on the vision tower and connector (`--enable-tower-connector-lora`)",
        _LEAVE_OUT,
        lambda c: c.lora_config and c.lora_config.enable_tower_connector_lora,
    ),
)


def refuse_unsupported(config: VllmConfig) -> None:
    """Raise `StartupError` with each entry of `UNSUPPORTED` that the engine asks for."""
    refused = [refusal for refusal in UNSUPPORTED if refusal.applies(config)]
    if refused:
        raise Obstacles([f"Piton does not support {x.feature}. {x.way_out}." for x in refused])
