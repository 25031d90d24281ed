"""`Glm5NextForCausalLM`, the language model of GLM-5.3-Flash."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import (
    EagleModelMixin,
    HasInnerState,
    IsHybrid,
    SupportsEagle3,
    SupportsLoRA,
    SupportsPP,
)
from vllm.model_executor.models.utils import (
    PPMissingLayer,
    make_empty_intermediate_tensors_factory,
    make_layers,
    maybe_prefix,
)
from vllm.sequence import IntermediateTensors

from vllm_piton.plugin.config.preflight import layer_index_of
from vllm_piton.plugin.models.glm5_next import config as glm
from vllm_piton.plugin.models.glm5_next.layer import DecoderLayer
from vllm_piton.plugin.models.glm5_next.weights import Weights, language_weights, load

# The hidden states, with any aux hidden states, or the residual for the next PP stage.
Output = Tensor | tuple[Tensor, list[Tensor]] | IntermediateTensors


def _mean_of_streams(residual: Tensor) -> Tensor:
    """Reduce a residual to [num_tokens, hidden_size], with operators that each device replays."""
    if residual.dim() == 2:
        return residual
    first, *others = (residual[:, index] for index in range(residual.shape[1]))
    return (sum(others, first.float()) / residual.shape[1]).to(residual.dtype)


class _Backbone(nn.Module, EagleModelMixin):
    supports_aux_hidden_states_over_pp = True

    def __init__(self, config: VllmConfig, hf_config: Any, prefix: str, embeds: bool) -> None:
        super().__init__()
        self.num_streams, hidden_size = glm.num_streams(hf_config), hf_config.hidden_size
        self.embed_tokens: nn.Module = PPMissingLayer()
        if embeds:
            self.embed_tokens = VocabParallelEmbedding(hf_config.vocab_size, hidden_size)
        self.start_layer, self.end_layer, self.layers = make_layers(
            hf_config.num_hidden_layers,
            lambda prefix: DecoderLayer(config, hf_config, prefix),
            f"{prefix}.layers",
        )
        glm.check_stage(hf_config, range(self.start_layer, self.end_layer))
        self.norm: nn.Module = PPMissingLayer()
        if get_pp_group().is_last_rank:
            self.norm = RMSNorm(hidden_size, hf_config.rms_norm_eps)

    def forward(self, positions: Tensor, flat: Tensor) -> Output:
        """Run this PP stage's layers on a residual whose streams lie side by side in `flat`."""
        residual = flat.unflatten(1, (self.num_streams, -1)) if self.num_streams else flat
        wanted = self.aux_hidden_state_layers
        aux = [_mean_of_streams(residual)] if 0 in wanted and not self.start_layer else []
        for index in range(self.start_layer, self.end_layer):
            residual = self.layers[index](positions, residual)
            if index + 1 in wanted:
                aux.append(_mean_of_streams(residual))
        if isinstance(self.norm, PPMissingLayer):
            sent = {"residual": residual.flatten(1)} | self.pack_local_aux_hidden_states(aux)
            return IntermediateTensors(sent)
        hidden_states = self.norm(_mean_of_streams(residual))
        return (hidden_states, aux) if aux else hidden_states


class Glm5NextForCausalLM(
    nn.Module, HasInnerState, IsHybrid, SupportsPP, SupportsLoRA, SupportsEagle3
):
    """GLM-5.3's language model, which `plugin/entry.py` registers in place of vLLM's class."""

    # Its caches differ in `page_size_bytes`, so the worker asks vLLM for a block-major layout.
    has_mixed_page_sizes = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = hf_config = vllm_config.model_config.hf_text_config
        glm.check_config(vllm_config, hf_config)
        pp_group, is_tied = get_pp_group(), vllm_config.model_config.hf_config.tie_word_embeddings
        # The MTP layer runs on the last PP stage, and borrows the embedding.
        has_mtp = getattr(vllm_config.speculative_config, "method", None) == "mtp"
        embeds = pp_group.is_first_rank or (pp_group.is_last_rank and (has_mtp or is_tied))
        self.model = _Backbone(vllm_config, hf_config, maybe_prefix(prefix, "model"), embeds)
        self.lm_head: Any = PPMissingLayer()
        if pp_group.is_last_rank:
            self.lm_head = ParallelLMHead(hf_config.vocab_size, hf_config.hidden_size)
            if is_tied:
                self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(hf_config.vocab_size)
        self._num_copies = max(self.model.num_streams, 1)
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory(
            ["residual"], self._num_copies * hf_config.hidden_size
        )

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        """Return the embeddings [num_tokens, hidden_size]."""
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: Any,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Output:
        """Return the hidden states [num_tokens, hidden_size], or the next PP stage's residual."""
        if intermediate_tensors:
            return self.model(positions, intermediate_tensors["residual"])
        embeds = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        return self.model(positions, torch.cat([embeds] * self._num_copies, dim=1))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits [num_tokens, vocab_size]."""
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        """Load a checkpoint's tensors, except those of the vision tower and the MTP layer."""
        named = language_weights(weights)
        return load(
            self, (x for x in named if not glm.is_mtp(self.config, layer_index_of(x[0]) or 0))
        )
