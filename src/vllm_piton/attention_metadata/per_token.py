"""Builders of simple per-token inputs: token type ids, LoRA slot indices and M-RoPE positions."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.request import Failure
from vllm_piton.batch.staging_buffer import StagingBuffer, StepInput
from vllm_piton.batch.step import Span


class PerTokenBuilder:
    """Builds a tensor [num_tokens] of integers. `values_of` gives those of one request's tokens.

    `typecode` is "i" for int32 or "q" for int64. Padding tokens get the value `padding`.
    """

    def __init__(
        self,
        typecode: str,
        limits: BufferLimits,
        values_of: Callable[[Span], Iterable[int]],
        padding: int,
    ) -> None:
        self._buffer = StagingBuffer(typecode, limits.max_num_tokens, limits.device)
        self._values_of, self._padding = values_of, padding

    def fill(self, layout: TokenLayout) -> None:
        """Write the values of this rank's tokens."""
        values = [value for span in layout.step.spans for value in self._values_of(span)]
        self._buffer.write(layout.to_local(values, self._padding))

    def view(self, num_tokens: int) -> Tensor:
        """Return a view [num_tokens] of the buffer."""
        return self._buffer.tensor[:num_tokens]

    def inputs(self) -> list[StepInput]:
        """Return the buffer that `fill` writes."""
        return [self._buffer]


def _token_types(span: Span) -> list[int]:
    return [position in span.request.second_segment for position in span.positions]


def _only_first_type(span: Span) -> list[int]:
    if any(_token_types(span)):
        message = "This model has one token type, but the request's token_type_ids have two."
        span.request.failure = Failure(message, is_client_error=True)
    return [0] * len(span.tokens)


def token_type_builder(type_vocab_size: int, limits: BufferLimits) -> PerTokenBuilder:
    """Return a builder of `token_type_ids`: 1 in the second text of a pair, and otherwise 0.

    If the model has an embedding for only one type, a request with a second text is failed.
    """
    values_of = _only_first_type if type_vocab_size == 1 else _token_types
    return PerTokenBuilder("q", limits, values_of, 0)


class MRopePositionsBuilder:
    """Builds the positions [num_axes, num_tokens] of multimodal RoPE (M-RoPE)."""

    def __init__(self, num_axes: int, limits: BufferLimits) -> None:
        self._num_axes, self._stride = num_axes, limits.max_num_tokens
        self._buffer = StagingBuffer("q", num_axes * limits.max_num_tokens, limits.device)

    def fill(self, layout: TokenLayout) -> None:
        """Write the positions of this rank's tokens on every axis."""
        for axis in range(self._num_axes):
            values = [value for span in layout.step.spans for value in _positions_on(axis, span)]
            self._buffer.write(layout.to_local(values, 0), offset=axis * self._stride)

    def view(self, num_tokens: int) -> Tensor:
        """Return a strided view [num_axes, num_tokens] of the buffer."""
        return self._buffer.tensor.view(self._num_axes, -1)[:, :num_tokens]

    def inputs(self) -> list[StepInput]:
        """Return the buffer that `fill` writes."""
        return [self._buffer]


def _positions_on(axis: int, span: Span) -> Sequence[int]:
    """Prompt tokens have stored positions. A generated token has its index plus the delta."""
    mrope, positions = span.request.mrope_positions, span.positions
    if not mrope:
        return positions
    prompt = mrope.prompt_positions[axis][positions.start : positions.stop]
    return [*prompt, *(position + mrope.delta for position in positions[len(prompt) :])]
