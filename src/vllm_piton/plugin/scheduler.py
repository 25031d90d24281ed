"""vLLM's schedulers, for a runner that fails single requests, drafts and takes new weights."""

import time
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from blake3 import blake3
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus, StreamingUpdate

from vllm_piton.plugin.compat.block_hashes import recompute_block_hashes
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.kv_connector.metadata import failure_causes, piton_connectors
from vllm_piton.plugin.kv_connector.prompt_id import transfer_params
from vllm_piton.plugin.lora.digests import (
    AdapterDigests,
    has_adapter_digest,
)
from vllm_piton.plugin.scheduling.dynamic_rope import RopeScheduler
from vllm_piton.plugin.scheduling.step_messages import StepNotes, StepOutput
from vllm_piton.plugin.spec_decode.hidden_states import HiddenStatesConnector


def _drops_output(request: Request) -> bool:
    """True if the request has been restarted, or its turn has ended, since the step was planned."""
    return request.drop_stale_output and request.num_stale_output_tokens > 0


def _salt_images(request: Request, salt: str) -> None:
    """Keeps the encoder cache, which vLLM shares among all requests, within a `cache_salt`."""
    request.mm_features = [
        replace(each, identifier=blake3(ascii((salt, each.identifier)).encode()).hexdigest())
        for each in request.mm_features
    ]
    recompute_block_hashes(request)


def _state_causes(outputs: Mapping[int, EngineCoreOutputs]) -> None:
    """`LLM.generate` drops an output's error, but hands its `stop_reason` to the caller."""
    for output in (each for own in outputs.values() for each in own.outputs if each.error):
        assert output.error
        output.stop_reason = output.error.message
        logger.warning("Request %r has failed: %r", output.request_id, output.error.message)


class _OfRealDrafts(RequestSpecDecodeMetrics):
    def observe(self, num_draft_tokens: int, *args: Any, **kwargs: Any) -> None:
        if num_draft_tokens:
            super().observe(num_draft_tokens, *args, **kwargs)


