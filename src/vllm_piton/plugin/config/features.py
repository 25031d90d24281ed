"""The features of an engine (TP, EP, LoRA, ...), each with its test on the `VllmConfig`.

`conflicts.py` refuses pairs of these features, and `tests/pairwise` serves the other pairs.
"""

from collections.abc import Callable, Container
from typing import NamedTuple

from vllm import envs
from vllm.config import ModelConfig, VllmConfig

from vllm_piton.plugin.config.kv_cache_dtype import QUANTIZED_KV_CACHES
from vllm_piton.plugin.config.mindspore import lacks_gemm_for
from vllm_piton.plugin.config.mindspore_registry import is_mindspore
from vllm_piton.plugin.config.parallel import layout_of
from vllm_piton.plugin.config.quantization import quant_format_of
from vllm_piton.plugin.config.spec_methods import DraftKind, draft_kind_of
from vllm_piton.settings import Settings


class Feature(NamedTuple):
    """A property of an engine that its configuration turns on or off."""

    # As it appears in an error message and in docs/reference/features.md.
    name: str
    is_on: Callable[[VllmConfig, Settings], object]
    # A derived feature is on when any of its parts is on, or, if negated, when none is.
    parts: tuple["Feature", ...] = ()
    is_negated: bool = False

    def negated(self, name: str) -> "Feature":
        """Return a feature called `name` that is on exactly when this feature is off."""
        return Feature(name, lambda c, s: not self.is_on(c, s), (self,), is_negated=True)

    def is_implied_by(self, features: Container["Feature"]) -> bool:
        """Return whether this feature is on in an engine that has exactly `features`."""
        is_present = self in features or any(part.is_implied_by(features) for part in self.parts)
        return is_present != self.is_negated


def any_of(name: str, *features: Feature) -> Feature:
    """Return a feature called `name` that is on when at least one of `features` is on."""
    return Feature(name, lambda c, s: any(part.is_on(c, s) for part in features), features)


def has_ssm_layers(model: ModelConfig) -> bool:
    """Return whether the model keeps an SSM state, as Mamba and linear-attention layers do."""
    return model.is_hybrid or model.is_attention_free


def has_bidirectional_images(model: ModelConfig) -> bool:
    """Return whether the tokens of an image all attend to each other, as in Gemma 3 and 4."""
    return model.supports_multimodal_inputs and model.is_mm_prefix_lm


def _hf_config_has(name: str, key: str) -> Feature:
    return Feature(name, lambda c, s: hasattr(c.model_config.hf_text_config, key))


def _parallelism(dimension: str) -> Feature:
    key = f"{dimension}_parallel_size"
    return Feature(f"`--{key.replace('_', '-')}`", lambda c, s: getattr(c.parallel_config, key) > 1)


def _setting(key: str) -> Feature:
    return Feature(f"`{key}`", lambda c, s: getattr(s, key))


def _finegrained_tp(layer: str) -> Feature:
    key = f"{layer}_tensor_parallel_size"
    return Feature(f"`{key}`", lambda c, s: getattr(s.finegrained_tp_config, key) > 1)


# The model.
MOE = Feature("an MoE model", lambda c, s: c.model_config.is_moe)
SLIDING_WINDOW = Feature("a sliding window", lambda c, s: c.model_config.get_sliding_window())
SSM = Feature("SSM layers", lambda c, s: has_ssm_layers(c.model_config))
DSA = _hf_config_has("sparse attention (DSA)", "index_topk")
DEEPSEEK_V4 = _hf_config_has("DeepSeek V4", "o_groups")
MULTIMODAL = Feature("multimodal inputs", lambda c, s: c.model_config.supports_multimodal_inputs)
CHUNKED_ATTENTION = Feature(
    "chunked local attention", lambda c, s: c.model_config.attention_chunk_size
)
BIDIRECTIONAL_IMAGES = Feature(
    "bidirectional attention within images", lambda c, s: has_bidirectional_images(c.model_config)
)
ENCODER_DECODER = Feature(
    "an encoder-decoder model", lambda c, s: c.model_config.is_encoder_decoder
)
POOLING = Feature("pooling", lambda c, s: c.model_config.runner_type == "pooling")
ENCODER_ONLY = Feature(
    "encoder-only attention", lambda c, s: c.model_config.attn_type == "encoder_only"
)
MINDSPORE = Feature("a MindSpore model", lambda c, s: is_mindspore(c.model_config))

