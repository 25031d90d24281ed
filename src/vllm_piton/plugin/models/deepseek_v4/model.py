"""`DeepseekV4ForCausalLM`, its multi-token prediction (MTP) layer, and their weight loading."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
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
    AutoWeightsLoader,
    PPMissingLayer,
    extract_layer_index,
    make_empty_intermediate_tensors_factory,
    make_layers,
    maybe_prefix,
)
from vllm.sequence import IntermediateTensors
from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheLayerConfig

from vllm_piton.plugin.models.deepseek_v4.config import V4Config
from vllm_piton.plugin.models.deepseek_v4.layer import DecoderLayer, HyperConnection

Weights = Iterable[tuple[str, Tensor]]

# From the published checkpoint's tensor names to this model's parameter names.
_RENAMES = (
    (r"^model\.", ""),
    (r"^head\.", "lm_head."),
    (r"(hc_(?:attn|ffn|head))(?:_|\.hc_)", r"\1."),
    (r"\.gate\.bias$", ".gate.correction"),
    (r"\.wo_", ".grouped_output.wo_"),
    # For a checkpoint that transformers has saved.
    (r"^embed_tokens\.", "embed."),
    (r"\battn\.norm\.", "attn.kv_norm."),
)
# Pairs of projections that load into one merged layer, whose name gives their order.
_MERGED = {
    r"attn\.(wq_a|wkv)\.": "attn.wq_a_wkv.",
    r"compressor\.(wkv|wgate)\.": "compressor.wkv_wgate.",
    r"shared_experts\.(w1|w3)\.": "shared_experts.w1_w3.",
}


def load_published(model: nn.Module, weights: Weights) -> set[str]:
    """Load tensors that are named as in the published checkpoint into DeepSeek V4's modules."""
    parameters: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))

    def unmerged_weights() -> Iterator[tuple[str, Tensor]]:
        """Load the shards of merged layers here, and yield all other tensors renamed."""
        for name, tensor in weights:
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            match = next(filter(None, (re.search(pattern, name) for pattern in _MERGED)), None)
            if not match:
                yield name, tensor
            elif (
                merged := parameters.get(name.replace(match[0], _MERGED[match.re.pattern]))
            ) is not None:
                is_second = f".{match[1]}_" not in _MERGED[match.re.pattern]
                merged.weight_loader(merged, tensor, int(is_second))

    return AutoWeightsLoader(model).load_weights(unmerged_weights())


def _mean_stream(streams: Tensor) -> Tensor:
    """Average [num_tokens, hc_mult, hidden_size] over its streams, in operators that replay."""
    total = reduce(torch.add, (stream.float() for stream in streams.unbind(1)))
    return (total / streams.shape[1]).to(streams.dtype)


