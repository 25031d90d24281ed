"""The one table of features that cannot meet.

It refuses them at start-up, gives docs/reference/features.md its tables, and tells the pairwise
test what must work: everything else.
"""

from enum import Enum
from typing import NamedTuple

from vllm.config import VllmConfig

from vllm_piton.errors import StartupError
from vllm_piton.plugin.config import features as f
from vllm_piton.plugin.config.features import Feature, any_of
from vllm_piton.settings import Settings


class ConflictKind(Enum):
    VLLM = "vLLM rejects it"
    MEANINGLESS = "It has no meaning"
    DESIGN = "A limit of that feature"


class Conflict(NamedTuple):
    feature: Feature
    other: Feature
    kind: ConflictKind
    reason: str


def _with(feature: Feature, ground: ConflictKind, *others: tuple[Feature, str]) -> list[Conflict]:
    return [Conflict(feature, other, ground, reason) for other, reason in others]


_VLLM, _MEANINGLESS, _DESIGN = ConflictKind.VLLM, ConflictKind.MEANINGLESS, ConflictKind.DESIGN
_DENSE = f.MOE.negated("a model without experts")
_ONE_RANK = f.TP.negated("`--tensor-parallel-size 1`")
_CONTEXT = any_of("context parallelism", f.PCP, f.DCP)
_OWN_LAYERS = f.LORA, f.LAYER_SHARDING, f.MATMUL_ALLREDUCE, f.FLASHCOMM2, f.FINEGRAINED_TP

CONFLICTS = (
    *_with(
        f.MINDSPORE,
        _DESIGN,
        (f.BFLOAT16_ON_CPU, "MindSpore has no such matrix multiply there"),
        (
            any_of(
                "`enable_graph_mode`, sequence parallelism or `weight_prefetch_config`",
                *(f.GRAPH_MODE, f.SP, f.WEIGHT_PREFETCH),
            ),
            "They need a plan, which cannot hold MindSpore's operators",
        ),
        (f.QUANTIZED, "A Cell multiplies with float parameters"),
        (
            any_of("LoRA, or a setting that moves or fuses linear layers", *_OWN_LAYERS),
            "Those change Piton's linear layers, and a Cell has its own",
        ),
        (f.PP, "A Cell holds all its layers"),
        (f.EP, "A Cell holds all its experts"),
        (f.MODEL_DRAFTS, "A drafter and the hidden states that it reads are torch's"),
        (
            any_of("pooling, images or state-space layers", f.POOLING, f.MULTIMODAL, f.SSM),
            "A Cell goes from tokens to logits, over paged attention",
        ),
        (f.SLEEP_MODE, "MindSpore holds the addresses of the weights"),
        (f.BATCH_INVARIANT, "The order of MindSpore's sums depends on the step"),
    ),
    Conflict(
        f.SP,
        _ONE_RANK,
        _MEANINGLESS,
        "It shares out rows among the tensor-parallel ranks",
    ),
    *_with(
        f.MATMUL_ALLREDUCE,
        _MEANINGLESS,
        (_ONE_RANK, "No all-reduce is left to fuse"),
        (f.SP, "No all-reduce is left to fuse"),
    ),
    *_with(
        f.FLASHCOMM2,
        _MEANINGLESS,
        (f.O_PROJ_TP, "Each gives the output projection a group"),
        (_ONE_RANK, "It puts the output projection on fewer of the tensor-parallel ranks"),
    ),
    Conflict(f.EP, _DENSE, _VLLM, "There is no expert to place"),
    Conflict(
        f.EPLB,
        f.EP.negated("experts in slices"),
        _VLLM,
        "Only whole experts move, so it takes `--enable-expert-parallel`",
    ),
    *_with(
        f.FINEGRAINED_TP,
        _MEANINGLESS,
        (_DENSE, "It cuts layers among the data-parallel ranks of a mixture of experts"),
        (f.DP.negated("`--data-parallel-size 1`"), "It cuts layers among those ranks"),
    ),
    Conflict(f.SHARED_EXPERT_DP, _DENSE, _MEANINGLESS, "There is no shared expert"),
    Conflict(
        f.OLORA_TP,
        f.DEEPSEEK_V4.negated("a model other than DeepSeek V4"),
        _MEANINGLESS,
        "It cuts the groups of that model's output projection",
    ),
    Conflict(
        f.DEEPSEEK_V4,
        any_of("a group for `o_proj` or for dense MLPs", f.O_PROJ_TP, f.FLASHCOMM2, f.MLP_TP),
        _MEANINGLESS,
        "It has neither. `olora_tensor_parallel_size` cuts its output projection",
    ),
    *_with(
        f.DSA_CP,
        _MEANINGLESS,
        (f.DSA.negated("a model without an indexer"), "It shares out the indexer's rows"),
        (f.SP.negated("no sequence parallelism"), "It keeps to each rank's own rows"),
    ),
    Conflict(
        f.HIERARCHICAL_MC2,
        f.ALL_TO_ALL.negated("a layout whose rows never go by all-to-all"),
        _MEANINGLESS,
        "That takes `--enable-expert-parallel`, and data, prefill context or sequence parallelism",
    ),
    Conflict(
        f.DCP,
        f.SLIDING_WINDOW,
        _VLLM,
        "vLLM cannot free the blocks of a sharded cache as the window moves on",
    ),
    *_with(
        f.ENCODER_ONLY,
        _MEANINGLESS,
        (f.DCP, "It has no cache to share out"),
        (f.PREFIX_CACHING, "Each token's state depends on the later ones"),
    ),
    *_with(
        f.POOLING,
        _MEANINGLESS,
        (f.SPEC_DECODE, "It generates nothing"),
        (f.PD_DISAGGREGATION, "It has no decode phase"),
    ),
    *_with(
        f.BATCH_INVARIANT,
        _DESIGN,
        (f.MULTI_RANK_MOE, "The order of its sums depends on the step"),
        (_CONTEXT, "How a row's keys are split depends on the step"),
    ),
    Conflict(
        f.RECOMPUTE_SCHEDULER,
        f.KV_CONSUMER.negated("a server that is not only a `kv_consumer`"),
        _MEANINGLESS,
        "It is for a decode server, whose prompts are computed elsewhere",
    ),
    Conflict(
        f.SLEEP_MODE,
        f.PD_DISAGGREGATION,
        _DESIGN,
        "Other servers count on its cache, and on its weights",
    ),
    Conflict(f.WEIGHT_PREFETCH, f.EAGER, _MEANINGLESS, "Only a plan tells which weight comes next"),
    Conflict(
        f.WEIGHT_PREFETCH, f.LAYER_SHARDING, _DESIGN, "A weight cannot be fetched while it arrives"
    ),
)


def refuse_conflicts(config: VllmConfig, settings: Settings) -> None:
    for feature, other, _, reason in CONFLICTS:
        if feature.is_on(config, settings) and other.is_on(config, settings):
            raise StartupError(f"Piton cannot run {feature.name} with {other.name}. {reason}.")
