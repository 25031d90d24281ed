"""The choices that make an engine, and the features of the plugin's table that each turns on."""

from typing import NamedTuple

from vllm_piton.plugin.config import features as f
from vllm_piton.plugin.config.conflicts import CONFLICTS


class Choice(NamedTuple):
    # In the docs' matrix.
    title: str
    features: tuple = ()
    options: dict = {}  # noqa: RUF012
    settings: dict = {}  # noqa: RUF012


def _switch(title, feature, **options):
    return {"off": Choice(""), "on": Choice(title, (feature,), options)}


def _setting(title, *features, **settings):
    return {"off": Choice(""), "on": Choice(title, features, {}, settings)}


def _own(title, features, *layers):
    sizes = {f"{layer}_tensor_parallel_size": 2 for layer in layers}
    return _setting(title, *features, f.FINEGRAINED_TP, finegrained_tp_config=sizes)


_WHOLE = {"ep": True}
_BALANCED = {
    "enable_eplb": True,
    "eplb_config": {"num_redundant_experts": 0, "step_interval": 4, "window_size": 4},
}
# The first choice of each is the plain one.
AXES = {
    "family": {
        "dense": Choice("Dense"),
        "windows": Choice("Sliding windows", (f.SLIDING_WINDOW,)),
        "latent": Choice("Latent attention, experts", (f.MOE,)),
        "hybrid": Choice("Hybrid, experts", (f.MOE, f.SSM)),
        "sparse": Choice("Sparse attention", (f.MOE, f.DSA)),
        "v4": Choice("DeepSeek V4", (f.MOE, f.DSA, f.DEEPSEEK_V4, f.SLIDING_WINDOW)),
        "images": Choice("Images, experts", (f.MOE, f.MULTIMODAL)),
        "encoder": Choice("Encoder", (f.POOLING, f.ENCODER_ONLY)),
    },
    "weights": {
        "float": Choice(""),
        "fp8": Choice("FP8 weights", (f.QUANTIZED,)),
        "int4": Choice("int4 weights", (f.QUANTIZED,)),
        "w8a8": Choice("W8A8", (f.QUANTIZED,)),
    },
    "int8 cache": _switch("int8 cache", f.INT8_KV_CACHE, kv_cache_dtype="int8_per_token_head"),
    "eager": _switch("Eager", f.EAGER, enforce_eager=True),
    "tp": _switch("Tensor", f.TP, tp=2),
    "pp": _switch("Pipeline", f.PP, pp=2),
    "dp": _switch("Data", f.DP, dp=2),
    "experts": {
        "sliced": Choice(""),
        "whole": Choice("Expert", (f.EP,), _WHOLE),
        "balanced": Choice("Balanced experts", (f.EP, f.EPLB), _WHOLE | _BALANCED),
    },
    "pcp": _switch("Prefill context", f.PCP, pcp=2),
    "dcp": _switch("Decode context", f.DCP, dcp=2),
    "sp": _setting("Sequence", f.SP, enable_flashcomm1=True),
    "vocabulary": _own(
        "Own head and embedding", (f.LM_HEAD_TP, f.EMBEDDING_TP), "lmhead", "embedding"
    ),
    "projections": _own("Own `o_proj` and MLP", (f.O_PROJ_TP, f.MLP_TP), "oproj", "mlp"),
    "olora": _own("Own `olora`", (f.OLORA_TP,), "olora"),
    "flashcomm2": _setting("FlashComm2", f.FLASHCOMM2, enable_flashcomm2_parallel_size=1),
    # That setting implies sequence parallelism.
    "shared": _setting(
        "Whole shared experts", f.SHARED_EXPERT_DP, f.SP, enable_shared_expert_dp=True
    ),
    "streamed": _setting("Layer sharding", f.LAYER_SHARDING, layer_sharding=["o_proj"]),
    "fused": _setting("Fused all-reduce", f.MATMUL_ALLREDUCE, enable_matmul_allreduce=True),
    "indexing": _setting("Shared indexing", f.DSA_CP, enable_dsa_cp=True),
    "drafts": {
        "none": Choice(""),
        "lookup": Choice("Lookup drafts", (f.SPEC_DECODE,)),
        "model": Choice("Draft model", (f.SPEC_DECODE, f.MODEL_DRAFTS)),
        "head": Choice("EAGLE or MTP", (f.SPEC_DECODE, f.MODEL_DRAFTS)),
    },
    "lora": _switch("LoRA", f.LORA, enable_lora=True, max_loras=2, max_lora_rank=8),
    "prefixes": {
        "off": Choice("", (), {"enable_prefix_caching": False}),
        "on": Choice("Prefix caching", (f.PREFIX_CACHING,), {"enable_prefix_caching": True}),
    },
    "async": {
        "off": Choice("", (), {"async_scheduling": False}),
        "on": Choice("Async scheduling", (f.ASYNC_SCHEDULING,), {"async_scheduling": True}),
    },
    "split": {
        "off": Choice(""),
        "prefill": Choice("Prefill server", (f.PD_DISAGGREGATION,)),
        "decode": Choice("Decode server", (f.PD_DISAGGREGATION, f.KV_CONSUMER)),
    },
}
_MOST_RANKS = 4


def choices_of(row):
    """A row has a choice's name for each axis."""
    return [AXES[axis][name] for axis, name in row.items()]


def features_of(row):
    return {feature for choice in choices_of(row) for feature in choice.features}


def conflicts_in(row):
    on = features_of(row)
    return [
        each
        for each in CONFLICTS
        if each.feature.is_implied_by(on) and each.other.is_implied_by(on)
    ]


def _has_copies(row):
    """Whether several of an engine's ranks hold the same slice of the output projection."""
    in_step = row["dp"] == "on" and f.MOE in features_of(row)
    is_cut = "on" in (row["projections"], row["olora"])
    return "on" in (row["pcp"], row["flashcomm2"]) or (in_step and not is_cut)


def can_be_built(row):
    """Whether the tiny models have the sizes, and the machine the room. It rules out no pair."""
    tp, pp, dp, pcp, dcp = (row[x] == "on" for x in ("tp", "pp", "dp", "pcp", "dcp"))
    return (
        2 ** (tp + pp + dp + pcp) <= _MOST_RANKS
        # Tensor-parallel ranks share out only what each would have a copy of.
        and (not dcp or pcp or (tp and row["family"] in ("latent", "sparse")))
        and (row["experts"] == "sliced" or tp or dp or pcp)
        and (row["streamed"] == "off" or _has_copies(row))
    )
