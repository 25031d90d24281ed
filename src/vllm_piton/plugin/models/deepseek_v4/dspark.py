"""DeepSeek V4's DSpark drafter, whose tensors are the `mtp.*` of the target's checkpoint.

Its few decoder layers compute a block of the request's last token and noise tokens. The block
attends to all of itself, and to a sliding window of keys that come from the target's aux hidden
states.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.qwen3_dspark import DSparkMarkovHead

from vllm_piton.errors import StartupError
from vllm_piton.plugin.models.deepseek_v4.config import V4Config
from vllm_piton.plugin.models.deepseek_v4.layer import DecoderLayer, HyperConnection
from vllm_piton.plugin.models.deepseek_v4.model import Weights, load_published

_DEFAULT_NUM_LAYERS = 3
# The checkpoint stores these with the first or the last layer.
_OUTSIDE_LAYERS = "embed.", "main_proj.", "main_norm.", "hc_head", "norm.", "head.", "markov_head."


class _DSparkModel(nn.Module):
    """The drafter's modules, under the checkpoint's names."""

    # Where the loader looks for a block drafter's paged attention, of which this one has none.
    layers = ()

    def __init__(self, vllm_config: VllmConfig) -> None:
        super().__init__()
        spec_config: Any = vllm_config.speculative_config
        hf_config, dspark = (
            x.hf_text_config for x in (vllm_config.model_config, spec_config.draft_model_config)
        )
        vocab_size, size, first = (
            hf_config.vocab_size,
            hf_config.hidden_size,
            hf_config.num_hidden_layers,
        )
        self.mask_token_id = dspark.dspark_noise_token_id
        if not 0 <= self.mask_token_id < vocab_size:
            raise StartupError(
                f"The dspark_noise_token_id of {spec_config.model} is {self.mask_token_id}, but "
                f"the vocabulary has {vocab_size} tokens. Correct its config.json."
            )
        config = V4Config(vllm_config, hf_config, spec_config.speculator_config.num_query_tokens)
        # vLLM reads the first key, and vllm-ascend also the second.
        counts = (getattr(dspark, key, None) for key in ("n_mtp_layers", "dspark_num_mtp_layers"))
        indices = range(first, first + next(filter(None, counts), _DEFAULT_NUM_LAYERS))
        self.mtp = nn.ModuleList(DecoderLayer(config, i, f"layers.{i}") for i in indices)
        self.embed = VocabParallelEmbedding(vocab_size, size)
        self.main_proj = ReplicatedLinear(
            len(dspark.dspark_target_layer_ids) * size, size, False, return_bias=False
        )
        self.main_norm, self.norm = (RMSNorm(size, hf_config.rms_norm_eps) for _ in range(2))
        self.hc_head = HyperConnection(hf_config, pre_only=True)
        self.lm_head = ParallelLMHead(vocab_size, size)
        self.markov_head = DSparkMarkovHead(
            vocab_size, vocab_size, dspark.dspark_markov_rank, "markov_head"
        )


class DeepseekV4DSpark(nn.Module):
    """DeepSeek V4's DSpark, which `plugin/entry.py` registers as `DSparkDraftModel`."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        hf_config = vllm_config.model_config.hf_text_config
        self.model, self._num_streams = _DSparkModel(vllm_config), hf_config.hc_mult
        self.logits_processor = LogitsProcessor(hf_config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        """Return the embeddings [num_tokens, hidden_size] of `input_ids`."""
        return self.model.embed(input_ids)

    def get_draft_attn_causal(self) -> list[bool]:
        """Return, for each layer, that a block's tokens also attend to its later ones."""
        return [False] * len(self.model.mtp)

    def write_context_kv(self, target: Any, aux: Tensor, positions: Tensor) -> None:
        """Cache each layer's keys for the tokens of the `target` model's running forward pass.

        `aux` is their aux hidden states, [num_tokens, num_aux_layers * hidden_size].
        """
        context = self.model.main_norm(self.model.main_proj(aux))
        layers: Any = self.model.mtp
        for layer in layers:
            layer.attn.write_context_kv(context, positions, target.layers[-1].attn)

    def forward(self, input_ids: Tensor, positions: Tensor, block_ends: Tensor) -> Tensor:
        """Return the hidden states [num_tokens, hidden_size] for the `lm_head`.

        `block_ends` has, for each token, the position after the last of its block.
        """
        streams = torch.cat([self.embed_input_ids(input_ids)] * self._num_streams, dim=1)
        streams = streams.unflatten(1, (self._num_streams, -1))
        for layer in self.model.mtp:
            streams = layer(streams, input_ids, positions, block_ends)
        return self.model.norm(self.model.hc_head(streams)[0])

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits [num_logits, vocab_size] of `hidden_states`, before the Markov bias."""
        return self.logits_processor(self.model.lm_head, hidden_states)

    def markov_bias(self, embeddings: Tensor) -> Tensor:
        """Return the bias [n, vocab_size] after the tokens with these Markov `embeddings`."""
        return self.model.markov_head.bias(embeddings, self.logits_processor)

    def load_weights(self, weights: Weights) -> set[str]:
        """Load the `mtp.*` tensors, except those of the confidence head."""

        def drafter_weights() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                match = re.fullmatch(r"mtp\.\d+\.(.+)", name)
                if match and not match[1].startswith("confidence_head."):
                    yield match[1] if match[1].startswith(_OUTSIDE_LAYERS) else name, tensor

        return {f"model.{name}" for name in load_published(self.model, drafter_weights())}
