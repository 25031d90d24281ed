"""The table of feature pairs that cannot work together.

Piton refuses such a pair at start-up, unless one of the two only tunes speed and can be left off.
The tables of docs/reference/features.md are generated from `CONFLICTS`, and `tests/pairwise`
expects every pair outside it to work.
"""

from enum import Enum
from typing import NamedTuple

from vllm.config import VllmConfig

from vllm_piton.errors import Obstacles
from vllm_piton.migration.translate import with_variable
from vllm_piton.plugin.compat.versions import vllm_rejects_lora_with_eplb
from vllm_piton.plugin.config import features as f
from vllm_piton.plugin.config.features import Feature, any_of
from vllm_piton.settings import Settings


class ConflictKind(Enum):
    """Why an engine does not have both features of a pair."""

    VLLM = "Rejected by vLLM"
    MEANINGLESS = "Has no meaning"
    DESIGN = "Limit of the feature"
    NO_EFFECT = "Served, with a note that the first has no effect"


class Conflict(NamedTuple):
    """Two features that one engine cannot have, and the sentence that tells the user why."""

    feature: Feature
    other: Feature
    kind: ConflictKind
    reason: str

    # For `ConflictKind.NO_EFFECT`: the settings that turn `feature` on.
    settings: tuple[str, ...] = ()


def _void(feature: Feature, settings: str, *others: tuple[Feature, str]) -> list[Conflict]:
    keys = tuple(settings.split())
    return [Conflict(feature, x, ConflictKind.NO_EFFECT, reason, keys) for x, reason in others]


def _with(feature: Feature, kind: ConflictKind, *others: tuple[Feature, str]) -> list[Conflict]:
    return [Conflict(feature, other, kind, reason) for other, reason in others]


_VLLM, _MEANINGLESS, _DESIGN = ConflictKind.VLLM, ConflictKind.MEANINGLESS, ConflictKind.DESIGN
_DENSE = f.MOE.negated("a dense model")
_NO_TP = f.TP.negated("`--tensor-parallel-size 1`")
_CP = any_of("context parallelism (PCP or DCP)", f.PCP, f.DCP)
_LINEAR_FEATURES = f.LORA, f.LAYER_SHARDING, f.MATMUL_ALLREDUCE, f.FLASHCOMM2, f.FINEGRAINED_TP
_LORA_SINCE_0_36 = Feature(
    "LoRA on vLLM 0.36", lambda c, s: vllm_rejects_lora_with_eplb() and c.lora_config, (f.LORA,)
)
_SEVERAL_HOSTS = Feature(
    "an engine on several hosts (`--nnodes`)", lambda c, s: c.parallel_config.nnodes_within_dp > 1
)
_UNCACHED_SSM = Feature(
    "SSM layers without prefix caching",
    lambda c, s: f.SSM.is_on(c, s) and not f.PREFIX_CACHING.is_on(c, s),
)

