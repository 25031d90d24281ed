"""vLLM's options that Piton refuses at start-up. docs/reference/features.md lists the same."""

from collections.abc import Callable
from typing import NamedTuple

from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from vllm_piton.errors import StartupError
from vllm_piton.plugin.config.features import has_ssm_layers
from vllm_piton.plugin.config.mindspore_registry import is_mindspore
from vllm_piton.plugin.config.rope import rope_scalings_of
from vllm_piton.plugin.config.spec_methods import SPEC_METHODS, draft_kind_of


class Refusal(NamedTuple):
    feature: str
    way_out: str
    applies: Callable[[VllmConfig], object]


_PLAIN = "Choose another model"
_STATING_INTERLEAVE = "axk1", "deepseek_v3", "glm4_moe_lite"


def _turns_otherwise_than_vllm(model: ModelConfig) -> bool:
    """vLLM's DeepSeek reads neither key, but a Cell does."""
    text = model.hf_text_config
    if is_mindspore(model) or not model.use_mla:
        return False
    kind = (getattr(text, "rope_parameters", None) or {}).get("rope_type")
    in_halves = text.model_type in _STATING_INTERLEAVE and not getattr(text, "rope_interleave", 1)
    return in_halves or kind in ("linear", "llama3", "dynamic", "longrope")


