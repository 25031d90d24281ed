"""`DeviceDrafting`: how a model drafts for itself, from a low-bit copy of its weights."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from vllm_piton.graph.replay import GraphedPass
from vllm_piton.ops import PackedWeight
from vllm_piton.quant.online import WeightSite


class DraftedWeight(NamedTuple):
    """A packed weight [out_features, in_features] that a draft pass reads a copy of."""

    weight: PackedWeight
    out_features: int
    in_features: int
    site: WeightSite


class KVCacheSlots(NamedTuple):
    """The input buffers that say where a step writes one KV cache group."""

    slot_mapping: Tensor
    block_table: Tensor
    block_size: int


class DecodeInputs(NamedTuple):
    """The input buffers that change from one draft pass to the next. A row is a request."""

    token_ids: Tensor
    seq_lens: Tensor
    # Each of these grows by one with every token.
    positions: Sequence[Tensor]
    groups: Sequence[KVCacheSlots]


class StopRule(NamedTuple):
    """When drafts end. A request's chance is the probability that all its drafts are accepted.

    A token's margin is by how much its logit could fall before another token would be sampled.
    """

    max_lengths: Sequence[int]
    # They cut the margins into ranges, for each of which `acceptance` has a probability.
    margin_bounds: Sequence[float]
    acceptance: Sequence[float]
    # A request stops below this chance, and all do once the sum of their chances is below the next.
    min_chance: float
    min_total_chance: float


class DraftLoop(Protocol):
    """Runs draft passes on the model's own input buffers and KV cache."""

    def run(
        self, sampling: Sequence[Tensor], penalties: Sequence[Tensor], rule: StopRule
    ) -> list[list[tuple[int, int]]]:
        """Return each request's drafts, as pairs of a token and the range of its margin.

        The inputs must hold a decode step. `sampling` and `penalties` are the arguments after the
        logits of `ops.sample` and `ops.penalize`, and the latter may be empty.
        """


class DeviceDrafting(Protocol):
    """Makes the copy, and the loop that reads it."""

    def copy_bytes(self, weight: DraftedWeight) -> int | None:
        """Return the size of a weight's copy, or None if its format is too small to have one."""

    def copy(self, weight: DraftedWeight) -> PackedWeight:
        """Return the low-bit copy of a weight."""

    def build_loop(
        self,
        model: GraphedPass,
        lm_head: GraphedPass,
        copies: Mapping[int, PackedWeight],
        inputs: DecodeInputs,
        sample_positions: Tensor,
    ) -> DraftLoop:
        """Return a loop of the two graphs, which have no host nodes, with `copies` in their GEMMs.

        `copies` is keyed by the address of the exact weight's `data`. `sample_positions` is the
        buffer whose start each `run` gets as the positions of `ops.sample`.
        """