class DeepseekV4ForCausalLM(nn.Module, EagleModelMixin, SupportsEagle3, SupportsPP, SupportsLoRA):
    """DeepSeek V4, which `plugin/entry.py` registers in place of vLLM's class of this name."""

    # Its caches differ in `page_size_bytes`, so the worker asks vLLM for a block-major layout.
    has_mixed_page_sizes = True
    supports_aux_hidden_states_over_pp = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = hf_config = vllm_config.model_config.hf_text_config
        config, pp_group = V4Config(vllm_config, hf_config), get_pp_group()
        shape = hf_config.vocab_size, hf_config.hidden_size
        method = getattr(vllm_config.speculative_config, "method", None)
        self._has_mtp = method == "mtp"
        # Both run on the last PP stage, and borrow the embedding.
        embeds = pp_group.is_first_rank or (pp_group.is_last_rank and method in ("mtp", "dspark"))
        self.embed: nn.Module = VocabParallelEmbedding(*shape) if embeds else PPMissingLayer()
        self.start_layer, self.end_layer, self.layers = make_layers(
            hf_config.num_hidden_layers,
            lambda prefix: DecoderLayer(config, extract_layer_index(prefix), prefix),
            maybe_prefix(prefix, "layers"),
        )
        self.hc_head: nn.Module = PPMissingLayer()
        self.norm: nn.Module = PPMissingLayer()
        self.lm_head: nn.Module = PPMissingLayer()
        if pp_group.is_last_rank:
            self.hc_head = HyperConnection(hf_config, pre_only=True)
            self.norm = RMSNorm(hf_config.hidden_size, hf_config.rms_norm_eps)
            self.lm_head = ParallelLMHead(*shape)
        self.logits_processor = LogitsProcessor(hf_config.vocab_size)
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory(
            ["streams"], hf_config.hc_mult * hf_config.hidden_size
        )

    @classmethod
    def get_kv_cache_groups(
        cls, vllm_config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]
    ) -> list[Any]:
        """Return one KV cache group for each kind of cache.

        vLLM's default would make dozens of groups, and each group costs time in every step.
        """
        kinds: dict[Any, dict[str, KVCacheLayerConfig]] = defaultdict(dict)
        for name, layer in layer_configs.items():
            kinds[layer.manager_config, layer.spec.block_size][name] = layer
        return [KVCacheGroup.from_layers(layers) for layers in kinds.values()]

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        """Return the embeddings [num_tokens, hidden_size] of `input_ids`."""
        return self.embed(input_ids)

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors | tuple[Tensor, list[Tensor]]:
        """Return the hidden states [num_tokens, hidden_size], or before the last PP stage, streams.

        With MTP, the flattened residual streams follow as further columns, for the drafter. An
        aux hidden state is the mean of the streams.
        """
        if intermediate_tensors:
            flat = intermediate_tensors["streams"]
        else:
            embeddings = self.embed(input_ids) if inputs_embeds is None else inputs_embeds
            flat = torch.cat([embeddings] * self.config.hc_mult, dim=1)
        streams = flat.unflatten(1, (self.config.hc_mult, -1))
        aux_layers = self.aux_hidden_state_layers
        aux = [_mean_stream(streams)] if self.start_layer == 0 and 0 in aux_layers else []
        for index in range(self.start_layer, self.end_layer):
            streams = self.layers[index](streams, input_ids, positions)
            if index + 1 in aux_layers:
                aux.append(_mean_stream(streams))
        if isinstance(self.norm, PPMissingLayer):
            packed = self.pack_local_aux_hidden_states(aux)
            return IntermediateTensors({"streams": streams.flatten(1), **packed})
        hidden = self.norm(self.hc_head(streams)[0])
        if aux:
            return hidden, aux
        return torch.cat((hidden, streams.flatten(1)), dim=1) if self._has_mtp else hidden

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits [num_logits, vocab_size] for some rows of `forward`'s result."""
        return self.logits_processor(self.lm_head, hidden_states[:, : self.config.hidden_size])

    def load_weights(self, weights: Weights) -> set[str]:
        """Load all of a checkpoint's tensors except those of MTP or DSpark."""
        return load_published(self, (item for item in weights if not item[0].startswith("mtp.")))


class DeepseekV4Draft(DecoderLayer):
    """The MTP drafter: one decoder layer on the target's streams and the next token's embedding."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        hf_config = vllm_config.model_config.hf_text_config
        index, size = hf_config.num_hidden_layers, hf_config.hidden_size
        super().__init__(V4Config(vllm_config, hf_config), index, f"layers.{index}")
        # The number of trailing columns of the target's output that `forward` takes.
        self.target_hidden_size = hf_config.hc_mult * size
        self.embed, self.lm_head = (
            cls(hf_config.vocab_size, size) for cls in (VocabParallelEmbedding, ParallelLMHead)
        )
        self.enorm, self.hnorm, self.norm = (
            RMSNorm(size, hf_config.rms_norm_eps) for _ in range(3)
        )
        self.e_proj, self.h_proj = (
            ReplicatedLinear(size, size, False, return_bias=False) for _ in range(2)
        )
        self.hc_head = HyperConnection(hf_config, pre_only=True)
        self.logits_processor = LogitsProcessor(hf_config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        """Return the embeddings [num_tokens, hidden_size] of `input_ids`."""
        return self.embed(input_ids)

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, positions: Tensor, hidden_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the hidden states for the `lm_head`, and the streams for the next draft pass.

        `hidden_states` and the returned streams are [num_tokens, hc_mult * hidden_size].
        """
        token = self.e_proj(self.enorm(self.embed(input_ids)))
        streams = self.h_proj(self.hnorm(hidden_states.unflatten(1, (-1, token.shape[1]))))
        streams = super().forward(streams + token.unsqueeze(1), input_ids, positions)
        return self.norm(self.hc_head(streams)[0]), streams.flatten(1)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits [num_logits, vocab_size] of `hidden_states`."""
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        """Load the `mtp.0.` tensors, except any copies of the target's embedding and `lm_head`."""
        mtp = ((name.removeprefix("mtp.0."), x) for name, x in weights if name.startswith("mtp.0."))
        return load_published(
            self, (item for item in mtp if not item[0].startswith(("emb.", "head.")))
        )
