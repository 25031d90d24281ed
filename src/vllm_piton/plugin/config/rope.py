"""Reads from a model's configuration how its RoPE depends on the sequence length."""

from typing import Any

from vllm.config import ModelConfig
from vllm.transformers_utils.config import iter_rope_parameters

from vllm_piton.attention_metadata.rope import DYNAMIC, LONGROPE, RopeScaling


def rope_scaling_of(rope_parameters: dict[str, Any], hf_config: Any) -> RopeScaling | None:
    """None if the frequencies of these parameters are the same at every length."""
    kind = rope_parameters.get("rope_type")
    if kind == LONGROPE:
        return RopeScaling(LONGROPE, rope_parameters["original_max_position_embeddings"])
    # HunYuan calls a fixed `alpha` dynamic too.
    if kind == DYNAMIC and not rope_parameters.get("alpha"):
        stated = rope_parameters.get("max_trained_positions")
        return RopeScaling(DYNAMIC, stated or hf_config.max_position_embeddings)
    return None


def rope_scalings_of(model: ModelConfig) -> list[RopeScaling]:
    """The distinct scalings of the model's layer types that a request is long enough to reach."""
    text = model.hf_text_config
    found = {rope_scaling_of(parameters, text) for parameters in iter_rope_parameters(text)}
    return sorted(x for x in found if x and x.trained_len < model.max_model_len)
