"""The axes of the pairwise test, and the features that each choice on an axis turns on.

A case is a dict with the name of one choice for each axis, and describes one engine.
"""

from typing import NamedTuple

from vllm_piton.plugin.config import features as f
from vllm_piton.plugin.config.conflicts import CONFLICTS


class Choice(NamedTuple):
    # The label in the matrix of docs/reference/features.md.
    title: str
    features: tuple = ()
    options: dict = {}  # noqa: RUF012
    settings: dict = {}  # noqa: RUF012


def _switch(title, feature, **options):
    return {"off": Choice(""), "on": Choice(title, (feature,), options)}


def _setting(title, *features, **settings):
    return {"off": Choice(""), "on": Choice(title, features, {}, settings)}


def _finegrained_tp(title, features, *layers):
    sizes = {f"{layer}_tensor_parallel_size": 2 for layer in layers}
    return _setting(title, *features, f.FINEGRAINED_TP, finegrained_tp_config=sizes)


_EP = {"ep": True}
_EPLB = {
    "enable_eplb": True,
    "eplb_config": {"num_redundant_experts": 0, "step_interval": 4, "window_size": 4},
}
# The first choice of each axis is the default.
AXES = {
    "family": {
        "dense": Choice("Dense"),
        "sliding_window": Choice("Sliding window", (f.SLIDING_WINDOW,)),
        "mla": Choice("MLA, MoE", (f.MOE,)),
        "hybrid": Choice("SSM hybrid, MoE", (f.MOE, f.SSM)),
        "dsa": Choice("DSA", (f.MOE, f.DSA)),
        "v4": Choice("DeepSeek V4", (f.MOE, f.DSA, f.DEEPSEEK_V4, f.SLIDING_WINDOW)),
        "images": Choice("Multimodal, MoE", (f.MOE, f.MULTIMODAL)),
        "encoder": Choice("Encoder", (f.POOLING, f.ENCODER_ONLY)),
    },
    "weights": {
        "float": Choice(""),
        "fp8": Choice("FP8 weights", (f.QUANTIZED,)),
        "int4": Choice("int4 weights", (f.QUANTIZED,)),
        "w8a8": Choice("W8A8", (f.QUANTIZED,)),
    },
    "int8 kv": _switch("int8 KV cache", f.QUANTIZED_KV_CACHE, kv_cache_dtype="int8_per_token_head"),
    "eager": _switch("Eager", f.EAGER, enforce_eager=True),
    "tp": _switch("TP", f.TP, tp=2),
    "pp": _switch("PP", f.PP, pp=2),
    "dp": _switch("DP", f.DP, dp=2),
    "experts": {
        "tp": Choice(""),
        "ep": Choice("EP", (f.EP,), _EP),
        "eplb": Choice("EPLB", (f.EP, f.EPLB), _EP | _EPLB),
    },
    "pcp": _switch("PCP", f.PCP, pcp=2),
    "dcp": _switch("DCP", f.DCP, dcp=2),
    "sp": _setting("SP", f.SP, enable_flashcomm1=True),
    "vocab tp": _finegrained_tp(
        "`lm_head` and embedding TP", (f.LM_HEAD_TP, f.EMBEDDING_TP), "lmhead", "embedding"
    ),
    "projection tp": _finegrained_tp(
        "`o_proj` and MLP TP", (f.O_PROJ_TP, f.MLP_TP), "oproj", "mlp"
    ),
    "olora": _finegrained_tp("`olora` TP", (f.OLORA_TP,), "olora"),
    "flashcomm2": _setting("FlashComm2", f.FLASHCOMM2, enable_flashcomm2_parallel_size=1),
    # This setting implies sequence parallelism.
    "shared expert dp": _setting(
        "Shared expert DP", f.SHARED_EXPERT_DP, f.SP, enable_shared_expert_dp=True
    ),
    "layer sharding": _setting("Layer sharding", f.LAYER_SHARDING, layer_sharding=["o_proj"]),
    "matmul allreduce": _setting(
        "GEMM with all-reduce", f.MATMUL_ALLREDUCE, enable_matmul_allreduce=True
    ),
    "dsa cp": _setting("DSA CP", f.DSA_CP, enable_dsa_cp=True),
    "spec": {
        "none": Choice(""),
        "suffix": Choice("n-gram or suffix drafts", (f.SPEC_DECODE,)),
        "model": Choice("Draft model", (f.SPEC_DECODE, f.MODEL_DRAFTS)),
        "eagle_or_mtp": Choice("EAGLE or MTP", (f.SPEC_DECODE, f.MODEL_DRAFTS)),
    },
    "lora": _switch("LoRA", f.LORA, enable_lora=True, max_loras=2, max_lora_rank=8),
    "prefix caching": {
        "off": Choice("", (), {"enable_prefix_caching": False}),
        "on": Choice("Prefix caching", (f.PREFIX_CACHING,), {"enable_prefix_caching": True}),
    },
    "async": {
        "off": Choice("", (), {"async_scheduling": False}),
        "on": Choice("Async scheduling", (f.ASYNC_SCHEDULING,), {"async_scheduling": True}),
    },
    "pd": {
        "off": Choice(""),
        "prefill": Choice("Prefill server", (f.PD_DISAGGREGATION,)),
        "decode": Choice("Decode server", (f.PD_DISAGGREGATION, f.KV_CONSUMER)),
    },
}
_MAX_RANKS = 4


def choices_of(case):
    """Return the `Choice` that the case takes on each axis."""
    return [AXES[axis][name] for axis, name in case.items()]


def features_of(case):
    return {feature for choice in choices_of(case) for feature in choice.features}


def conflicts_in(case):
    """Return the entries of the plugin's conflict table that refuse the case."""
    enabled = features_of(case)
    return [
        conflict
        for conflict in CONFLICTS
        if conflict.feature.is_implied_by(enabled) and conflict.other.is_implied_by(enabled)
    ]


def _replicates_o_proj(case):
    """Return whether several ranks hold the same shard of `o_proj`, as layer sharding needs."""
    dp_in_lockstep = case["dp"] == "on" and f.MOE in features_of(case)
    has_finegrained_tp = "on" in (case["projection tp"], case["olora"])
    return "on" in (case["pcp"], case["flashcomm2"]) or (dp_in_lockstep and not has_finegrained_tp)


def can_be_built(case):
    """Return whether the tiny models and four ranks allow the case. This rules out no pair."""
    tp, pp, dp, pcp, dcp = (case[x] == "on" for x in ("tp", "pp", "dp", "pcp", "dcp"))
    return (
        2 ** (tp + pp + dp + pcp) <= _MAX_RANKS
        # Without PCP, DCP shards only a KV cache that the TP ranks would replicate.
        and (not dcp or pcp or (tp and case["family"] in ("mla", "dsa")))
        and (case["experts"] == "tp" or tp or dp or pcp)
        and (case["layer sharding"] == "off" or _replicates_o_proj(case))
    )
