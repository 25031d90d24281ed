"""The KV producer's scheduler logic: which prompts are published for sending, and for how long.

The KV cache itself is sent by the workers, in `kv_transfer/sender.py`.

Each published prompt has a *lease* with its own references to the prompt's KV cache blocks. So the
blocks outlive their request, and are not freed when a sliding window moves past them.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_piton.kv_transfer.sender import PrefillProgress, PromptInfo
from vllm_piton.plugin.kv_connector.metadata import StepMetadata, WorkerReport

# A store that is still writing keeps a finished request's blocks for up to this many leases, while
# less than this share of the KV cache is in use.
_MAX_STORE_LEASES, _MAX_STORE_USAGE = 12, 0.9


@dataclass
class _Lease:
    prompt: PromptInfo
    # None once the request has finished. Only then can the lease expire.
    request: Request | None
    last_renewal: float = 0
    finished_at: float = 0
    num_preemptions: int = 0
    # How many of the prompt's tokens have been scheduled.
    num_tokens: int = 0
    num_ranks_done: int = 0
    # By KV cache group, and then by index in the block table.
    blocks: dict[int, dict[int, KVCacheBlock]] = field(default_factory=lambda: defaultdict(dict))


class Producer:
    """Holds the blocks of published prompts, until consumers release them or their leases end."""

    def __init__(
        self, manager: KVCacheManager, metadata: StepMetadata, num_ranks: int, lease: float
    ) -> None:
        """Instructions for the workers are collected in `metadata`. `lease` is in seconds."""
        self._manager, self._metadata = manager, metadata
        self._num_ranks, self._lease_seconds = num_ranks, lease
        self._leases: dict[str, _Lease] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._leases

    @property
    def needs_steps(self) -> bool:
        """True if a lease depends on steps. One for a store can wait for its paused request."""
        return any(x.prompt.is_awaited or not x.request for x in self._leases.values())

    @property
    def has_pending_frees(self) -> bool:
        """True if a finished request's blocks are still leased, and so will soon be freed."""
        return any(not lease.request for lease in self._leases.values())

    def publish(self, request: Request, prompt: PromptInfo) -> None:
        """Offer the KV cache of a request's prompt to consumers, chunk by chunk as it is computed.

        This opens a lease on the request's blocks, which replaces any earlier one.
        """
        self.withdraw(request.request_id)
        self._leases[request.request_id] = _Lease(prompt, request)
        self._metadata.to_publish[request.request_id] = prompt

    def publish_computed(
        self, lease_id: str, prompt: PromptInfo, blocks: Sequence[Sequence[KVCacheBlock]]
    ) -> None:
        """Offer a prefix that is already in `blocks`, by KV cache group, and start its lease."""
        self.withdraw(lease_id)
        now = time.monotonic()
        lease = self._leases[lease_id] = _Lease(
            prompt, None, now, now, num_tokens=prompt.num_tokens
        )
        self._metadata.to_publish[lease_id] = prompt
        progress = self._hold_blocks(lease, blocks)
        self._metadata.progress[lease_id] = progress._replace(first_cached=progress.first_kept)

    def finish(self, request_id: str) -> None:
        """Start the lease timer of a finished request, or withdraw an incomplete prompt."""
        if not (lease := self._leases.get(request_id)):
            return
        lease.request, lease.last_renewal = None, time.monotonic()
        lease.finished_at = lease.last_renewal
        if lease.num_tokens < lease.prompt.num_tokens:
            self.withdraw(request_id)

    def preempt(self, request_id: str) -> None:
        """Free a preempted request's leased blocks. Its prompt stays published for the retry."""
        if (lease := self._leases.get(request_id)) and lease.request:
            self._free_blocks(lease)
            lease.num_preemptions += 1
            progress = PrefillProgress(num_preemptions=lease.num_preemptions)
            self._metadata.progress[request_id] = progress

    def withdraw(self, request_id: str) -> None:
        """End a lease and free its blocks. The workers are told before any step reuses them."""
        if lease := self._leases.pop(request_id, None):
            self._free_blocks(lease)
            self._metadata.progress.pop(request_id, None)
            if not self._metadata.to_publish.pop(request_id, None):
                self._metadata.to_withdraw.append(request_id)

    def withdraw_unawaited(self) -> None:
        """Free the blocks of finished requests that only a store was still to get."""
        for lease_id, lease in list(self._leases.items()):
            if not lease.request and not lease.prompt.is_awaited:
                self.withdraw(lease_id)

    def update_leases(self, scheduler_output: SchedulerOutput) -> int:
        """Lease the blocks that a step computes, end expired leases, and count those of P/D."""
        now, expired = time.monotonic(), []
        for request_id, lease in self._leases.items():
            if not lease.request:
                expired += [request_id] * (now - lease.last_renewal > self._lease_seconds)
                continue
            num_scheduled = scheduler_output.num_scheduled_tokens.get(request_id)
            if num_scheduled and lease.num_tokens < lease.prompt.num_tokens:
                lease.num_tokens = min(
                    lease.prompt.num_tokens, lease.request.num_computed_tokens + num_scheduled
                )
                blocks = self._manager.get_blocks(request_id).blocks
                self._metadata.progress[request_id] = self._hold_blocks(lease, blocks)
        num_awaited = sum(self._leases[request_id].prompt.is_awaited for request_id in expired)
        for request_id in expired:
            self.withdraw(request_id)
        return num_awaited

    def update_from_report(self, report: WorkerReport) -> None:
        """Renew the leases that consumers still use, and end those that all ranks are done with."""
        for request_id, lease in list(self._leases.items()):
            if lease.prompt.prompt_id in report.active_prompt_ids and self._is_renewable(lease):
                lease.last_renewal = time.monotonic()
            lease.num_ranks_done += report.num_ranks_done[request_id]
            if lease.num_ranks_done >= self._num_ranks:
                self.withdraw(request_id)

    def _is_renewable(self, lease: _Lease) -> bool:
        return lease.prompt.is_awaited or (
            time.monotonic() - lease.finished_at < _MAX_STORE_LEASES * self._lease_seconds
            and self._manager.usage < _MAX_STORE_USAGE
        )

    def _hold_blocks(
        self, lease: _Lease, by_group: Sequence[Sequence[KVCacheBlock]]
    ) -> PrefillProgress:
        """Reference the prompt's new blocks: of a sliding window, only those that decode needs."""
        block_ids, first_cached, first_kept = [], [], []
        managers = self._manager.coordinator.single_type_managers
        for group, blocks in enumerate(by_group):
            block_size, held = managers[group].block_size, lease.blocks[group]
            needed = managers[group].get_num_skipped_tokens(lease.prompt.num_tokens) // block_size
            indices = range(needed, -(-lease.num_tokens // block_size))
            new = {i: blocks[i] for i in indices if i not in held and not blocks[i].is_null}
            self._manager.block_pool.touch(list(new.values()))
            held |= new
            block_ids.append([held.get(i, block).block_id for i, block in enumerate(blocks)])
            first = next((i for i, block_id in enumerate(block_ids[-1]) if block_id), len(blocks))
            first_cached.append(first * block_size)
            first_kept.append(max(first, needed) * block_size)
        return PrefillProgress(
            block_ids,
            lease.num_tokens,
            tuple(first_cached),
            tuple(first_kept),
            lease.num_preemptions,
        )

    def _free_blocks(self, lease: _Lease) -> None:
        # In reverse, so that the start of a prompt stays longest in the prefix cache.
        for held in lease.blocks.values():
            self._manager.block_pool.free_blocks(list(reversed(held.values())))
        lease.blocks.clear()
        lease.num_tokens = 0
