"""Scheduling for dynamic NTK and LongRoPE, where RoPE depends on the sequence length.

KV cache that was computed for one length must not serve a request of another.
"""

from dataclasses import dataclass
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from vllm_piton.attention_metadata.rope import LONGROPE
from vllm_piton.plugin.compat.block_hashes import recompute_block_hashes
from vllm_piton.plugin.config.rope import rope_scalings_of
from vllm_piton.plugin.kv_connector.metadata import piton_connectors
from vllm_piton.plugin.scheduling.restart import RestartingScheduler

_SALT_PREFIX = "piton rope v1 "


@dataclass
class _RopeState:
    request: Request
    # The `cache_salt` that the request arrived with.
    client_salt: str | None
    # For each of the model's RoPE scalings, the length that the request's KV cache is computed for.
    lengths: list[int]


class RopeScheduler(RestartingScheduler):
    """Keeps a request's KV cache consistent with a RoPE that depends on the sequence length.

    It does nothing unless the model has dynamic NTK or LongRoPE, and requests can outgrow the
    trained length. The lengths go into a long request's `cache_salt`, which keys its blocks in the
    prefix cache and in KV transfers. When they change, as when a LongRoPE request outgrows the
    short factors during decode, the request's KV cache is computed again.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rope_scalings = rope_scalings_of(self.vllm_config.model_config)
        self._rope_states: dict[str, _RopeState] = {}

    def add_request(self, request: Request) -> None:
        """Salt a new request with its RoPE lengths, and queue it."""
        if self._rope_scalings and request.request_id not in self.requests:
            state = _RopeState(request, request.cache_salt, self._rope_lengths(request))
            self._rope_states[request.request_id] = state
            self._update_salt(state)
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        """Restart the requests whose RoPE lengths have changed, and then schedule a step."""
        for request_id, state in list(self._rope_states.items()):
            request = state.request
            if request.is_finished():
                del self._rope_states[request_id]
            elif (lengths := self._rope_lengths(request)) != state.lengths:
                self._restart_for_new_lengths(request)
                state.lengths = lengths
                self._update_salt(state)
            elif request.status == RequestStatus.RUNNING:
                self._stay_within_short_factors(request)
        return super().schedule(*args, **kwargs)

    def _rope_lengths(self, request: Request) -> list[int]:
        counts = request.num_prompt_tokens, request.num_tokens
        return [scaling.scaled_len(*counts) for scaling in self._rope_scalings]

    def _update_salt(self, state: _RopeState) -> None:
        request, salt = state.request, state.client_salt
        is_scaled = state.lengths != [scaling.trained_len for scaling in self._rope_scalings]
        # A client's salt must not be able to imitate a salt that is made here.
        if is_scaled or (salt or "").startswith(_SALT_PREFIX):
            salt = f"{_SALT_PREFIX}{state.lengths} {salt or ''}"
        if salt != request.cache_salt:
            request.cache_salt = salt
            recompute_block_hashes(request)

    def _restart_for_new_lengths(self, request: Request) -> None:
        # A prompt that a KV producer has published keeps its blocks, which match its old salt.
        for connector in piton_connectors(self.connector):
            connector.detach_prompt(request)
        if request.status == RequestStatus.RUNNING or request.num_computed_tokens:
            self._restart(request, drop_stale_output=False)

    def _stay_within_short_factors(self, request: Request) -> None:
        """Schedule no token or draft beyond LongRoPE's short factors while they are in use."""
        for kind, trained_len in self._rope_scalings:
            if kind != LONGROPE or request.num_tokens > trained_len:
                continue
            num_left = trained_len - request.num_tokens - request.num_output_placeholders
            if num_left < 0:
                # Skip this step. The steps in flight will show whether the request has crossed.
                request.next_decode_eligible_step = max(
                    request.next_decode_eligible_step, self.current_step + 2
                )
            elif len(request.spec_token_ids) > num_left:
                request.spec_token_ids = request.spec_token_ids[:num_left]
