"""Feeds of a number or a few for each row."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from vllm_piton.attention_metadata.builder import Deal, put
from vllm_piton.batch.column import Column
from vllm_piton.batch.inputs import Room
from vllm_piton.batch.request import Failure
from vllm_piton.batch.step import Span


class RowFeed:
    def __init__(
        self, typecode: str, room: Room, of_span: Callable[[Span], Iterable[int]], padding: int
    ) -> None:
        self._column = Column(typecode, room.rows, room.device)
        self._of_span, self._padding = of_span, padding

    def fill(self, deal: Deal) -> None:
        values = [value for span in deal.step.spans for value in self._of_span(span)]
        put(self._column, deal.own(values, self._padding))

    def view(self, rows: int) -> Tensor:
        return self._column.tensor[:rows]

    def tensors(self) -> list[Tensor]:
        return [self._column.tensor]


def token_types(span: Span) -> list[int]:
    return [position in span.request.second_text for position in span.positions]


def _only_first_type(span: Span) -> list[int]:
    if any(token_types(span)):
        message = "This model has one token type, but the request's token_type_ids have two."
        span.request.failure = Failure(message, by_client=True)
    return [0] * len(span.tokens)


def token_type_feed(type_vocab_size: int, room: Room) -> RowFeed:
    """Each token's type id. It fails a request whose type the model has no embedding for."""
    return RowFeed("q", room, _only_first_type if type_vocab_size == 1 else token_types, 0)


class AxesFeed:
    """The positions [axes, rows] of M-RoPE."""

    def __init__(self, axes: int, room: Room) -> None:
        self._axes, self._rows = axes, room.rows
        self._column = Column("q", axes * room.rows, room.device)

    def fill(self, deal: Deal) -> None:
        for axis in range(self._axes):
            values = [value for span in deal.step.spans for value in _along(axis, span)]
            self._column.write(deal.own(values, 0), at=axis * self._rows)
        self._column.send((self._axes - 1) * self._rows + deal.rows)

    def view(self, rows: int) -> Tensor:
        return self._column.tensor.view(self._axes, -1)[:, :rows]

    def tensors(self) -> list[Tensor]:
        return [self._column.tensor]


def _along(axis: int, span: Span) -> Sequence[int]:
    axes, positions = span.request.axes, span.positions
    if not axes:
        return positions
    known = axes.of_prompt[axis][positions.start : positions.stop]
    return [*known, *(position + axes.shift for position in positions[len(known) :])]
