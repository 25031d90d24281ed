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


class Ground(Enum):
    VLLM = "vLLM rejects it"
    MEANINGLESS = "It has no meaning"
    DESIGN = "A limit of that feature"


class Conflict(NamedTuple):
    feature: Feature
    other: Feature
    ground: Ground
    reason: str


def _with(feature: Feature, ground: Ground, *others: tuple[Feature, str]) -> list[Conflict]:
    return [Conflict(feature, other, ground, reason) for other, reason in others]


_VLLM, _MEANINGLESS, _DESIGN = Ground.VLLM, Ground.MEANINGLESS, Ground.DESIGN
_DENSE = f.EXPERTS.lacking("a model without experts")
_ONE_RANK = f.TENSOR.lacking("`--tensor-parallel-size 1`")
_CONTEXT = any_of("context parallelism", f.PREFILL_CONTEXT, f.DECODE_CONTEXT)
_OWN_LAYERS = f.LORA, f.LAYER_SHARDING, f.FUSED_REDUCTION, f.FLASHCOMM2, f.FINE_GRAINED

CONFLICTS = (
    *_with(
        f.MINDSPORE,
        _DESIGN,
        (f.BFLOAT16_ON_CPU, "MindSpore has no such matrix multiply there"),
        (
            any_of(
                "`enable_graph_mode`, sequence parallelism or `weight_prefetch_config`",
                *(f.GRAPH_MODE, f.SEQUENCE, f.PREFETCH),
            ),
            "They need a plan, which cannot hold MindSpore's operators",
        ),
        (f.QUANTIZED, "A Cell multiplies with float parameters"),
        (
            any_of("LoRA, or a setting that moves or fuses linear layers", *_OWN_LAYERS),
            "Those change Piton's linear layers, and a Cell has its own",
        ),
        (f.STAGES, "A Cell holds all its layers"),
        (f.WHOLE_EXPERTS, "A Cell holds all its experts"),
        (f.MODEL_DRAFTS, "A drafter and the hidden states that it reads are torch's"),
        (
            any_of("pooling, images or state-space layers", f.POOLING, f.IMAGES, f.STATES),
            "A Cell goes from tokens to logits, over paged attention",
        ),
        (f.SLEEP, "MindSpore holds the addresses of the weights"),
        (f.INVARIANCE, "The order of MindSpore's sums depends on the step"),
    ),
    Conflict(
        f.SEQUENCE,
        _ONE_RANK,
        _MEANINGLESS,
        "It shares out rows among the tensor-parallel ranks",
    ),
    *_with(
        f.FUSED_REDUCTION,
        _MEANINGLESS,
        (_ONE_RANK, "No all-reduce is left to fuse"),
        (f.SEQUENCE, "No all-reduce is left to fuse"),
    ),
    *_with(
        f.FLASHCOMM2,
        _MEANINGLESS,
        (f.OWN_PROJECTION, "Each gives the output projection a group"),
        (_ONE_RANK, "It puts the output projection on fewer of the tensor-parallel ranks"),
    ),
    Conflict(f.WHOLE_EXPERTS, _DENSE, _VLLM, "There is no expert to place"),
    Conflict(
        f.BALANCING,
        f.WHOLE_EXPERTS.lacking("experts in slices"),
        _VLLM,
        "Only whole experts move, so it takes `--enable-expert-parallel`",
    ),
    *_with(
        f.FINE_GRAINED,
        _MEANINGLESS,
        (_DENSE, "It cuts layers among the data-parallel ranks of a mixture of experts"),
        (f.DATA.lacking("`--data-parallel-size 1`"), "It cuts layers among those ranks"),
    ),
    Conflict(f.WHOLE_SHARED_EXPERTS, _DENSE, _MEANINGLESS, "There is no shared expert"),
    Conflict(
        f.OWN_GROUPED_OUTPUT,
        f.DEEPSEEK_V4.lacking("a model other than DeepSeek V4"),
        _MEANINGLESS,
        "It cuts the groups of that model's output projection",
    ),
    Conflict(
        f.DEEPSEEK_V4,
        any_of("a group for `o_proj` or for dense MLPs", f.OWN_PROJECTION, f.FLASHCOMM2, f.OWN_MLP),
        _MEANINGLESS,
        "It has neither. `olora_tensor_parallel_size` cuts its output projection",
    ),
    *_with(
        f.SHARED_INDEXING,
        _MEANINGLESS,
        (f.INDEXER.lacking("a model without an indexer"), "It shares out the indexer's rows"),
        (f.SEQUENCE.lacking("no sequence parallelism"), "It keeps to each rank's own rows"),
    ),
    Conflict(
        f.HIERARCHICAL_MC2,
        f.ALL_TO_ALL.lacking("a layout whose rows never go by all-to-all"),
        _MEANINGLESS,
        "That takes `--enable-expert-parallel`, and data, prefill context or sequence parallelism",
    ),
    Conflict(
        f.DECODE_CONTEXT,
        f.WINDOWS,
        _VLLM,
        "vLLM cannot free the blocks of a sharded cache as the window moves on",
    ),
    *_with(
        f.ENCODER,
        _MEANINGLESS,
        (f.DECODE_CONTEXT, "It has no cache to share out"),
        (f.PREFIX_CACHING, "Each token's state depends on the later ones"),
    ),
    *_with(
        f.POOLING,
        _MEANINGLESS,
        (f.SPECULATION, "It generates nothing"),
        (f.SPLIT, "It has no decode phase"),
    ),
    *_with(
        f.INVARIANCE,
        _DESIGN,
        (f.SPREAD_EXPERTS, "The order of its sums depends on the step"),
        (_CONTEXT, "How a row's keys are split depends on the step"),
    ),
    Conflict(
        f.RECOMPUTING,
        f.DECODE_ONLY.lacking("a server that is not only a `kv_consumer`"),
        _MEANINGLESS,
        "It is for a decode server, whose prompts are computed elsewhere",
    ),
    Conflict(f.SLEEP, f.SPLIT, _DESIGN, "Other servers count on its cache, and on its weights"),
    Conflict(f.PREFETCH, f.EAGER, _MEANINGLESS, "Only a plan tells which weight comes next"),
    Conflict(f.PREFETCH, f.LAYER_SHARDING, _DESIGN, "A weight cannot be fetched while it arrives"),
)


def refuse_conflicts(config: VllmConfig, settings: Settings) -> None:
    for feature, other, _, reason in CONFLICTS:
        if feature.is_on(config, settings) and other.is_on(config, settings):
            raise StartupError(f"Piton cannot run {feature.name} with {other.name}. {reason}.")
