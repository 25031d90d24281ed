"""The model families that Piton reads from GGUF files, and their checkpoints' names of tensors."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from vllm_piton.quant.gguf.model import GgufModel

MODEL_NAMES = MappingProxyType(
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
)
_PROJECTIONS = "gate", "up", "down"
# Within a layer. A name with "{}" is of a stack, and takes an expert's index. A name that ends in
# "!" is of the tensor itself, and takes no ".weight" or ".bias".
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"attn_{x}_norm": f"self_attn.{x}_layernorm" for x in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in _PROJECTIONS},
    **{f"ffn_{x}_exps": f"mlp.experts.{{}}.{x}_proj" for x in _PROJECTIONS},
    **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in _PROJECTIONS},
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b": "mlp.gate.e_score_correction_bias!",
    **{f"nextn.{x}": x for x in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{x}": f"shared_head.{x}" for x in ("head", "norm")},
}
_MIXTRAL_NAMES = {
    **{
        f"ffn_{x}_exps": f"block_sparse_moe.experts.{{}}.{name}"
        for x, name in zip(_PROJECTIONS, ("w1", "w3", "w2"), strict=True)
    },
    "ffn_gate_inp": "block_sparse_moe.gate",
}
_GRANITE_MOE_NAMES = {
    **{f"ffn_{x}_exps": f"block_sparse_moe.experts.{{}}.{x}_proj" for x in _PROJECTIONS},
    "ffn_gate_inp": "block_sparse_moe.router.layer",
}
_GEMMA_NAMES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_QWEN35_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_a": "linear_attn.A_log!",
    "ssm_dt": "linear_attn.dt_bias!",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in _PROJECTIONS},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_GPT_OSS_NAMES = {"attn_sinks": "self_attn.sinks!", "ffn_gate_inp": "mlp.router"}


class Family(NamedTuple):
    """How the converter names and changes the tensors of one of llama.cpp's architectures."""

    layer_names: Mapping[str, str]
    # Whether it interleaves the two halves of each head of Q and K, for its own RoPE.
    permutes_heads: bool = False
    # Whether it adds 1 to the weights of norms.
    shifts_norms: bool = False


# By `general.architecture`.
FAMILIES = MappingProxyType(
    {
        "llama": Family(_LAYER_NAMES | _MIXTRAL_NAMES, permutes_heads=True),
        "mistral3": Family(_LAYER_NAMES, permutes_heads=True),
        "granite": Family(_LAYER_NAMES, permutes_heads=True),
        "granitemoe": Family(_LAYER_NAMES | _GRANITE_MOE_NAMES, permutes_heads=True),
        **dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), Family(_LAYER_NAMES)),
        **dict.fromkeys(
            ("qwen35", "qwen35moe"), Family(_LAYER_NAMES | _QWEN35_NAMES, shifts_norms=True)
        ),
        "gemma3": Family(_LAYER_NAMES | _GEMMA_NAMES, shifts_norms=True),
        **dict.fromkeys(("deepseek2", "glm4moe"), Family(_LAYER_NAMES)),
        "gpt-oss": Family(_LAYER_NAMES | _GPT_OSS_NAMES),
    }
)


def family_of(model: GgufModel) -> Family:
    """Return a model's family. Raise `StartupError` for any other, and for what is no model."""
    if (kind := model.text("general.type", "model")) != "model":
        raise model.error(
            f"holds no model, but is of the type {kind!r}. Name the model's own file."
        )
    if model.architecture not in FAMILIES:
        raise model.error(
            f"has the architecture {model.architecture!r}. Piton reads GGUF files of "
            f"{', '.join(FAMILIES)}. Serve the checkpoint that it was converted from instead, "
            "with --quantization int4 for the same size."
        )
    if any(key.startswith("prism.hadamard.") for key in model.metadata):
        raise model.error("has rotated weights (prism.hadamard), which Piton does not read.")
    return FAMILIES[model.architecture]
