"""How one rank takes part in context parallelism."""

from typing import NamedTuple

from vllm_piton.batch.step import Step
from vllm_piton.parallel.context.partition import KVShard
from vllm_piton.parallel.group import Group


class ContextParallel(NamedTuple):
    # The ranks that share out a step's rows.
    pcp_group: Group = Group()
    # Those that share out a request's cache: all of `rows` if any, each with its neighbours that
    # have other query heads of the same keys.
    dcp_group: Group = Group()
    interleave: int = 1
    # The most rows of a request that decodes.
    max_decode_len: int = 1
    # Whether attention can be computed in parts. Otherwise every step gathers its keys first.
    has_ring: bool = False
    # Otherwise a short request's rows all see each other, in a sharded cache.
    causal: bool = True

    @property
    def is_on(self) -> bool:
        return self.pcp_group.size > 1 or self.dcp_group.size > 1

    @property
    def shard(self) -> KVShard:
        return KVShard(self.dcp_group.rank, self.dcp_group.size, self.interleave)

    @property
    def num_query_ranks(self) -> int:
        """How many ranks' rows read this rank's cache."""
        return min(self.pcp_group.size, self.dcp_group.size)

    def num_local_tokens(self, rows: int) -> int:
        return -(-rows // self.pcp_group.size)

    def uses_ring(self, step: Step) -> bool:
        return self.has_ring and any(len(span.tokens) > self.max_decode_len for span in step.spans)