UNSUPPORTED = (
    Refusal(
        "a replicated query projection",
        "Leave out `--dcp-q-replicate` and `VLLM_DCP_Q_REPLICATE`",
        lambda c: (
            c.parallel_config.decode_context_parallel_size > 1
            and (c.parallel_config.dcp_q_replicate or envs.VLLM_DCP_Q_REPLICATE)
        ),
    ),
    Refusal(
        "ranks that come and go",
        "Leave out `--enable-elastic-ep` and `--enable-fault-tolerance`",
        lambda c: c.parallel_config.enable_elastic_ep or c.parallel_config.enable_fault_tolerance,
    ),
    Refusal(
        "micro-batches",
        "Leave out `--enable-dbo` and `--ubatch-size`",
        lambda c: c.parallel_config.use_ubatching,
    ),
    Refusal(
        "sampling on several ranks",
        "Leave out `--enable-batch-sharded-sampling`, and use `mp` or `ray` as the executor",
        lambda c: (
            c.parallel_config.enable_batch_sharded_sampling
            or (
                c.parallel_config.distributed_executor_backend == "external_launcher"
                and c.parallel_config.world_size > 1
            )
        ),
    ),
    Refusal(
        "other cache types",
        "Set `--kv-cache-dtype` to `int8_per_token_head` or to the model's own type",
        lambda c: (
            {c.cache_config.cache_dtype, getattr(c.speculative_config, "kv_cache_dtype", None)}
            - {None, "auto", "int8_per_token_head", str(c.model_config.dtype)[6:]}
        ),
    ),
    Refusal(
        "other methods of speculation",
        "Choose one of " + ", ".join(f"`{each}`" for each in SPEC_METHODS),
        lambda c: c.speculative_config and not draft_kind_of(c),
    ),
    Refusal(
        "inexact acceptance of drafts",
        "Leave out `rejection_sample_method`",
        lambda c: (
            getattr(c.speculative_config, "rejection_sample_method", "") in ("synthetic", "fly")
        ),
    ),
    Refusal(
        "a quantized copy of the head for the drafter",
        "Leave out `draft_lm_head_quantization`",
        lambda c: c.speculative_config and c.speculative_config.draft_lm_head_quantization,
    ),
    Refusal(
        "cache offloading and encoder transfer",
        "Leave out `--kv-offloading-size` and `--ec-transfer-config`",
        lambda c: c.ec_transfer_config or c.cache_config.kv_offloading_size,
    ),
    Refusal(
        "weight offloading",
        "Leave out `--cpu-offload-gb` and `--offload-group-size`",
        lambda c: (
            c.offload_config.uva.cpu_offload_gb or c.offload_config.prefetch.offload_group_size
        ),
    ),
    Refusal(
        "engines for weight transfer",
        "Leave out `--weight-transfer-config`, and call `reload_weights`",
        lambda c: c.weight_transfer_config,
    ),
    Refusal(
        "prompt embeddings",
        "Leave out `--enable-prompt-embeds`",
        lambda c: c.model_config.enable_prompt_embeds,
    ),
    Refusal(
        "returning the routed experts",
        "Leave out `--enable-return-routed-experts`",
        lambda c: c.aux_output_config.enable_return_routed_experts,
    ),
    Refusal("watermarking", "Leave out `--watermark-config`", lambda c: c.watermark_config),
    Refusal(
        "sampling masks",
        "Leave out `--return-sampling-mask`",
        lambda c: c.model_config.return_sampling_mask,
    ),
    Refusal(
        "fast prefill over a shared cache",
        "Leave out `--kv-sharing-fast-prefill`",
        lambda c: c.cache_config.kv_sharing_fast_prefill,
    ),
    Refusal(
        "other attention back ends",
        "Leave out `--attention-backend`",
        lambda c: c.attention_config.backend or c.attention_config.backend_per_kind,
    ),
    Refusal(
        "other types for the indexer's cache",
        "Set `indexer_kv_dtype` to `int8` or `bf16`, or leave it out",
        lambda c: c.attention_config.indexer_kv_dtype not in ("auto", "bf16", "int8"),
    ),
    Refusal(
        "other ways to keep states",
        "Leave out `--use-replayssm` and `--prefix-match-unit`",
        lambda c: (
            has_ssm_layers(c.model_config)
            and (c.cache_config.use_replayssm or c.cache_config.prefix_match_unit)
        ),
    ),
    Refusal(
        "encoder-decoder and diffusion models",
        _PLAIN,
        lambda c: c.model_config.is_encoder_decoder or c.model_config.is_diffusion,
    ),
    Refusal(
        "chunked, reference-window and non-causal attention",
        _PLAIN,
        lambda c: (
            c.model_config.attention_chunk_size
            or c.model_config.rswa_window
            or c.attention_config.use_non_causal
        ),
    ),
    Refusal(
        "latent attention with `rope_interleave` off, or with a scaling other than YaRN",
        _PLAIN,
        lambda c: _turns_otherwise_than_vllm(c.model_config),
    ),
    # Such a prefill server leaves out the prompt's last token, and would scale for another length.
    Refusal(
        "dynamic NTK and LongRoPE with state-space layers in P/D disaggregation",
        "Pass the model's trained length as `--max-model-len`",
        lambda c: (
            c.kv_transfer_config
            and has_ssm_layers(c.model_config)
            and rope_scalings_of(c.model_config)
        ),
    ),
    Refusal(
        "dynamic NTK and LongRoPE in DeepSeek V4",
        "Pass the model's trained length as `--max-model-len`",
        lambda c: (
            c.model_config.hf_text_config.model_type == "deepseek_v4"
            and rope_scalings_of(c.model_config)
        ),
    ),
    Refusal(
        "Gemma 3n's embeddings by layer",
        _PLAIN,
        lambda c: c.model_config.hf_text_config.model_type == "gemma3n_text",
    ),
    Refusal(
        "Kimi's delta attention",
        _PLAIN,
        lambda c: c.model_config.hf_text_config.model_type == "kimi_linear",
    ),
    Refusal(
        "images whose tokens all see each other",
        "Pass `--language-model-only` to serve text",
        lambda c: c.model_config.supports_multimodal_inputs and c.model_config.is_mm_prefix_lm,
    ),
    Refusal(
        "pruning of videos",
        "Leave out `--video-pruning-rate`",
        lambda c: getattr(c.model_config.multimodal_config, "video_pruning_rate", None),
    ),
    Refusal(
        "adapters for an encoder of images",
        "Leave out `--enable-tower-connector-lora`",
        lambda c: c.lora_config and c.lora_config.enable_tower_connector_lora,
    ),
)


def refuse_unsupported(config: VllmConfig) -> None:
    for feature, way_out, applies in UNSUPPORTED:
        if applies(config):
            raise StartupError(f"Piton does not support {feature} yet. {way_out}.")
