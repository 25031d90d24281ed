"""The scheduler's logic for filling a KV store: which prefixes of a request go there, and when."""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.sender import PromptInfo
from vllm_piton.kv_transfer.store.load_policy import LoadPolicy
from vllm_piton.kv_transfer.store.lookup import StoreGeometry
from vllm_piton.plugin.kv_connector.producer import Producer
from vllm_piton.plugin.kv_connector.prompt_id import token_chain_of


class _Prefill(NamedTuple):
    request: Request
    began: float
    num_uncached: int


class StoreWriter:
    """Publishes each prompt while it is computed, and each answer when its request ends.

    An SSM state is overwritten by the next token. So a model with SSM layers publishes only what
    the prefix cache has kept: a whole number of blocks, after the prefill and at the end.
    """

    def __init__(
        self,
        manager: KVCacheManager,
        producer: Producer,
        secret: Secret,
        geometry: StoreGeometry,
        policy: LoadPolicy,
    ) -> None:
        self._manager, self._producer, self._secret = manager, producer, secret
        self._geometry, self._policy = geometry, policy
        # The requests that are yet to be scheduled, and the segments that each need not store.
        self._waiting: dict[str, tuple[Request, frozenset[bytes]]] = {}
        self._prefills: dict[str, _Prefill] = {}
        # The prefixes to take from the prefix cache in the next step. vLLM puts an answer's SSM
        # state there only when it frees the request.
        self._cached: deque[tuple[Request, int]] = deque()

    def add(self, request: Request) -> None:
        """Register a request whose prompt is to be published once it is scheduled."""
        self._waiting[request.request_id] = request, frozenset()

    def leave_out(self, request_id: str, stored_hashes: frozenset[bytes]) -> None:
        """Note which segments of a prompt the store has. Asking it would delay the first token."""
        if waiting := self._waiting.get(request_id):
            self._waiting[request_id] = waiting[0], stored_hashes

    def update(self, scheduler_output: SchedulerOutput) -> None:
        """Publish the prompts that a step begins, and the SSM states that earlier ones left."""
        for request_id, prefill in list(self._prefills.items()):
            if prefill.request.num_output_tokens:
                self._end_prefill(request_id)
        while self._cached:
            self._publish_cached(*self._cached.popleft())
        for request_id in scheduler_output.num_scheduled_tokens if self._waiting else ():
            if waiting := self._waiting.pop(request_id, None):
                self._begin_prefill(*waiting)

    def finish(self, request: Request, is_storable: bool) -> None:
        """Publish a request's prompt and answer, just before its blocks are freed."""
        self._waiting.pop(request.request_id, None)
        has_failed = request.status == RequestStatus.FINISHED_ERROR
        if has_failed or not is_storable or not request.num_output_tokens:
            self._prefills.pop(request.request_id, None)
            return
        self._end_prefill(request.request_id)
        # The last token has no KV cache, and a step in flight may still fail to write one.
        num_computed = request.num_computed_tokens - request.num_in_flight_tokens
        num_tokens = min(num_computed, request.num_tokens - 1)
        num_tokens -= num_tokens % self._geometry.tail_step
        if self._geometry.state_interval:
            if num_tokens >= request.num_prompt_tokens:
                self._cached.append((request, num_tokens))
        # The next turn cannot find the prompt's own end, so a short answer gets an end before it.
        # An answer of one token is seldom a chat's.
        elif num_tokens and request.num_output_tokens > 1:
            self._publish(request, num_tokens, self._manager.get_blocks(request.request_id).blocks)

    def _begin_prefill(self, request: Request, stored_hashes: frozenset[bytes]) -> None:
        num_uncached = request.num_prompt_tokens - request.num_computed_tokens
        self._prefills[request.request_id] = _Prefill(request, time.monotonic(), num_uncached)
        if not self._geometry.state_interval and request.num_prompt_tokens > 1:
            prompt = self._prefix(request, request.num_prompt_tokens - 1)
            self._producer.publish(request, prompt._replace(stored_hashes=stored_hashes))

    def _end_prefill(self, request_id: str) -> None:
        if prefill := self._prefills.pop(request_id, None):
            self._policy.record_prefill(prefill.num_uncached, prefill.began, time.monotonic())
            if self._geometry.state_interval:
                self._cached.append((prefill.request, prefill.request.num_prompt_tokens - 1))

    def _publish_cached(self, request: Request, num_tokens: int) -> None:
        """Publish the longest hit in the prefix cache that is a whole number of blocks."""
        interval, coordinator = self._geometry.state_interval, self._manager.coordinator
        while limit := num_tokens - num_tokens % interval:
            blocks, num_tokens, *_ = coordinator.find_longest_cache_hit(request.block_hashes, limit)
            if num_tokens and not num_tokens % interval:
                return self._publish(request, num_tokens, blocks)
        return None

    def _publish(
        self, request: Request, num_tokens: int, blocks: Sequence[Sequence[KVCacheBlock]]
    ) -> None:
        lease_id = f"{request.request_id}\0{num_tokens}"
        self._producer.publish_computed(lease_id, self._prefix(request, num_tokens), blocks)

    def _prefix(self, request: Request, num_tokens: int) -> PromptInfo:
        chain = token_chain_of(request, num_tokens, self._secret, self._geometry.segment_size)
        prompt_id = self._secret.derive_key(chain.hashes[-1])
        return PromptInfo(prompt_id, num_tokens, chain.hashes, is_awaited=False)
