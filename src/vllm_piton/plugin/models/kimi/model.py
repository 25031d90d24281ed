"""`KimiLinearForCausalLM`, and how its checkpoint's tensors map to its parameters."""

from collections.abc import Iterable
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
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid, SupportsLoRA, SupportsPP
from vllm.model_executor.models.utils import PPMissingLayer, make_layers, maybe_prefix
from vllm.sequence import IntermediateTensors

from vllm_piton.plugin.config.preflight import layer_index_of
from vllm_piton.plugin.models.kimi.layer import (
    DecoderLayer,
    add_residual_scorer,
    attend_to_residuals,
)
from vllm_piton.plugin.models.merged_weights import load_with_merged

# Each merged module, and the checkpoint's modules that are its parts.
_MERGED = (
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("conv1d", ("q_conv1d", "k_conv1d", "v_conv1d")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
)


class _Backbone(nn.Module):
    def __init__(self, config: VllmConfig, hf_config: Any, prefix: str) -> None:
        super().__init__()
        self.embed_tokens: nn.Module = PPMissingLayer()
        if get_pp_group().is_first_rank:
            self.embed_tokens = VocabParallelEmbedding(hf_config.vocab_size, hf_config.hidden_size)
        self.start_layer, self.end_layer, self.layers = make_layers(
            hf_config.num_hidden_layers,
            lambda prefix: DecoderLayer(config, hf_config, prefix),
            f"{prefix}.layers",
        )
        if not get_pp_group().is_last_rank:
            self.norm = self.output_attn_res_norm = self.output_attn_res_proj = PPMissingLayer()
            return
        setattr(self, "norm", RMSNorm(hf_config.hidden_size, hf_config.rms_norm_eps))  # noqa: B010
        if hf_config.attn_res_block_size:
            add_residual_scorer(self, "output_attn", hf_config, prefix)


class KimiLinearForCausalLM(nn.Module, HasInnerState, IsHybrid, SupportsPP, SupportsLoRA):
    """Kimi's language model, which `plugin/entry.py` registers in place of vLLM's class."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = hf_config = vllm_config.model_config.hf_text_config
        self.model = _Backbone(vllm_config, hf_config, maybe_prefix(prefix, "model"))
        self.lm_head: nn.Module = PPMissingLayer()
        if get_pp_group().is_last_rank:
            self.lm_head = ParallelLMHead(hf_config.vocab_size, hf_config.hidden_size)
        self.logits_processor = LogitsProcessor(hf_config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        """Return the embeddings [num_tokens, hidden_size]."""
        return self.model.embed_tokens(input_ids)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        """Return zeros for what a PP stage receives: every residual that the model can have."""
        shape = batch_size, self.config.hidden_size
        names = map(str, range(self._num_residuals(self.config.num_hidden_layers)))
        return IntermediateTensors(
            {x: torch.zeros(shape, dtype=dtype, device=device) for x in names}
        )

    def _num_residuals(self, num_layers: int) -> int:
        block_size = self.config.attn_res_block_size
        return 1 + (-(-num_layers // block_size) if block_size else 0)

    def forward(
        self,
        input_ids: Any,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
        **_: Any,
    ) -> Tensor | IntermediateTensors:
        """Return the hidden states [num_tokens, hidden_size], or the next stage's residuals."""
        model = self.model
        if intermediate_tensors:
            count = self._num_residuals(model.start_layer)
            residuals = [intermediate_tensors[str(index)] for index in range(count)]
        else:
            residuals = [
                self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
            ]
        for layer in model.layers[model.start_layer : model.end_layer]:
            residuals = layer(positions, residuals)
        if get_pp_group().is_last_rank:
            return model.norm(attend_to_residuals(model, "output_attn", residuals))
        # All stages send tensors of one width, so the last residual stands in for later ones.
        residuals += residuals[-1:] * (self._num_residuals(len(model.layers)) - len(residuals))
        return IntermediateTensors({str(index): x for index, x in enumerate(residuals)})

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits [num_tokens, vocab_size]."""
        return self.logits_processor(self.lm_head, hidden_states)

    def process_weights_after_loading(self) -> None:
        """Do nothing. vLLM's Kimi K3 calls this on its language model."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Load the checkpoint's tensors, except those of MTP layers."""
        renamed = (
            (name.replace(".block_sparse_moe.", ".mlp."), tensor)
            for name, tensor in weights
            if (layer_index_of(name) or 0) < self.config.num_hidden_layers
        )
        return load_with_merged(self, renamed, _MERGED)
