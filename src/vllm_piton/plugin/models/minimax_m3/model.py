"""`MiniMaxM3SparseForCausalLM`, the language model of MiniMax M3."""

from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import (
    EagleModelMixin,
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

from vllm_piton.plugin.models.minimax_m3.config import check_config
from vllm_piton.plugin.models.minimax_m3.layer import DecoderLayer
from vllm_piton.plugin.models.minimax_m3.weights import Weights, load_language_model

# The hidden states, with any aux hidden states, or the tensors for the next PP stage.
Output = Tensor | tuple[Tensor, list[Tensor]] | IntermediateTensors


class _Backbone(nn.Module, EagleModelMixin):
    supports_aux_hidden_states_over_pp = True

    def __init__(self, config: VllmConfig, hf_config: Any, prefix: str, embeds: bool) -> None:
        super().__init__()
        self.embed_tokens: nn.Module = PPMissingLayer()
        if embeds:
            self.embed_tokens = VocabParallelEmbedding(hf_config.vocab_size, hf_config.hidden_size)
        self.start_layer, self.end_layer, self.layers = make_layers(
            hf_config.num_hidden_layers,
            lambda prefix: DecoderLayer(config, hf_config, prefix),
            f"{prefix}.layers",
        )
        self.norm: nn.Module = PPMissingLayer()
        if get_pp_group().is_last_rank:
            self.norm = GemmaRMSNorm(hf_config.hidden_size, hf_config.rms_norm_eps)

    def forward(self, positions: Tensor, x: Tensor, residual: Any) -> Output:
        """Run this PP stage's layers. `residual` is None on the first stage."""
        wanted = self.aux_hidden_state_layers
        aux = [x] if 0 in wanted and residual is None else []
        for index in range(self.start_layer, self.end_layer):
            x, residual = self.layers[index](positions, x, residual)
            if index + 1 in wanted:
                aux.append(x + residual)
        if isinstance(self.norm, PPMissingLayer):
            sent = {"hidden_states": x, "residual": residual}
            return IntermediateTensors(sent | self.pack_local_aux_hidden_states(aux))
        hidden_states, _ = self.norm(x, residual)
        return (hidden_states, aux) if aux else hidden_states


class MiniMaxM3SparseForCausalLM(nn.Module, SupportsPP, SupportsLoRA, SupportsEagle3):
    """MiniMax M3's language model, which `plugin/entry.py` registers in place of vLLM's class."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = hf_config = vllm_config.model_config.hf_text_config
        check_config(hf_config)
        pp_group, is_tied = get_pp_group(), vllm_config.model_config.hf_config.tie_word_embeddings
        embeds = pp_group.is_first_rank or (pp_group.is_last_rank and is_tied)
        self.model = _Backbone(vllm_config, hf_config, maybe_prefix(prefix, "model"), embeds)
        self.lm_head: Any = PPMissingLayer()
        if pp_group.is_last_rank:
            self.lm_head = ParallelLMHead(hf_config.vocab_size, hf_config.hidden_size)
            if is_tied:
                self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(hf_config.vocab_size)
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory(
            ["hidden_states", "residual"], hf_config.hidden_size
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
        """Return the hidden states [num_tokens, hidden_size], or the next PP stage's inputs."""
        if received := intermediate_tensors:
            return self.model(positions, received["hidden_states"], received["residual"])
        embeds = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        return self.model(positions, embeds, None)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits [num_tokens, vocab_size]."""
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        """Load a checkpoint's tensors, except those of the vision tower and of any MTP module."""
        return load_language_model(self, weights, self.config.num_hidden_layers)
