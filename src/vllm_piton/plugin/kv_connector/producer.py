"""The scheduler's side of a prefill server: which prompts are offered, and for how long.

An offer holds its own references to its blocks. So they outlast the request, and a sliding window.
"""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_piton.kv_transfer.sender import PrefillProgress, PromptInfo
from vllm_piton.plugin.kv_connector.metadata import Instructions, Report


@dataclass
class _Lease:
    offer: PromptInfo
    # None once it has finished, and the lease runs.
    request: Request | None
    renewed: float = 0
    tokens: int = 0
    ranks_done: int = 0
    # By group, and by their place in the request.
    held: dict[int, dict[int, KVCacheBlock]] = field(default_factory=lambda: defaultdict(dict))


class Offering:
    def __init__(
        self, manager: KVCacheManager, instructions: Instructions, ranks: int, seconds: float
    ) -> None:
        self._manager, self._instructions = manager, instructions
        self._ranks, self._seconds = ranks, seconds
        self._leases: dict[str, _Lease] = {}

    def __bool__(self) -> bool:
        return bool(self._leases)

    @property
    def frees_blocks_soon(self) -> bool:
        return any(not lease.request for lease in self._leases.values())

    def add(self, request: Request, offer: PromptInfo) -> None:
        self.withdraw(request.request_id)
        self._leases[request.request_id] = _Lease(offer, request)
        self._instructions.offers[request.request_id] = offer

    def finish(self, name: str) -> None:
        if not (lease := self._leases.get(name)):
            return
        lease.request, lease.renewed = None, time.monotonic()
        if lease.tokens < lease.offer.num_tokens:
            self.withdraw(name)

    def preempt(self, name: str) -> None:
        if (lease := self._leases.get(name)) and lease.request:
            self._let_go(lease)
            self._instructions.progress[name] = PrefillProgress()

    def withdraw(self, name: str) -> None:
        """The ranks hear of it before any step in which the blocks have another owner."""
        if lease := self._leases.pop(name, None):
            self._let_go(lease)
            self._instructions.progress.pop(name, None)
            if not self._instructions.offers.pop(name, None):
                self._instructions.withdrawn.append(name)

    def plan(self, scheduled: SchedulerOutput) -> int:
        """Returns how many leases have run out."""
        now, expired = time.monotonic(), []
        for name, lease in self._leases.items():
            if not lease.request:
                expired += [name] * (now - lease.renewed > self._seconds)
                continue
            if (
                rows := scheduled.num_scheduled_tokens.get(name)
            ) and lease.tokens < lease.offer.num_tokens:
                lease.tokens = min(lease.offer.num_tokens, lease.request.num_computed_tokens + rows)
                self._instructions.progress[name] = self._hold(name, lease)
        for name in expired:
            self.withdraw(name)
        return len(expired)

    def hear(self, report: Report) -> None:
        for name, lease in list(self._leases.items()):
            if lease.offer.prompt_id in report.wanted:
                lease.renewed = time.monotonic()
            lease.ranks_done += report.done[name]
            if lease.ranks_done >= self._ranks:
                self.withdraw(name)

    def _hold(self, name: str, lease: _Lease) -> PrefillProgress:
        """Of a window's blocks, only those that decoding will still see."""
        tables, firsts, kept = [], [], []
        managers = self._manager.coordinator.single_type_managers
        for group, blocks in enumerate(self._manager.get_blocks(name).blocks):
            span, held = managers[group].block_size, lease.held[group]
            needed = managers[group].get_num_skipped_tokens(lease.offer.num_tokens) // span
            places = range(needed, -(-lease.tokens // span))
            new = {at: blocks[at] for at in places if at not in held and not blocks[at].is_null}
            self._manager.block_pool.touch(list(new.values()))
            held |= new
            tables.append([held.get(at, block).block_id for at, block in enumerate(blocks)])
            first = next(at for at, block in enumerate(tables[-1]) if block)
            firsts.append(first * span)
            kept.append(max(first, needed) * span)
        return PrefillProgress(tables, lease.tokens, tuple(firsts), tuple(kept))

    def _let_go(self, lease: _Lease) -> None:
        """From the end, so that the start of a prompt stays longest in the prefix cache."""
        for held in lease.held.values():
            self._manager.block_pool.free_blocks(list(reversed(held.values())))
        lease.held.clear()
        lease.tokens = 0
