"""Paged lookups in which a step's requests look different from how the scheduler has them.

Paged attention knows only runs of queries that end where their keys do. Chunked local attention,
bidirectional attention within images and cross-attention each become such runs, so they need no
kernel of their own.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.batch.inputs import BlockTableShape, BufferLimits, PagedLookup, dummy_requests
from vllm_piton.batch.request import PROMPT_EMBEDS
from vllm_piton.batch.staging_buffer import StagingBuffer, StepInput
from vllm_piton.batch.step import Span


class QueryRun(NamedTuple):
    """Consecutive tokens of a request, and the keys that attention sees for them."""

    num_tokens: int
    # With 0 keys, the tokens' attention output is finite and has no meaning.
    num_keys: int
    # The position of the first key, which starts a kernel block.
    first_key: int = 0


class LookupBuilder:
    """Builds a `PagedLookup` into one KV cache group, from the runs that `runs_of` returns."""

    def __init__(
        self,
        runs_of: Callable[[Span], Iterable[QueryRun]],
        group_id: int,
        shape: BlockTableShape,
        limits: BufferLimits,
        max_num_runs: int,
    ) -> None:
        self._runs_of, self._group_id, self._shape, self._limits = runs_of, group_id, shape, limits
        max_num_runs += max(limits.max_num_decode_tokens, 1)
        self._query_start_loc = StagingBuffer("i", max_num_runs + 1)
        self._seq_lens = StagingBuffer("i", max_num_runs)
        self._block_table = StagingBuffer("i", max_num_runs * shape.max_num_blocks, limits.device)

    def fill(self, layout: TokenLayout) -> None:
        """Write the step's runs, and then those of its padding."""
        query_lens, seq_lens, rows, size = [], [], list[Sequence[int]](), self._shape.block_size
        for span in layout.step.spans:
            block_ids = self._shape.kernel_block_ids(span.request.block_ids[self._group_id])
            for num_tokens, num_keys, first_key in self._runs_of(span):
                query_lens.append(num_tokens)
                seq_lens.append(num_keys)
                rows.append(
                    block_ids[first_key // size : -(-(first_key + num_keys) // size)] or [0]
                )
        end = layout.num_padded_tokens
        starts, seq_len = dummy_requests(sum(query_lens), end, self._limits.max_num_decode_tokens)
        self._query_start_loc.write([*[*accumulate(query_lens, initial=0)][:-1], *starts, end])
        self._seq_lens.write(seq_lens + [seq_len] * len(starts))
        self._block_table.write_rows(rows + [[0]] * len(starts), self._shape.max_num_blocks)

    def view(self) -> PagedLookup:
        """Return the buffers, of which only the entries of the step's runs are valid."""
        table = self._block_table.tensor.view(-1, self._shape.max_num_blocks)
        return PagedLookup(self._query_start_loc.tensor, self._seq_lens.tensor, table)

    def inputs(self) -> list[StepInput]:
        """Return the buffers that `fill` writes."""
        return [self._query_start_loc, self._seq_lens, self._block_table]


def chunk_runs(chunk_size: int, span: Span) -> Iterator[QueryRun]:
    """Cut a span where chunks end. Each run attends causally, from the start of its chunk."""
    start, stop = span.first_position, span.positions.stop
    for first_key in range(start - start % chunk_size, stop, chunk_size):
        end = min(first_key + chunk_size, stop)
        yield QueryRun(end - max(start, first_key), end - first_key, first_key)


def encoder_runs(span: Span) -> list[QueryRun]:
    """Return a span as one run that attends to all of its request's encoder output."""
    features = span.request.mm_features
    return [QueryRun(len(span.tokens), sum(x.mm_position.get_num_embeds() for x in features))]


def image_runs(span: Span) -> Iterator[QueryRun]:
    """Cut a span into images, which see all keys up to their end, and text, which sees none."""
    position, stop = span.first_position, span.positions.stop
    features = span.request.mm_features if position < span.request.num_prompt_tokens else ()
    for feature in (x for x in features if x.modality not in ("audio", PROMPT_EMBEDS)):
        for first, last in feature.mm_position.extract_embeds_range():
            start, end = max(first, position), min(last + 1, stop)
            if start < end:
                yield from [QueryRun(start - position, 0)] * (start > position)
                yield QueryRun(end - start, end)
                position = end
    if position < stop:
        yield QueryRun(stop - position, 0)


class ImageLookup(NamedTuple):
    """The second, bidirectional attention of a step's image tokens, which replaces their first."""

    lookup: PagedLookup
    text_mask: Tensor  # [num_tokens, 1], in float32: 0 for an image's token, and otherwise 1.


class ImageLookupBuilder:
    """Builds the `ImageLookup` into one KV cache group."""

    def __init__(self, group_id: int, shape: BlockTableShape, limits: BufferLimits) -> None:
        self._lookup = LookupBuilder(image_runs, group_id, shape, limits, limits.max_num_tokens)
        self._text_mask = StagingBuffer("f", limits.max_num_tokens, limits.device)

    def fill(self, layout: TokenLayout) -> None:
        """Write the step's runs and its mask."""
        self._lookup.fill(layout)
        runs = (run for span in layout.step.spans for run in image_runs(span))
        mask = [float(not run.num_keys) for run in runs for _ in range(run.num_tokens)]
        self._text_mask.write(layout.to_local(mask, 1.0))

    def view(self, num_tokens: int) -> ImageLookup:
        """Return views of the buffers for a step of `num_tokens` padded tokens."""
        return ImageLookup(self._lookup.view(), self._text_mask.tensor[:num_tokens, None])

    def inputs(self) -> list[StepInput]:
        """Return the buffers that `fill` writes."""
        return [*self._lookup.inputs(), self._text_mask]
