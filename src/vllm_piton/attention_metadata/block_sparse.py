"""The per-token inputs of block-sparse attention, where each token has a set of keys of its own."""

from typing import NamedTuple

from torch import Tensor

from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.batch.staging_buffer import StagingBuffer, StepInput


class BlockSelection(NamedTuple):
    """How many sparse blocks a token attends to, and their size in tokens."""

    block_size: int
    top_k: int
    # Of the `top_k`, this many are the latest. The first of those is the token's own block.
    num_local_blocks: int

    def num_keys(self, position: int) -> int:
        """Return how many keys a token attends to: whole blocks, and its own up to itself."""
        num_earlier, offset = divmod(position, self.block_size)
        return min(num_earlier, self.top_k - 1) * self.block_size + offset + 1


class SelectedKeys(NamedTuple):
    """The arguments of `ops.block_sparse_attention` that are the same in all layers of a step."""

    req_indices: Tensor  # [num_tokens]: each token's row in the step's block table.
    num_keys: Tensor  # [num_tokens], on the host.


class SelectedKeysBuilder:
    """Builds the one `SelectedKeys` that all layers with the same `BlockSelection` share."""

    def __init__(self, selection: BlockSelection, limits: BufferLimits) -> None:
        self._selection = selection
        self._req_indices = StagingBuffer("i", limits.max_num_tokens, limits.device)
        self._num_keys = StagingBuffer("i", limits.max_num_tokens)

    def fill(self, layout: TokenLayout) -> None:
        """Write each token's values. Padding reads one key of the first dummy request."""
        num_reqs = len(layout.step.spans)
        self._req_indices.write(layout.to_local(layout.per_token(range(num_reqs)), num_reqs))
        num_keys = list(map(self._selection.num_keys, layout.positions()))
        self._num_keys.write(layout.to_local(num_keys, 1))

    def view(self, num_tokens: int) -> SelectedKeys:
        """Return views of the buffers for a step of `num_tokens` padded tokens."""
        return SelectedKeys(
            self._req_indices.tensor[:num_tokens], self._num_keys.tensor[:num_tokens]
        )

    def inputs(self) -> list[StepInput]:
        """Return the buffers that `fill` writes."""
        return [self._req_indices, self._num_keys]
