"""Keeps KV cache that was rotated for one sequence length from serving another."""

from dataclasses import dataclass
from time import monotonic
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_piton.attention_metadata.rope import LONGROPE
from vllm_piton.plugin.compat.block_hashes import recompute_block_hashes
from vllm_piton.plugin.config.rope import rope_scalings_of
from vllm_piton.plugin.kv_connector.metadata import piton_connectors

_SALT_PREFIX = "piton rope v1 "


@dataclass
class _Rotated:
    """A request's salt as it arrived, and the lengths that its KV cache is rotated for."""

    request: Request
    salt: str | None
    lengths: list[int]


class RopeScheduler(Scheduler):
    """Does nothing unless the model has dynamic NTK or LongRoPE, and requests can outgrow it.

    The lengths go into a long request's `cache_salt`, which names its blocks in the prefix cache
    and in KV transfers. When they change, as when a LongRoPE request outgrows the short factors
    while it decodes, its KV cache is computed again.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rope_scalings = rope_scalings_of(self.vllm_config.model_config)
        self._rotated: dict[str, _Rotated] = {}

    def add_request(self, request: Request) -> None:
        if self._rope_scalings and request.request_id not in self.requests:
            rotated = _Rotated(request, request.cache_salt, self._rope_lengths(request))
            self._rotated[request.request_id] = rotated
            self._salt(rotated)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        for name, rotated in list(self._rotated.items()):
            request = rotated.request
            if request.is_finished():
                del self._rotated[name]
            elif (lengths := self._rope_lengths(request)) != rotated.lengths:
                self._drop_kv_cache(request)
                rotated.lengths = lengths
                self._salt(rotated)
            elif request.status == RequestStatus.RUNNING:
                self._stay_within_short_factors(request)
        return super().schedule(*args, **kwargs)

    def _rope_lengths(self, request: Request) -> list[int]:
        counts = request.num_prompt_tokens, request.num_tokens
        return [scaling.scaled_len(*counts) for scaling in self._rope_scalings]

    def _salt(self, rotated: _Rotated) -> None:
        request, salt = rotated.request, rotated.salt
        is_scaled = rotated.lengths != [scaling.trained_len for scaling in self._rope_scalings]
        # A client's own salt must not pass for one of these.
        if is_scaled or (salt or "").startswith(_SALT_PREFIX):
            salt = f"{_SALT_PREFIX}{rotated.lengths} {salt or ''}"
        if salt != request.cache_salt:
            request.cache_salt = salt
            recompute_block_hashes(request)

    def _drop_kv_cache(self, request: Request) -> None:
        # A prompt that is offered keeps the blocks that it has, since its name is theirs.
        for connector in piton_connectors(self.connector):
            connector.detach_prompt(request)
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, monotonic())
        elif request.num_computed_tokens:
            # A streaming session keeps its blocks while it waits for its next turn.
            self._free_request_blocks(request)
            request.num_computed_tokens = 0

    def _stay_within_short_factors(self, request: Request) -> None:
        """Schedules no token or draft beyond LongRoPE's short factors while they are in use."""
        for kind, trained_len in self._rope_scalings:
            if kind != LONGROPE or request.num_tokens > trained_len:
                continue
            room = trained_len - request.num_tokens - request.num_output_placeholders
            if room < 0:
                # It sits out this step. The steps in flight will tell whether it has crossed.
                request.next_decode_eligible_step = max(
                    request.next_decode_eligible_step, self.current_step + 2
                )
            elif len(request.spec_token_ids) > room:
                request.spec_token_ids = request.spec_token_ids[:room]