# Numerics and execution.
QUANTIZED = Feature(
    "quantized weights", lambda c, s: c.model_config.quantization or quant_format_of(c.model_config)
)
QUANTIZED_KV_CACHE = Feature(
    "an 8-bit KV cache", lambda c, s: c.cache_config.cache_dtype in QUANTIZED_KV_CACHES
)
EAGER = Feature("`--enforce-eager`", lambda c, s: c.model_config.enforce_eager)
WEIGHT_PREFETCH = Feature("`weight_prefetch_config`", lambda c, s: s.weight_prefetch_config.enabled)
BATCH_INVARIANT = Feature(
    "`VLLM_BATCH_INVARIANT`", lambda c, s: envs.VLLM_BATCH_INVARIANT or s.asks_for_batch_invariance
)
BFLOAT16_ON_CPU = Feature(
    "`--dtype bfloat16` on a CPU", lambda c, s: lacks_gemm_for(c.model_config.dtype)
)

# Parallelism.
TP, PP, DP = map(_parallelism, ("tensor", "pipeline", "data"))
PCP, DCP = map(_parallelism, ("prefill_context", "decode_context"))
EP = Feature("`--enable-expert-parallel`", lambda c, s: c.parallel_config.enable_expert_parallel)
EPLB = Feature("`--enable-eplb`", lambda c, s: c.parallel_config.enable_eplb)
SP = Feature("sequence parallelism", lambda c, s: s.sequence_parallel)
LM_HEAD_TP, EMBEDDING_TP, O_PROJ_TP, MLP_TP, OLORA_TP = map(
    _finegrained_tp, ("lmhead", "embedding", "oproj", "mlp", "olora")
)
FINEGRAINED_TP = any_of(
    "`finegrained_tp_config`", LM_HEAD_TP, EMBEDDING_TP, O_PROJ_TP, MLP_TP, OLORA_TP
)
FLASHCOMM2 = _setting("enable_flashcomm2_parallel_size")
SHARED_EXPERT_DP = _setting("enable_shared_expert_dp")
LAYER_SHARDING = _setting("layer_sharding")
MATMUL_ALLREDUCE = _setting("enable_matmul_allreduce")
DSA_CP = _setting("enable_dsa_cp")
HIERARCHICAL_MC2 = _setting("enable_mc2_hierarchy_comm")
FUSED_MC2 = _setting("enable_fused_mc2")
MULTI_RANK_MOE = Feature(
    "an MoE model on several ranks of a PP stage",
    lambda c, s: c.model_config.is_moe and layout_of(c).stage_size > 1,
)
ALL_TO_ALL = Feature("all-to-all MoE dispatch", lambda c, s: layout_of(c).may_use_all_to_all(s))

# Serving.
SPEC_DECODE = Feature("speculative decoding", lambda c, s: c.speculative_config)
MODEL_DRAFTS = Feature(
    "speculative decoding other than `ngram` and `suffix`",
    lambda c, s: c.speculative_config and draft_kind_of(c) is not DraftKind.LOOKUP,
)
LORA = Feature("LoRA", lambda c, s: c.lora_config)
PREFIX_CACHING = Feature("prefix caching", lambda c, s: c.cache_config.enable_prefix_caching)
ASYNC_SCHEDULING = Feature("async scheduling", lambda c, s: c.scheduler_config.async_scheduling)
PD_DISAGGREGATION = Feature("P/D disaggregation", lambda c, s: c.kv_transfer_config)
KV_CONSUMER = Feature(
    "a `kv_consumer`", lambda c, s: getattr(c.kv_transfer_config, "kv_role", None) == "kv_consumer"
)
RECOMPUTE_SCHEDULER = _setting("recompute_scheduler_enable")
KV_OFFLOADING = Feature("`--kv-offloading-size`", lambda c, s: s.kv_offloading_size)
KV_STORE = any_of(
    "`kv_store_dir` or `--kv-offloading-size`", _setting("kv_store_dir"), KV_OFFLOADING
)
HIDDEN_STATES = Feature(
    "`extract_hidden_states`", lambda c, s: draft_kind_of(c) is DraftKind.EXTRACTION
)
PROMPT_EMBEDS = Feature(
    "`--enable-prompt-embeds`", lambda c, s: c.model_config.enable_prompt_embeds
)
ROUTED_EXPERTS = Feature(
    "`--enable-return-routed-experts`", lambda c, s: c.aux_output_config.enabled
)
SLEEP_MODE = Feature("`--enable-sleep-mode`", lambda c, s: c.model_config.enable_sleep_mode)
