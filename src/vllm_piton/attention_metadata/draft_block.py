"""Tells each token of a block drafter's step (DFlash2, DSpark) where it is in its block.

A block is a request's last token followed by mask tokens. It starts at the request's first position
that the target model has not computed.
"""

import torch
from torch import Tensor

from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.attention_metadata.per_token import PerTokenBuilder
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.staging_buffer import StagingBuffer, StepInput
from vllm_piton.parallel.group import Group


def block_ends_builder(limits: BufferLimits) -> PerTokenBuilder:
    """Return a builder of the position after each token's block, as int32. Padding has 1."""
    return PerTokenBuilder("i", limits, lambda span: [span.positions.stop] * len(span.tokens), 1)


class BlockShift:
    """A `MetadataBuilder` that moves per-token values one token ahead, within each block."""

    def __init__(self, limits: BufferLimits, pcp_group: Group) -> None:
        self._pcp_group = pcp_group
        # The preceding token's index in gathered order, and 1 if that token is in the same block.
        self._sources = StagingBuffer("q", limits.max_num_tokens, limits.device)
        self._factors = StagingBuffer("f", limits.max_num_tokens, limits.device)

    def fill(self, layout: TokenLayout) -> None:
        """Write where each token's predecessor is."""
        # By position, since a step may have a span for each token.
        follows = [
            position > span.request.num_computed_tokens
            for span in layout.step.spans
            for position in span.positions
        ]
        indices = layout.gathered_indices if layout.pcp_group.size > 1 else range(len(follows))
        # A block's first token reads itself, as 0 times another request's NaN would be NaN.
        sources = [indices[index - has_source] for index, has_source in enumerate(follows)]
        self._sources.write(layout.to_local(sources, 0))
        self._factors.write(layout.to_local(follows, False))

    def inputs(self) -> list[StepInput]:
        """Return the buffers that `fill` writes."""
        return [self._sources, self._factors]

    def __call__(self, x: Tensor) -> Tensor:
        """Return each token's preceding row of `x` [num_tokens, width], or zeros for a first."""
        sources, factors = (b.tensor[: x.shape[0]] for b in (self._sources, self._factors))
        shifted = torch.embedding(self._pcp_group.all_gather_tokens(x), sources)
        return shifted * factors[:, None].to(x.dtype)
