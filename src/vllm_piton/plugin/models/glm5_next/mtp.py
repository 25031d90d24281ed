"""`Glm5NextMTPModel`, the multi-token prediction (MTP) layer in a GLM-5.3 checkpoint."""

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_piton.plugin.models.glm5_next.attention import linear
from vllm_piton.plugin.models.glm5_next.layer import DecoderLayer
from vllm_piton.plugin.models.glm5_next.weights import Weights, language_weights, load


class Glm5NextDraft(DecoderLayer):
    """The drafter: a sparse MLA layer on the target's hidden state and the next token."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        hf_config = vllm_config.model_config.hf_text_config
        self._prefix = f"model.layers.{hf_config.num_hidden_layers}"
        super().__init__(vllm_config, hf_config, self._prefix)
        size = hf_config.hidden_size
        self.embed_tokens = VocabParallelEmbedding(hf_config.vocab_size, size)
        self.lm_head = ParallelLMHead(hf_config.vocab_size, size)
        self.enorm, self.hnorm, self.norm = (
            RMSNorm(size, hf_config.rms_norm_eps) for _ in range(3)
        )
        self.eh_proj = linear(ReplicatedLinear, f"{self._prefix}.eh_proj", 2 * size, size)
        self.logits_processor = LogitsProcessor(hf_config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        """Return the embeddings [num_tokens, hidden_size]."""
        return self.embed_tokens(input_ids)

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, positions: Tensor, hidden_states: Tensor
    ) -> Tensor:
        """Return hidden states [num_tokens, hidden_size], for the `lm_head` and the next pass."""
        # The layer reads no token at position 0.
        embeds = self.embed_tokens(input_ids) * (positions > 0).to(hidden_states.dtype)[:, None]
        x = self.eh_proj(torch.cat((self.enorm(embeds), self.hnorm(hidden_states)), dim=1))
        return self.norm(super().forward(positions, x))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits [num_logits, vocab_size]."""
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        """Load the first MTP layer's tensors, with any embedding and `lm_head` of its own."""
        prefix = f"{self._prefix}."

        def renamed(name: str) -> str:
            name = name.removeprefix(prefix).replace("shared_head.head.", "lm_head.")
            return name.removeprefix("shared_head.")

        named = language_weights(weights)
        return load(self, ((renamed(name), x) for name, x in named if name.startswith(prefix)))
