"""How one rank takes part in context parallelism."""

from typing import NamedTuple

from vllm_piton.batch.step import Step
from vllm_piton.parallel.context.partition import Shard
from vllm_piton.parallel.group import Group


class Spread(NamedTuple):
    # The ranks that share out a step's rows.
    rows: Group = Group()
    # Those that share out a request's cache: all of `rows` if any, each with its neighbours that
    # have other query heads of the same keys.
    cache: Group = Group()
    interleave: int = 1
    # The most rows of a request that decodes.
    short: int = 1
    # Whether attention can be computed in parts. Otherwise every step gathers its keys first.
    has_ring: bool = False
    # Otherwise a short request's rows all see each other, in a sharded cache.
    causal: bool = True

    @property
    def is_on(self) -> bool:
        return self.rows.size > 1 or self.cache.size > 1

    @property
    def shard(self) -> Shard:
        return Shard(self.cache.rank, self.cache.size, self.interleave)

    @property
    def row_senders(self) -> int:
        """How many ranks' rows read this rank's cache."""
        return min(self.rows.size, self.cache.size)

    def own_rows(self, rows: int) -> int:
        return -(-rows // self.rows.size)

    def takes_ring(self, step: Step) -> bool:
        return self.has_ring and any(len(span.tokens) > self.short for span in step.spans)
