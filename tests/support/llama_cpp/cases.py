"""A tiny model of each family, with the flags that it is converted and quantized with."""

from typing import NamedTuple

import transformers as hf

from tests.support.checkpoints import VOCAB_SIZE, WINDOW

# K-quants need widths that are multiples of 256.
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 50000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 6.0}
_MSCALE = {"mscale": 0.707, "mscale_all_dim": 0.707}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
_GROUPED = _EXPERTS | {
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
_MLA = (
    _SIZES
    | _GROUPED
    | {
        "num_key_value_heads": 4,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 64,
    }
)
_GDN = _SIZES | {
    "head_dim": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_theta": 1e6, "mrope_section": [6, 5, 5], "mrope_interleaved": True},
}
_GRANITE = _SIZES | {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 5000.0},
}


class Case(NamedTuple):
    config: object
    # The arguments of `llama-quantize`, with the type last, or the converter's `--outtype`. None
    # leaves the file in float16.
    quantize: str | None
    convert: str = ""
    has_sentencepiece: bool = False


def _llama():
    return hf.LlamaConfig(**_SIZES, rope_parameters=dict(_LLAMA3))


def _gpt_oss():
    rope = _YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    return hf.GptOssConfig(**_SIZES, **experts, sliding_window=WINDOW, rope_parameters=rope)


def _qwen3_5():
    return hf.Qwen3_5TextConfig(**_GDN)


def _ministral3():
    rope = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
    return hf.Ministral3Config(**_SIZES, head_dim=64, rope_parameters=rope)


CASES = {
    "llama": Case(_llama, "Q4_K_M", has_sentencepiece=True),
    "mistral": Case(
        lambda: hf.MistralConfig(**_SIZES, head_dim=128, sliding_window=None),
        "Q5_K_M",
        "--fuse-qkv",
    ),
    "qwen2": Case(lambda: hf.Qwen2Config(**_SIZES, rope_parameters=dict(_YARN)), "Q4_0"),
    "qwen3": Case(lambda: hf.Qwen3Config(**_SIZES, tie_word_embeddings=True), "Q4_1"),
    "qwen3_moe": Case(
        lambda: hf.Qwen3MoeConfig(**_SIZES, **_EXPERTS, num_experts=4, norm_topk_prob=True),
        "IQ4_XS",
    ),
    "qwen3_5": Case(_qwen3_5, "Q4_K_M"),
    "gemma3": Case(
        lambda: hf.Gemma3TextConfig(
            **_SIZES | {"num_hidden_layers": 6},
            sliding_window=WINDOW,
            rope_parameters=dict(_GEMMA_ROPE),
        ),
        "Q2_K",
        has_sentencepiece=True,
    ),
    "granite_moe": Case(lambda: hf.GraniteMoeConfig(**_GRANITE, num_local_experts=4), "IQ4_NL"),
    "deepseek_v3": Case(
        lambda: hf.DeepseekV3Config(
            **_MLA, q_lora_rank=256, scoring_func="sigmoid", rope_parameters=_YARN | _MSCALE
        ),
        "Q5_0",
    ),
    "glm4_moe": Case(
        lambda: hf.Glm4MoeConfig(
            **_SIZES | _GROUPED,
            head_dim=128,
            attention_bias=True,
            use_qk_norm=True,
            num_nextn_predict_layers=1,
        ),
        "--tensor-type ffn_up_exps=q5_k Q3_K_M",
    ),
    "gpt_oss": Case(_gpt_oss, "MXFP4_MOE"),
}
MORE_CASES = {
    "llama, widened": Case(_llama, "IQ3_S"),
    "mixtral": Case(lambda: hf.MixtralConfig(**_SIZES, num_local_experts=4), "Q3_K_S"),
    "ministral3": Case(_ministral3, "Q8_0"),
    "qwen2, fused": Case(lambda: hf.Qwen2Config(**_SIZES), "Q5_1", "--fuse-qkv"),
    "qwen3_5, float": Case(_qwen3_5, None),
    "qwen3_5_moe": Case(
        lambda: hf.Qwen3_5MoeTextConfig(
            **_GDN | _EXPERTS, num_experts=4, shared_expert_intermediate_size=256
        ),
        "Q6_K",
        "--fuse-gate-up-exps",
    ),
    "granite": Case(lambda: hf.GraniteConfig(**_GRANITE), "Q4_K_S"),
    "deepseek_v2": Case(
        lambda: hf.DeepseekV2Config(**_MLA, q_lora_rank=None, topk_method="group_limited_greedy"),
        # `llama-quantize` takes a model without `q_lora_rank` only if it has 26 or 27 layers.
        "--outtype q8_0",
    ),
    "gpt_oss, float": Case(_gpt_oss, None),
}