CONFLICTS = (
    *_with(
        f.MINDSPORE,
        _DESIGN,
        (f.BFLOAT16_ON_CPU, "MindSpore has no bfloat16 GEMM on a CPU"),
        (
            any_of("sequence parallelism or `weight_prefetch_config`", f.SP, f.WEIGHT_PREFETCH),
            "These rewrite the graph of vLLM's own linear layers",
        ),
        (
            any_of("LoRA, or a setting that shards or fuses linear layers", *_LINEAR_FEATURES),
            "These change vLLM's parallel linear layers, which a MindSpore Cell does not use",
        ),
        (f.PP, "A MindSpore Cell builds all its layers on every rank"),
        (f.EP, "A MindSpore Cell may hold its experts in parameters of its own"),
        (f.MODEL_DRAFTS, "A draft model and the hidden states that it reads are torch's"),
        (
            any_of("pooling, multimodal inputs or SSM layers", f.POOLING, f.MULTIMODAL, f.SSM),
            "A MindSpore Cell maps token ids to logits, using only paged attention",
        ),
        (f.PROMPT_EMBEDS, "A MindSpore Cell starts from token ids"),
        (f.ROUTED_EXPERTS, "A MindSpore Cell does not use vLLM's routers"),
        (f.SLEEP_MODE, "MindSpore keeps the addresses of the weights"),
        (f.BATCH_INVARIANT, "MindSpore's reduction order depends on the batch"),
    ),
    *_void(
        f.SP,
        "enable_flashcomm1 enable_sp_by_pass enable_shared_expert_dp enable_dsa_cp",
        (_NO_TP, "It splits a step's tokens among the TP ranks"),
    ),
    *_void(
        f.MATMUL_ALLREDUCE,
        "enable_matmul_allreduce",
        (_NO_TP, "No all-reduce is left to fuse"),
        (f.SP, "No all-reduce is left to fuse"),
    ),
    Conflict(
        f.FLASHCOMM2,
        f.O_PROJ_TP,
        _MEANINGLESS,
        "Each gives the output projection a group of ranks, so set only one",
    ),
    *_void(
        f.FLASHCOMM2,
        "enable_flashcomm2_parallel_size",
        (_NO_TP, "It shards `o_proj` over a subset of the TP ranks"),
    ),
    Conflict(f.EP, _DENSE, _VLLM, "There are no experts to shard"),
    Conflict(
        f.EPLB,
        f.EP.negated("TP-sharded experts"),
        _VLLM,
        "EPLB moves whole experts, so it takes `--enable-expert-parallel`",
    ),
    Conflict(f.EPLB, _LORA_SINCE_0_36, _VLLM, "vLLM 0.35 is the last release that allows the pair"),
    *_void(
        f.FINEGRAINED_TP,
        "finegrained_tp_config",
        (_DENSE, "It shards layers over the data-parallel ranks of an MoE model"),
        (f.DP.negated("`--data-parallel-size 1`"), "It shards layers over the DP ranks"),
    ),
    *_void(f.SHARED_EXPERT_DP, "enable_shared_expert_dp", (_DENSE, "There is no shared expert")),
    Conflict(
        f.OLORA_TP,
        f.DEEPSEEK_V4.negated("a model other than DeepSeek V4"),
        _MEANINGLESS,
        "It shards DeepSeek V4's grouped output projection",
    ),
    Conflict(
        f.DEEPSEEK_V4,
        any_of(
            "a separate TP size for `o_proj` or dense MLPs", f.O_PROJ_TP, f.FLASHCOMM2, f.MLP_TP
        ),
        _MEANINGLESS,
        "The model has neither layer. `olora_tensor_parallel_size` shards its output projection",
    ),
    *_void(
        f.DSA_CP,
        "enable_dsa_cp",
        (
            f.DSA.negated("a model without an indexer"),
            "It splits the tokens of the DSA indexer among the TP ranks",
        ),
        (
            f.SP.negated("no sequence parallelism"),
            "Each rank indexes the tokens that sequence parallelism gives it",
        ),
    ),
    *_void(
        f.HIERARCHICAL_MC2,
        "enable_mc2_hierarchy_comm",
        (
            f.ALL_TO_ALL.negated("a layout without all-to-all MoE dispatch"),
            "All-to-all takes `--enable-expert-parallel`, and DP, PCP or sequence parallelism",
        ),
    ),
    *_void(
        f.FUSED_MC2,
        "enable_fused_mc2",
        (f.EP.negated("TP-sharded experts"), "It sends tokens to whole experts"),
    ),
    Conflict(
        f.DCP,
        f.SLIDING_WINDOW,
        _VLLM,
        "vLLM cannot free the blocks of a sharded KV cache as the window advances",
    ),
    Conflict(
        _CP,
        any_of(
            "chunked, bidirectional-image or cross attention",
            *(f.CHUNKED_ATTENTION, f.BIDIRECTIONAL_IMAGES, f.ENCODER_DECODER),
        ),
        _DESIGN,
        "Its ranks split the keys of causal attention over one context",
    ),
    *_with(
        f.ENCODER_DECODER,
        _VLLM,
        (f.PD_DISAGGREGATION, "vLLM's scheduler cannot transfer the encoder's KV cache"),
    ),
    *_with(
        f.ENCODER_ONLY,
        _MEANINGLESS,
        (f.DCP, "An encoder has no KV cache to shard"),
        (f.PREFIX_CACHING, "Each token's hidden state depends on the tokens after it"),
    ),
    Conflict(
        f.PROMPT_EMBEDS, f.ENCODER_ONLY, _VLLM, "vLLM's encoder-only models start from token ids"
    ),
    *_with(
        f.POOLING,
        _MEANINGLESS,
        (f.SPEC_DECODE, "A pooling model generates no tokens"),
        (f.PD_DISAGGREGATION, "A pooling model has no decode phase"),
    ),
    *_with(
        f.BATCH_INVARIANT,
        _DESIGN,
        (f.MULTI_RANK_MOE, "The reduction order across ranks depends on the batch"),
        (_CP, "How a token's context is split among the ranks depends on the batch"),
    ),
    *_void(
        f.RECOMPUTE_SCHEDULER,
        "recompute_scheduler_enable",
        (
            f.KV_CONSUMER.negated("a `kv_role` other than `kv_consumer`"),
            "It is for a decode server, whose prefills run on another server",
        ),
    ),
    Conflict(
        f.SLEEP_MODE,
        f.PD_DISAGGREGATION,
        _DESIGN,
        "Other servers rely on this server's KV cache and weights",
    ),
    *_void(
        f.WEIGHT_PREFETCH,
        "weight_prefetch_config",
        (f.EAGER, "Only a captured graph tells the next weight"),
        (f.LAYER_SHARDING, "A weight cannot be prefetched while it is being broadcast"),
    ),
    *_void(
        f.KV_STORE,
        "kv_store_dir kv_offloading_size",
        (f.POOLING, "Only models that generate use a KV store"),
        (f.ENCODER_DECODER, "vLLM's scheduler cannot transfer the encoder's KV cache"),
        (_UNCACHED_SSM, "Only the prefix cache keeps the SSM state of a prefix"),
        (f.SLEEP_MODE, "Entries are named by the weights at start-up, which a trainer replaces"),
        (
            any_of("routed experts or hidden states as outputs", f.ROUTED_EXPERTS, f.HIDDEN_STATES),
            "A token that is loaded has neither",
        ),
    ),
    *_void(
        f.KV_OFFLOADING,
        "kv_offloading_size",
        (_SEVERAL_HOSTS, "The scheduler sees only the memory of its own host"),
    ),
)


def without_void_settings(config: VllmConfig, settings: Settings) -> tuple[Settings, list[str]]:
    """Return `settings` without those that have no effect on this engine, and a note for each."""
    notes: list[str] = []
    for feature, other, _, reason, keys in CONFLICTS:
        if keys and feature.is_on(config, settings) and other.is_on(config, settings):
            given = (with_variable(key) for key in keys if getattr(settings, key))
            notes += (f"{name} has no effect with {other.name}. {reason}." for name in given)
            settings = settings.with_defaults(keys)
    return settings, notes


def refuse_conflicts(config: VllmConfig, settings: Settings) -> None:
    """Raise `StartupError` with each pair in `CONFLICTS` that the engine has both of."""
    reasons = [
        f"Piton cannot run {feature.name} with {other.name}. {reason}."
        for feature, other, _, reason, _ in CONFLICTS
        if feature.is_on(config, settings) and other.is_on(config, settings)
    ]
    if reasons:
        raise Obstacles(reasons)
