"""Loads a reranker whose classifier is some rows of its `lm_head`, such as Qwen3-Reranker.

vLLM takes those rows from a rank's shard of the loaded `lm_head`, which need not have them. Here
they come from the checkpoint's tensor.
"""

from collections.abc import Iterable, Iterator
from copy import copy
from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import ModelConfig
from vllm.tokenizers import get_tokenizer

from vllm_piton.errors import StartupError


def load_classifier_from_tokens(model: Any, config: ModelConfig) -> None:
    """Replace the model's `load_weights`, if its config has `classifier_from_token`."""
    tokens = getattr(config.hf_config, "classifier_from_token", None)
    if not (tokens and hasattr(model, "score")) or config.is_multimodal_model:
        return
    if (method := getattr(config.hf_config, "method", None)) is None:
        raise StartupError(
            'classifier_from_token needs a "method" in --hf-overrides: from_2_way_softmax or '
            "no_post_processing."
        )
    is_two_way = method == "from_2_way_softmax"
    model.config = copy(model.config)
    model.config.classifier_from_token = model.config.method = None
    with_score = partial(_with_score, config, tokens, is_two_way)
    model.load_weights = lambda weights: type(model).load_weights(model, with_score(weights))


def _with_score(
    config: ModelConfig, tokens: list[str], is_two_way: bool, weights: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    vocabulary = get_tokenizer(
        config.tokenizer,
        revision=config.tokenizer_revision,
        tokenizer_mode=config.tokenizer_mode,
        trust_remote_code=config.trust_remote_code,
    ).get_vocab()
    if missing := [token for token in tokens if token not in vocabulary]:
        raise StartupError(f"classifier_from_token has {missing}, which the tokenizer has not.")
    head = "embed_tokens" if config.hf_config.tie_word_embeddings else "lm_head"
    for name, tensor in weights:
        yield name, tensor
        if name.endswith(f"{head}.weight"):
            rows = tensor[[vocabulary[token] for token in tokens]].float()
            yield "score.weight", rows[1:] - rows[:1] if is_two_way else rows
