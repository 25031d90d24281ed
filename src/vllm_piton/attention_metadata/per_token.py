"""Feeds of a number or a few for each row."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from vllm_piton.attention_metadata.builder import TokenLayout, upload
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.request import Failure
from vllm_piton.batch.staging_buffer import StagingBuffer
from vllm_piton.batch.step import Span


class PerTokenBuilder:
    def __init__(
        self,
        typecode: str,
        room: BufferLimits,
        of_span: Callable[[Span], Iterable[int]],
        padding: int,
    ) -> None:
        self._column = StagingBuffer(typecode, room.max_num_tokens, room.device)
        self._of_span, self._padding = of_span, padding

    def fill(self, deal: TokenLayout) -> None:
        values = [value for span in deal.step.spans for value in self._of_span(span)]
        upload(self._column, deal.to_local(values, self._padding))

    def view(self, rows: int) -> Tensor:
        return self._column.tensor[:rows]

    def tensors(self) -> list[Tensor]:
        return [self._column.tensor]


def token_types(span: Span) -> list[int]:
    return [position in span.request.second_segment for position in span.positions]


def _only_first_type(span: Span) -> list[int]:
    if any(token_types(span)):
        message = "This model has one token type, but the request's token_type_ids have two."
        span.request.failure = Failure(message, is_client_error=True)
    return [0] * len(span.tokens)


def token_type_builder(type_vocab_size: int, room: BufferLimits) -> PerTokenBuilder:
    """Each token's type id. It fails a request whose type the model has no embedding for."""
    return PerTokenBuilder("q", room, _only_first_type if type_vocab_size == 1 else token_types, 0)


class MRopePositionsBuilder:
    """The positions [axes, rows] of M-RoPE."""

    def __init__(self, axes: int, room: BufferLimits) -> None:
        self._axes, self._rows = axes, room.max_num_tokens
        self._column = StagingBuffer("q", axes * room.max_num_tokens, room.device)

    def fill(self, deal: TokenLayout) -> None:
        for axis in range(self._axes):
            values = [value for span in deal.step.spans for value in _along(axis, span)]
            self._column.write(deal.to_local(values, 0), offset=axis * self._rows)
        self._column.copy_to_device((self._axes - 1) * self._rows + deal.num_padded_tokens)

    def view(self, rows: int) -> Tensor:
        return self._column.tensor.view(self._axes, -1)[:, :rows]

    def tensors(self) -> list[Tensor]:
        return [self._column.tensor]


def _along(axis: int, span: Span) -> Sequence[int]:
    axes, positions = span.request.mrope_positions, span.positions
    if not axes:
        return positions
    known = axes.prompt_positions[axis][positions.start : positions.stop]
    return [*known, *(position + axes.delta for position in positions[len(known) :])]
