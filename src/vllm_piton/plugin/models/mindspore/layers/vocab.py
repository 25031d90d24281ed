"""The embedding and the `lm_head` for MindSpore Cells, both sharded over the vocabulary."""

from collections.abc import Mapping
from functools import partial

import mindspore
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_piton.plugin.models.mindspore.layers.base import KernelLayer
from vllm_piton.plugin.models.mindspore.parameters import LoadedByVllm, LoadTarget
from vllm_piton.plugin.models.mindspore.rank import Rank
from vllm_piton.plugin.models.mindspore.runtime import to_mindspore


class _VocabLayer(KernelLayer):
    """A weight [vocab_size, hidden_size], in a vLLM layer of the class `module_class`."""

    module_class: type[VocabParallelEmbedding]

    def __init__(self, rank: Rank, vocab_size: int, hidden_size: int) -> None:
        super().__init__(rank, hidden_size)
        self.vocab_size, self.hidden_size = vocab_size, hidden_size
        self.logits_processor = LogitsProcessor(vocab_size)

    def create_module(self, path: str, config: VllmConfig) -> nn.Module:
        return self.module_class(self.vocab_size, self.hidden_size, prefix=path)

    def load_targets(self, path: str) -> Mapping[str, LoadTarget]:
        load = partial(self.module.weight_loader, self.module.weight)
        return {f"{path}.weight": LoadedByVllm([self.vocab_size, self.hidden_size], load)}

    def logits(self, hidden: mindspore.Tensor) -> mindspore.Tensor:
        """Map [num_logits, hidden_size] to float32 [num_logits, vocab_size], on every TP rank."""
        tensor = self.checked(hidden, self.hidden_size)
        return to_mindspore(self.logits_processor(self.module, tensor))


class Embedding(_VocabLayer):
    """An embedding table. A model whose `lm_head` is tied to it calls its `logits`."""

    module_class = VocabParallelEmbedding

    def construct(self, token_ids: mindspore.Tensor) -> mindspore.Tensor:
        """Map `token_ids` [num_tokens] to [num_tokens, hidden_size], on every TP rank."""
        indices = self.checked_indices(token_ids)
        return to_mindspore(self.module(indices))


class LMHead(_VocabLayer):
    """An `lm_head` with a weight of its own."""

    module_class = ParallelLMHead

    def construct(self, hidden: mindspore.Tensor) -> mindspore.Tensor:
        """Map [num_logits, hidden_size] to float32 [num_logits, vocab_size], on every TP rank."""
        return self.logits(hidden)
