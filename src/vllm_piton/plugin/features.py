"""The one table of what Piton refuses at start-up. docs/features.md lists the same rows."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from vllm import envs
from vllm.config import VllmConfig

from vllm_piton.errors import StartupError
from vllm_piton.plugin.layout import layout_of
from vllm_piton.plugin.mindspore.configuration import lacks_multiply_for
from vllm_piton.plugin.mindspore.registry import is_mindspore
from vllm_piton.plugin.quantization import format_of
from vllm_piton.plugin.speculation.methods import METHODS, Kind, kind_of
from vllm_piton.settings import Settings


class Refusal(NamedTuple):
    feature: str
    way_out: str
    applies: Callable[[VllmConfig], object]


_PLAIN = "Choose another model"


def _has_states(config: VllmConfig) -> bool:
    return config.model_config.is_hybrid or config.model_config.is_attention_free


NOT_BUILT = (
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
        "Choose one of " + ", ".join(f"`{each}`" for each in METHODS),
        lambda c: c.speculative_config and not kind_of(c),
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
            _has_states(c) and (c.cache_config.use_replayssm or c.cache_config.prefix_match_unit)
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
        "Gemma 3n's embeddings by layer",
        _PLAIN,
        lambda c: c.model_config.hf_text_config.model_type == "gemma3n_text",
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


def refuse_unbuilt(config: VllmConfig) -> None:
    for feature, way_out, applies in NOT_BUILT:
        if applies(config):
            raise StartupError(f"Piton does not support {feature} yet. {way_out}.")


class Conflict(NamedTuple):
    feature: str
    other: str
    reason: str
    applies: Callable[[VllmConfig, Settings], object]


_SEQUENCE = "sequence parallelism"

CONFLICTS = (
    Conflict(
        _SEQUENCE,
        "`--tensor-parallel-size 1`",
        "It shares out the rows among the tensor-parallel ranks",
        lambda c, s: s.sequence_parallel and c.parallel_config.tensor_parallel_size == 1,
    ),
    Conflict(
        _SEQUENCE,
        "`--enforce-eager`",
        "It is a pass over the graph",
        lambda c, s: s.sequence_parallel and c.model_config.enforce_eager,
    ),
    Conflict(
        "`enable_matmul_allreduce`",
        f"{_SEQUENCE} or `--tensor-parallel-size 1`",
        "No all-reduce is left to fuse",
        lambda c, s: (
            s.enable_matmul_allreduce
            and (s.sequence_parallel or c.parallel_config.tensor_parallel_size == 1)
        ),
    ),
    Conflict(
        "`enable_flashcomm2_parallel_size`",
        "`oproj_tensor_parallel_size`",
        "Each gives the output projection a group",
        lambda c, s: (
            s.enable_flashcomm2_parallel_size and s.finegrained_tp_config.oproj_tensor_parallel_size
        ),
    ),
    Conflict(
        "`VLLM_BATCH_INVARIANT`",
        "a mixture of experts on several ranks of a stage",
        "The order of its sums depends on the step",
        lambda c, s: (
            envs.VLLM_BATCH_INVARIANT and c.model_config.is_moe and layout_of(c).stage_size > 1
        ),
    ),
    Conflict(
        "`VLLM_BATCH_INVARIANT`",
        "context parallelism",
        "How a row's keys are split depends on the step",
        lambda c, s: envs.VLLM_BATCH_INVARIANT and layout_of(c).context * layout_of(c).cache > 1,
    ),
    Conflict(
        "`--decode-context-parallel-size`",
        "a sliding window",
        "vLLM cannot free the blocks of a sharded cache as the window moves on",
        lambda c, s: layout_of(c).cache > 1 and c.model_config.get_sliding_window(),
    ),
    Conflict(
        "`enable_mc2_hierarchy_comm`",
        "a layout whose rows never go by all-to-all",
        f"That takes `--enable-expert-parallel`, and data, prefill context or {_SEQUENCE}",
        lambda c, s: s.enable_mc2_hierarchy_comm and not layout_of(c).may_spread_rows(s),
    ),
    Conflict(
        "`recompute_scheduler_enable`",
        "a server that is not only a `kv_consumer`",
        "It is for a decode server, whose prompts are computed elsewhere",
        lambda c, s: (
            s.recompute_scheduler_enable
            and (not c.kv_transfer_config or c.kv_transfer_config.kv_role != "kv_consumer")
        ),
    ),
    Conflict(
        "`enable_dsa_cp`",
        f"a model without an indexer, or without {_SEQUENCE}",
        "It shares out the indexer's rows among the tensor-parallel ranks",
        lambda c, s: (
            s.enable_dsa_cp
            and not (s.sequence_parallel and hasattr(c.model_config.hf_text_config, "index_topk"))
        ),
    ),
    Conflict(
        "`olora_tensor_parallel_size`",
        "a model other than DeepSeek V4",
        "It cuts the groups of that model's output projection",
        lambda c, s: (
            s.finegrained_tp_config.olora_tensor_parallel_size > 1
            and not hasattr(c.model_config.hf_text_config, "o_groups")
        ),
    ),
    Conflict(
        "LoRA",
        "layers on groups of their own",
        "Those take other rows than the step's, with adapters that this rank may lack",
        lambda c, s: c.lora_config and s.moves_linear_layers,
    ),
    Conflict(
        "images",
        "`embedding_tensor_parallel_size`",
        "Only the engine with an image would look up its step's tokens a second time",
        lambda c, s: (
            c.model_config.supports_multimodal_inputs
            and s.finegrained_tp_config.embedding_tensor_parallel_size > 1
        ),
    ),
    Conflict(
        "encoder-only attention",
        "context parallelism",
        "It has no cache, and each row needs all the others",
        lambda c, s: (
            c.model_config.attn_type == "encoder_only"
            and layout_of(c).context * layout_of(c).cache > 1
        ),
    ),
    Conflict(
        "`--enable-sleep-mode`",
        "split serving",
        "Other servers count on its cache, and on its weights",
        lambda c, s: c.model_config.enable_sleep_mode and c.kv_transfer_config,
    ),
    Conflict(
        "`weight_prefetch_config`",
        "`layer_sharding`",
        "A weight cannot be fetched while it arrives",
        lambda c, s: s.weight_prefetch_config.enabled and s.layer_sharding,
    ),
)


def _with_mindspore(
    other: str, reason: str, applies: Callable[[VllmConfig, Settings], object]
) -> Conflict:
    return Conflict(
        "a MindSpore model",
        other,
        reason,
        lambda c, s: is_mindspore(c.model_config) and applies(c, s),
    )


MINDSPORE_CONFLICTS = (
    _with_mindspore(
        "`--dtype bfloat16` on a CPU",
        "MindSpore has no such matrix multiply there",
        lambda c, s: lacks_multiply_for(c.model_config.dtype),
    ),
    _with_mindspore(
        f"`enable_graph_mode`, {_SEQUENCE} or `weight_prefetch_config`",
        "They need a plan, which cannot hold MindSpore's operators",
        lambda c, s: s.enable_graph_mode or s.sequence_parallel or s.weight_prefetch_config.enabled,
    ),
    _with_mindspore(
        "quantized weights",
        "A Cell multiplies with float parameters",
        lambda c, s: c.model_config.quantization or format_of(c.model_config),
    ),
    _with_mindspore(
        "LoRA, `layer_sharding`, `enable_matmul_allreduce` or layers on groups of their own",
        "Those change Piton's linear layers, and a Cell has its own",
        lambda c, s: (
            c.lora_config
            or s.layer_sharding
            or s.enable_matmul_allreduce
            or s.enable_flashcomm2_parallel_size
            or max(s.finegrained_tp_config.model_dump().values()) > 1
        ),
    ),
    _with_mindspore(
        "`--pipeline-parallel-size` or `--enable-expert-parallel`",
        "A Cell holds all its layers and experts",
        lambda c, s: (
            c.parallel_config.pipeline_parallel_size > 1 or c.parallel_config.enable_expert_parallel
        ),
    ),
    _with_mindspore(
        "speculation other than `ngram` and `suffix`",
        "A drafter and the hidden states that it reads are torch's",
        lambda c, s: c.speculative_config and kind_of(c) is not Kind.LOOKUP,
    ),
    _with_mindspore(
        "pooling, images or state-space layers",
        "A Cell goes from tokens to logits, over paged attention",
        lambda c, s: (
            c.model_config.runner_type != "generate"
            or c.model_config.supports_multimodal_inputs
            or c.model_config.uses_mrope
            or _has_states(c)
        ),
    ),
    _with_mindspore(
        "`--enable-sleep-mode`",
        "MindSpore holds the addresses of the weights",
        lambda c, s: c.model_config.enable_sleep_mode,
    ),
    _with_mindspore(
        "`VLLM_BATCH_INVARIANT`",
        "The order of MindSpore's sums depends on the step",
        lambda c, s: envs.VLLM_BATCH_INVARIANT,
    ),
)


def refuse_conflicts(config: VllmConfig, settings: Settings, table: Iterable[Conflict]) -> None:
    for feature, other, reason, applies in table:
        if applies(config, settings):
            raise StartupError(f"Piton cannot run {feature} with {other}. {reason}.")
