"""The whole model, and its draft layer."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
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
from vllm.model_executor.models.interfaces import SupportsLoRA, SupportsPP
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

from vllm_piton.plugin.models.deepseek_v4.layer import HyperConnection, Layer
from vllm_piton.plugin.models.deepseek_v4.sizes import Sizes

Weights = Iterable[tuple[str, Tensor]]

# From the published names to the modules'.
_RENAMES = (
    (r"^model\.", ""),
    (r"^head\.", "lm_head."),
    (r"(hc_(?:attn|ffn|head))(?:_|\.hc_)", r"\1."),
    (r"\.gate\.bias$", ".gate.correction"),
    (r"\.wo_", ".grouped_output.wo_"),
    # As transformers saves them.
    (r"^embed_tokens\.", "embed."),
    (r"\battn\.norm\.", "attn.kv_norm."),
)
_JOINED = {
    r"attn\.(wq_a|wkv)\.": "attn.wq_a_wkv.",
    r"compressor\.(wkv|wgate)\.": "compressor.wkv_wgate.",
    r"shared_experts\.(w1|w3)\.": "shared_experts.w1_w3.",
}


def _load(model: nn.Module, weights: Weights) -> set[str]:
    parameters: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))

    def unjoined() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            for pattern, ours in _RENAMES:
                name = re.sub(pattern, ours, name)
            found = next(filter(None, (re.search(pattern, name) for pattern in _JOINED)), None)
            if not found:
                yield name, tensor
            elif (
                whole := parameters.get(name.replace(found[0], _JOINED[found.re.pattern]))
            ) is not None:
                is_second = f".{found[1]}_" not in _JOINED[found.re.pattern]
                whole.weight_loader(whole, tensor, int(is_second))

    return AutoWeightsLoader(model).load_weights(unjoined())


class DeepseekV4ForCausalLM(nn.Module, SupportsPP, SupportsLoRA):
    has_mixed_page_sizes = True

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = model = vllm_config.model_config.hf_text_config
        sizes, stages = Sizes(vllm_config, model), get_pp_group()
        vocabulary = model.vocab_size, model.hidden_size
        self._drafts = getattr(vllm_config.speculative_config, "method", None) == "mtp"
        # The draft layer has no embedding of its own.
        embeds = stages.is_first_rank or (stages.is_last_rank and self._drafts)
        self.embed: nn.Module = VocabParallelEmbedding(*vocabulary) if embeds else PPMissingLayer()
        self._first, self._stop, self.layers = make_layers(
            model.num_hidden_layers,
            lambda prefix: Layer(sizes, extract_layer_index(prefix), prefix),
            maybe_prefix(prefix, "layers"),
        )
        self.hc_head: nn.Module = PPMissingLayer()
        self.norm: nn.Module = PPMissingLayer()
        self.lm_head: nn.Module = PPMissingLayer()
        if stages.is_last_rank:
            self.hc_head = HyperConnection(model, only_enters=True)
            self.norm = RMSNorm(model.hidden_size, model.rms_norm_eps)
            self.lm_head = ParallelLMHead(*vocabulary)
        self.logits_processor = LogitsProcessor(model.vocab_size)
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory(
            ["streams"], model.hc_mult * model.hidden_size
        )

    @classmethod
    def get_kv_cache_groups(
        cls, vllm_config: VllmConfig, layer_configs: dict[str, KVCacheLayerConfig]
    ) -> list[Any]:
        """One for each kind of cache. vLLM would make dozens, and each costs time in every step."""
        kinds: dict[Any, dict[str, KVCacheLayerConfig]] = defaultdict(dict)
        for name, layer in layer_configs.items():
            kinds[layer.manager_config, layer.spec.block_size][name] = layer
        return [KVCacheGroup.from_layers(layers) for layers in kinds.values()]

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.embed(input_ids)

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        if intermediate_tensors:
            flat = intermediate_tensors["streams"]
        else:
            flat = torch.cat([self.embed(input_ids)] * self.config.hc_mult, dim=1)
        streams = flat.unflatten(1, (self.config.hc_mult, -1))
        for layer in islice(self.layers, self._first, self._stop):
            streams = layer(streams, input_ids, positions)
        if isinstance(self.norm, PPMissingLayer):
            return IntermediateTensors({"streams": streams.flatten(1)})
        hidden = self.norm(self.hc_head(streams)[0])
        # A drafter reads the last columns.
        return torch.cat((hidden, streams.flatten(1)), dim=1) if self._drafts else hidden

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.logits_processor(self.lm_head, hidden_states[:, : self.config.hidden_size])

    def load_weights(self, weights: Weights) -> set[str]:
        return _load(self, (each for each in weights if not each[0].startswith("mtp.")))


class DeepseekV4Draft(Layer):
    """A layer on the target's streams, and on the embedding of the token after them."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        model = vllm_config.model_config.hf_text_config
        index, width = model.num_hidden_layers, model.hidden_size
        super().__init__(Sizes(vllm_config, model), index, f"layers.{index}")
        self.target_hidden_size = model.hc_mult * width
        self.embed, self.lm_head = (
            each(model.vocab_size, width) for each in (VocabParallelEmbedding, ParallelLMHead)
        )
        self.enorm, self.hnorm, self.norm = (RMSNorm(width, model.rms_norm_eps) for _ in range(3))
        self.e_proj, self.h_proj = (
            ReplicatedLinear(width, width, False, return_bias=False) for _ in range(2)
        )
        self.hc_head = HyperConnection(model, only_enters=True)
        self.logits_processor = LogitsProcessor(model.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.embed(input_ids)

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, positions: Tensor, hidden_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        token = self.e_proj(self.enorm(self.embed(input_ids)))
        streams = self.h_proj(self.hnorm(hidden_states.unflatten(1, (-1, token.shape[1]))))
        streams = super().forward(streams + token.unsqueeze(1), input_ids, positions)
        return self.norm(self.hc_head(streams)[0]), streams.flatten(1)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        """Without any copies of the target's embedding and head."""
        own = ((name.removeprefix("mtp.0."), x) for name, x in weights if name.startswith("mtp.0."))
        return _load(self, (each for each in own if not each[0].startswith(("emb.", "head."))))