class PitonScheduler(RopeScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM's other policy gives no cause, and would also end a request that only hoped for a
        # prefix in a store.
        self._fails_without_cache = not self.recompute_kv_load_failures
        self.recompute_kv_load_failures = True
        self._load_causes: dict[str, str] = {}
        self._weights_version = 0
        self._adapter_names = AdapterDigests(always_query=bool(piton_connectors(self.connector)))

    def add_request(self, request: Request) -> None:
        session = self.requests.get(request.request_id)
        if (salt := (session or request).cache_salt) and request.mm_features:
            _salt_images(request, salt)
        if not session:
            self._adapter_names.add(request)
        super().add_request(request)
        if request.spec_decode_metrics:
            request.spec_decode_metrics = _OfRealDrafts.new(self.num_spec_tokens)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        scheduled = super().schedule(*args, **kwargs)
        admitted = [self.requests[new.req_id] for new in scheduled.scheduled_new_reqs]
        salts = {each.request_id: each.cache_salt for each in admitted if each.cache_salt}
        questions = self._adapter_names.take_queries()
        StepNotes(self._weights_version, questions, salts).attach_to(scheduled)
        return scheduled

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        return has_adapter_digest(request) and super()._handle_blocked_waiting_request(request)

    def make_spec_decoding_stats(
        self, spec_decoding_stats: Any, num_draft_tokens: int, *args: Any, **counts: Any
    ) -> Any:
        """Room for drafts that the runner has left empty is no draft."""
        if not num_draft_tokens:
            return spec_decoding_stats
        return super().make_spec_decoding_stats(
            spec_decoding_stats, num_draft_tokens, *args, **counts
        )

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        drafts, void_blocks = {}, set()
        if isinstance(model_runner_output, StepOutput):
            void_blocks = self._void_blocks(model_runner_output)
            self._follow_weights(model_runner_output)
            self._end_failed(model_runner_output.errors)
            drafts = model_runner_output.drafts
            if (checked := model_runner_output.num_verified_drafts) is not None:
                counts = [checked.get(name, 0) for name in model_runner_output.req_ids]
                model_runner_output.num_drafted_tokens_per_req = counts
                model_runner_output.num_verified_tokens_per_req = counts
            if isinstance(self.connector, HiddenStatesConnector):
                self.connector.collect(model_runner_output.hidden_states)
        transfers = model_runner_output.kv_connector_output
        if transfers and self._fails_without_cache:
            self._end_failed_loads(transfers)
        has_errors = bool(self.grammar_compile_error_reqs)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if has_errors:
            _state_causes(outputs)
        if void_blocks:
            self.kv_cache_manager.evict_blocks(void_blocks)
        for name in list(self.failed_recving_kv_req_ids):
            self._queue_again(self.requests[name])
        # Async scheduling makes room for the most. Otherwise vLLM would ask the runner, and with
        # several stages before it has the token that the drafts follow.
        if drafts and not self.scheduler_config.async_scheduling:
            running = [each for each in self.running if each.request_id in drafts]
            names = [each.request_id for each in running]
            self.update_draft_token_ids(DraftTokenIds(names, [drafts[name] for name in names]))
        return outputs

    def _end_failed(self, errors: Mapping[str, RequestError]) -> None:
        for request in filter(None, map(self.requests.get, errors)):
            if not (_drops_output(request) and has_adapter_digest(request)):
                # Despite its name, this ends any request, and sends its client the error.
                self.grammar_compile_error_reqs[request.request_id] = errors[request.request_id]

    def _void_blocks(self, output: StepOutput) -> set[int]:
        """The blocks to evict from the prefix cache, with those of steps that are in flight."""
        blocks = set[int]().union(*output.invalid_blocks.values())
        for request_id in output.invalid_blocks.keys() & self.requests.keys():
            blocks.update(*self.kv_cache_manager.get_block_ids(request_id))
        return blocks

    def _follow_weights(self, output: StepOutput) -> None:
        """Acts on what the runner has said of its weights and its adapters."""
        if output.weights_version != self._weights_version:
            self._weights_version = output.weights_version
            self._forget_all()
        elif output.skipped:
            self._restart_skipped(output.skipped)
        for request in filter(None, map(self.requests.get, output.adapter_digests)):
            if not (has_adapter_digest(request) or request.is_finished()):
                self._adapter_names.set_digest(request, output.adapter_digests[request.request_id])
                # One that has been restarted is computed here, as any preempted request is.
                for connector in (
                    () if request.num_preemptions else piton_connectors(self.connector)
                ):
                    connector.on_new_request(request)

    def _forget_all(self) -> None:
        """Drops every KV cache block and encoder result. Unfinished requests compute them anew."""
        self._restart(list(self.running))
        for request in self.kv_holding_waiting:
            self._release(request)
            request.num_computed_tokens = 0
        # `reset_prefix_cache` would give up if a step in flight still held a block.
        self.kv_cache_manager.evict_blocks(set(range(self.kv_cache_config.num_blocks)))
        self.reset_encoder_cache()

    def _restart_skipped(self, skipped: Container[str]) -> None:
        affected = [x for x in self.running if x.request_id in skipped and not _drops_output(x)]
        self._restart(affected)
        for request in (each for each in affected if each.lora_request):
            self._adapter_names.invalidate(request)
            for connector in piton_connectors(self.connector):
                connector.withdraw(request)

    def _restart(self, requests: list[Request]) -> None:
        """Preempts running requests, and drops the outputs of their steps in flight."""
        for request in reversed(requests):
            self.running.remove(request)
            self._preempt_request(request, time.monotonic(), drop_stale_output=True)

    def _release(self, session: Request) -> None:
        self._free_request_blocks(session)
        self.encoder_cache_manager.free(session)

    @staticmethod
    def _holds_kv_blocks(request: Request) -> bool:
        """A pause counts on finding every idle session among those, also one that is released."""
        is_idle = request.status == RequestStatus.WAITING_FOR_STREAMING_REQ
        return is_idle or RopeScheduler._holds_kv_blocks(request)

    def _handle_stopped_request(self, request: Request) -> bool:
        """Ends a request, or a turn of one whose input is streamed.

        A later turn overwrites the keys of the tokens that this one discards, but an SSM state
        cannot go back. It is ahead if a step in flight has taken in the stop token, and in another
        block after drafts. The next turn then starts from the prefix cache.
        """
        is_ahead = request.num_in_flight_tokens or self.num_spec_tokens
        if not (request.resumable and self.has_mamba_layers and is_ahead):
            return super()._handle_stopped_request(request)
        self._release(request)
        is_finished = super()._handle_stopped_request(request)
        request.num_computed_tokens = 0
        return is_finished

    def _update_request_as_session(self, session: Request, update: StreamingUpdate) -> Any:
        """A turn scores only its own prompt, also where the earlier turns are computed again."""
        params = update.sampling_params
        if (
            params
            and params.prompt_logprobs is not None
            and params.prompt_logprob_token_ids is None
        ):
            params.prompt_logprob_start = max(
                params.prompt_logprob_start or 0, session.num_tokens - 1
            )
        return super()._update_request_as_session(session, update)

    def _queue_again(self, request: Request) -> None:
        """One whose load has failed.

        vLLM would leave it ahead of the other loads. With a sliding window it needs more blocks
        than it had, and would wait for theirs, while they wait for it.
        """
        self.kv_holding_waiting.remove_requests([request])
        self._handle_blocked_waiting_request(request)
        self._unreserve_parked(request)
        self.waiting.prepend_request(request)

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        for connector in piton_connectors(self.connector):
            connector.on_preemption(request)

    def _end_failed_loads(self, transfers: KVConnectorOutput) -> None:
        """One rank may give the cause some steps before the last is done."""
        self._load_causes = failure_causes(transfers.kv_connector_worker_meta) | self._load_causes
        for name in transfers.finished_recving or ():
            cause, request = self._load_causes.pop(name, None), self.requests[name]
            if (
                cause
                and not request.is_finished()
                and transfer_params(request).get("do_remote_prefill")
            ):
                message = f"The prompt's cache did not arrive: {cause}."
                self.grammar_compile_error_reqs[name] = RequestError("generation_error", message)


class PitonAsyncScheduler(PitonScheduler, AsyncScheduler):
    pass
