"""Reads from a model's config whether its RoPE depends on the sequence length.

Two types do: dynamic NTK and LongRoPE.
"""

from typing import Any

from vllm.config import ModelConfig
from vllm.transformers_utils.config import iter_rope_parameters

from vllm_piton.attention_metadata.rope import DYNAMIC, LONGROPE, RopeScaling


def rope_scaling_of(rope_parameters: dict[str, Any], hf_config: Any) -> RopeScaling | None:
    """Return how `rope_parameters` scale with the length, or None if they never change."""
    rope_type = rope_parameters.get("rope_type")
    if rope_type == LONGROPE:
        return RopeScaling(LONGROPE, rope_parameters["original_max_position_embeddings"])
    # HunYuan also names its RoPE "dynamic", but a fixed `alpha` makes it static.
    if rope_type == DYNAMIC and not rope_parameters.get("alpha"):
        trained_len = rope_parameters.get("max_trained_positions")
        return RopeScaling(DYNAMIC, trained_len or hf_config.max_position_embeddings)
    return None


def rope_scalings_of(model: ModelConfig) -> list[RopeScaling]:
    """Return the model's distinct RoPE scalings that take effect within `max_model_len`."""
    hf_config = model.hf_text_config
    scalings = {rope_scaling_of(x, hf_config) for x in iter_rope_parameters(hf_config)}
    return sorted(x for x in scalings if x and x.trained_len < model.max_model_len)
