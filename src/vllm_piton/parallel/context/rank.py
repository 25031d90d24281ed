"""One rank's context parallelism (PCP and DCP) configuration."""

from typing import NamedTuple

from vllm_piton.batch.step import Step
from vllm_piton.parallel.context.partition import KVShard
from vllm_piton.parallel.group import Group


class ContextParallel(NamedTuple):
    """A rank's PCP and DCP groups and options. The default has both turned off."""

    # The ranks that split a step's tokens.
    pcp_group: Group = Group()
    # The ranks that shard a request's KV cache. With DCP on, these are all PCP ranks, each with the
    # adjacent TP ranks that have other query heads of the same KV head.
    dcp_group: Group = Group()
    # How many consecutive tokens one DCP rank caches before the next rank's turn.
    interleave: int = 1
    # The longest query that counts as a decode: one token plus its drafts.
    max_decode_len: int = 1
    # Whether partial attention results can be merged, as ring attention needs. If not, every step
    # all-gathers its keys and values first.
    has_ring: bool = False
    # If False, a decode request's tokens all attend to each other in a sharded KV cache.
    causal: bool = True

    @property
    def is_on(self) -> bool:
        """Whether PCP or DCP is in use."""
        return self.pcp_group.size > 1 or self.dcp_group.size > 1

    @property
    def shard(self) -> KVShard:
        """This rank's shard of every request's KV cache."""
        return KVShard(self.dcp_group.rank, self.dcp_group.size, self.interleave)

    @property
    def num_query_ranks(self) -> int:
        """The number of PCP ranks whose queries attend to this rank's KV cache."""
        return min(self.pcp_group.size, self.dcp_group.size)

    def num_local_tokens(self, num_tokens: int) -> int:
        """Return one PCP rank's share of `num_tokens`, rounded up."""
        return -(-num_tokens // self.pcp_group.size)

    def uses_ring(self, step: Step) -> bool:
        """Whether `step` has a prefill and so runs ring attention."""
        return self.has_ring and any(len(span.tokens) > self.max_decode_len for span in step.spans)
