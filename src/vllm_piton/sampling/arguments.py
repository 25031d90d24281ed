"""The sampling operators' tensors, derived from a step's draws."""

from array import array
from collections.abc import Sequence
from itertools import chain

import torch

from vllm_piton.batch.options import Penalties
from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.batch.step import SamplePoint


class SamplingTensors:
    """What a method returns is valid until its next call."""

    def __init__(self, max_num_logits: int) -> None:
        self._columns = [StagingBuffer(typecode, max_num_logits) for typecode in "fqffqq"]
        self._spans, self._penalties = (
            StagingBuffer("i", 3 * max_num_logits),
            StagingBuffer("f", 3 * max_num_logits),
        )
        self._views: dict[int, list[torch.Tensor]] = {}

    def for_sample(self, draws: Sequence[SamplePoint]) -> list[torch.Tensor]:
        rows = []
        for draw in draws:
            own = draw.request.options
            rows.append((own.temperature, own.top_k, own.top_p, own.min_p, own.seed, draw.position))
        for column, values in zip(self._columns, zip(*rows, strict=True), strict=True):
            column.write(values)
        return self._first(len(draws))[:-2]

    def for_penalize(self, draws: Sequence[SamplePoint]) -> list[torch.Tensor]:
        tokens, spans = array("i"), array("i")
        for draw in draws:
            start, options = len(tokens), draw.request.options
            if options.penalties:
                tokens.extend(options.prompt_token_set)
                tokens.extend(draw.history(draw.request.num_prompt_tokens))
            spans.extend((start, start + len(options.prompt_token_set), len(tokens)))
        self._spans.write(spans)
        self._penalties.write(
            chain(*(draw.request.options.penalties or Penalties() for draw in draws))
        )
        # torch takes no empty buffer. No span covers this token.
        tokens.append(0)
        history = torch.frombuffer(tokens, dtype=torch.int32)
        return [history, *self._first(len(draws))[-2:]]

    def _first(self, count: int) -> list[torch.Tensor]:
        if count not in self._views:
            tables = (each.tensor.view(-1, 3) for each in (self._spans, self._penalties))
            self._views[count] = [
                each[:count] for each in (*(c.tensor for c in self._columns), *tables)
            ]
        return self._views[count]
