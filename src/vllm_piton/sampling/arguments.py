"""Packs the requests' sampling parameters into the tensors that the sampling operators take."""

from array import array
from collections.abc import Sequence
from itertools import chain

import torch

from vllm_piton.batch.options import Penalties
from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.batch.step import SamplePoint


class SamplingTensors:
    """Host buffers for `ops.sample` and `ops.penalize`. A method's next call overwrites them."""

    def __init__(self, max_num_logits: int) -> None:
        self._buffers = [StagingBuffer(typecode, max_num_logits) for typecode in "fqffqq"]
        self._offsets = StagingBuffer("i", 3 * max_num_logits)
        self._penalties = StagingBuffer("f", 3 * max_num_logits)
        self._views: dict[int, list[torch.Tensor]] = {}

    @property
    def positions(self) -> torch.Tensor:
        """The whole buffer of the positions that `for_sample` returns."""
        return self._buffers[-1].tensor

    def for_sample(self, points: Sequence[SamplePoint]) -> list[torch.Tensor]:
        """Return temperature, top_k, top_p, min_p, seeds and positions, each [len(points)]."""
        records = []
        for point in points:
            options = point.request.options
            records.append(
                (
                    options.temperature,
                    options.top_k,
                    options.top_p,
                    options.min_p,
                    options.seed,
                    point.position,
                )
            )
        for buffer, values in zip(self._buffers, zip(*records, strict=True), strict=True):
            buffer.write(values)
        return self._first(len(points))[:-2]

    def for_penalize(self, points: Sequence[SamplePoint]) -> list[torch.Tensor]:
        """Return the flat token histories, offsets [len(points), 3] and penalties [len(points), 3].

        The offsets are where a point's history starts, where its output starts, and where it ends.
        """
        tokens, offsets = array("i"), array("i")
        for point in points:
            start, options = len(tokens), point.request.options
            if options.penalties:
                tokens.extend(options.prompt_token_set)
                tokens.extend(point.history(point.request.num_prompt_tokens))
            offsets.extend((start, start + len(options.prompt_token_set), len(tokens)))
        self._offsets.write(offsets)
        self._penalties.write(
            chain(*(point.request.options.penalties or Penalties() for point in points))
        )
        # `frombuffer` refuses an empty buffer. No history covers this token.
        tokens.append(0)
        histories = torch.frombuffer(tokens, dtype=torch.int32)
        return [histories, *self._first(len(points))[-2:]]

    def _first(self, count: int) -> list[torch.Tensor]:
        """Return cached views of the first `count` entries of every buffer."""
        if count not in self._views:
            tables = (buffer.tensor.view(-1, 3) for buffer in (self._offsets, self._penalties))
            self._views[count] = [
                tensor[:count] for tensor in (*(buffer.tensor for buffer in self._buffers), *tables)
            ]
        return self._views[count]
