"""Piton's subclasses of vLLM's scheduler.

They add per-request failures, draft tokens in the step's output, weight reloads, LoRA adapters
keyed by content, checks of prompt embeddings, and errors for failed KV loads.
"""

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
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_piton.plugin.compat.block_hashes import recompute_block_hashes
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.kv_connector.metadata import failure_causes, piton_connectors
from vllm_piton.plugin.kv_connector.prompt_id import transfer_params
from vllm_piton.plugin.lora.digests import (
    AdapterDigests,
    has_adapter_digest,
)
from vllm_piton.plugin.scheduling.prompt_embeds import (
    InvalidPromptEmbedsError,
    prepare_prompt_embeds,
)
from vllm_piton.plugin.scheduling.step_messages import StepNotes, StepOutput
from vllm_piton.plugin.scheduling.step_size import StepSizeScheduler
from vllm_piton.plugin.spec_decode.hidden_states import HiddenStatesConnector
from vllm_piton.spec_decode.self_draft import MAX_NUM_DRAFTS


def _is_output_stale(request: Request) -> bool:
    """Whether the request has been restarted, or its turn has ended, since the step was sent."""
    return request.drop_stale_output and request.num_stale_output_tokens > 0


def _salt_mm_features(request: Request, salt: str) -> None:
    """Isolate the encoder cache, which vLLM shares among all requests, by `cache_salt`."""
    request.mm_features = [
        replace(feature, identifier=blake3(ascii((salt, feature.identifier)).encode()).hexdigest())
        for feature in request.mm_features
    ]
    recompute_block_hashes(request)


def _report_errors(outputs: Mapping[int, EngineCoreOutputs]) -> None:
    """Log each error, and copy it to `stop_reason`, since `LLM.generate` drops `error`."""
    for output in (x for client in outputs.values() for x in client.outputs if x.error):
        assert output.error
        output.stop_reason = output.error.message
        logger.warning("Request %r has failed: %r", output.request_id, output.error.message)


class _NonEmptyDraftMetrics(RequestSpecDecodeMetrics):
    def observe(self, num_draft_tokens: int, *args: Any, **kwargs: Any) -> None:
        if num_draft_tokens:
            super().observe(num_draft_tokens, *args, **kwargs)


class PitonScheduler(StepSizeScheduler):
    """vLLM's scheduler, extended to send `StepNotes` to Piton's runner and read its `StepOutput`.

    A `--scheduler-cls` must derive from this class, or from `PitonAsyncScheduler`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM's `fail` policy for KV loads gives no cause, and would also end a request that only
        # missed a prefix in a store. So vLLM always recomputes, and `_end_failed_loads` fails.
        self._fails_on_kv_load_error = not self.recompute_kv_load_failures
        self.recompute_kv_load_failures = True
        self._load_causes: dict[str, str] = {}
        self._weights_version = 0
        self._adapter_digests = AdapterDigests(always_query=bool(piton_connectors(self.connector)))

    def add_request(self, request: Request) -> None:
        """Queue a request, with its images keyed by its salt and its LoRA adapter by content."""
        session = self.requests.get(request.request_id)
        if (salt := (session or request).cache_salt) and request.mm_features:
            _salt_mm_features(request, salt)
        if request.prompt_embeds is not None:
            self._admit_prompt_embeds(request)
        if not session:
            self._adapter_digests.add(request)
        super().add_request(request)
        if request.spec_decode_metrics:
            request.spec_decode_metrics = _NonEmptyDraftMetrics.new(self.num_spec_tokens)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        """Schedule a step as vLLM does, and attach `StepNotes` to it."""
        scheduled = super().schedule(*args, **kwargs)
        admitted = [self.requests[new.req_id] for new in scheduled.scheduled_new_reqs]
        salts = {new.request_id: new.cache_salt for new in admitted if new.cache_salt}
        for new, request in zip(scheduled.scheduled_new_reqs, admitted, strict=True):
            # vLLM may cut off the cached part, which the repetition penalty needs too.
            new.prompt_is_token_ids = request.prompt_is_token_ids
        queries, updates = self._adapter_digests.take_queries(), self._take_aux_output_updates()
        StepNotes(self._weights_version, queries, salts, updates).attach_to(scheduled)
        return scheduled

    def _admit_prompt_embeds(self, request: Request) -> None:
        try:
            prepare_prompt_embeds(self.vllm_config, request)
        except InvalidPromptEmbedsError as error:
            refusal = RequestError("validation_error", str(error))
            self.grammar_compile_error_reqs[request.request_id] = refusal

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        if request.request_id in self.grammar_compile_error_reqs:
            return False
        return has_adapter_digest(request) and super()._handle_blocked_waiting_request(request)

    def make_spec_decoding_stats(
        self, spec_decoding_stats: Any, num_draft_tokens: int, *args: Any, **counts: Any
    ) -> Any:
        """Update the acceptance statistics, unless the runner left all draft slots empty."""
        if not num_draft_tokens:
            return spec_decoding_stats
        # vLLM would size them by a `--speculative-config`, which self-drafting does not have.
        size = self.num_spec_tokens or MAX_NUM_DRAFTS
        spec_decoding_stats = spec_decoding_stats or SpecDecodingStats.new(size)
        return super().make_spec_decoding_stats(
            spec_decoding_stats, num_draft_tokens, *args, **counts
        )

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        """Apply a step's output as vLLM does, and act on the further fields of `StepOutput`."""
        drafts, invalid_blocks = {}, set()
        if isinstance(model_runner_output, StepOutput):
            invalid_blocks = self._blocks_to_evict(model_runner_output)
            if invalid_blocks and self.aux_output_connector:
                # When a request ends, the connector counts on rows for its blocks that are cached.
                self.kv_cache_manager.evict_blocks(invalid_blocks)
            self._follow_weights(model_runner_output)
            self._end_failed(model_runner_output.errors)
            drafts = model_runner_output.drafts
            self.num_draft_slots = model_runner_output.num_draft_slots
            if (verified := model_runner_output.num_verified_drafts) is not None:
                counts = [verified.get(request_id, 0) for request_id in model_runner_output.req_ids]
                model_runner_output.num_drafted_tokens_per_req = counts
                model_runner_output.num_verified_tokens_per_req = counts
            if isinstance(self.connector, HiddenStatesConnector):
                self.connector.collect(model_runner_output.hidden_states)
        transfers = model_runner_output.kv_connector_output
        if transfers and self._fails_on_kv_load_error:
            self._end_failed_loads(transfers)
        has_errors = bool(self.grammar_compile_error_reqs)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if has_errors:
            _report_errors(outputs)
        if invalid_blocks:
            self.kv_cache_manager.evict_blocks(invalid_blocks)
        for request_id in list(self.failed_recving_kv_req_ids):
            self._requeue_after_failed_load(self.requests[request_id])
        # Async scheduling reserves the maximum number of draft slots. Without it, vLLM would ask
        # the runner for drafts, and under PP before the runner has the token that they follow.
        if drafts and not self.scheduler_config.async_scheduling:
            running = [request for request in self.running if request.request_id in drafts]
            request_ids = [request.request_id for request in running]
            self.update_draft_token_ids(
                DraftTokenIds(request_ids, [drafts[request_id] for request_id in request_ids])
            )
        return outputs

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        """Empty the prefix cache, even if a KV store is still being written from it."""
        for connector in piton_connectors(self.connector):
            connector.before_prefix_cache_reset()
        return super().reset_prefix_cache(*args, **kwargs)

    def _end_failed(self, errors: Mapping[str, RequestError]) -> None:
        for request in filter(None, map(self.requests.get, errors)):
            if not (_is_output_stale(request) and has_adapter_digest(request)):
                # Despite its name, this ends any request, and sends its client the error.
                self.grammar_compile_error_reqs[request.request_id] = errors[request.request_id]

    def _blocks_to_evict(self, output: StepOutput) -> set[int]:
        """Return the invalid blocks, and those that steps in flight have added to the requests."""
        block_ids = set[int]().union(*output.invalid_blocks.values())
        for request_id in output.invalid_blocks.keys() & self.requests.keys():
            block_ids.update(*self.kv_cache_manager.get_block_ids(request_id))
        return block_ids

    def _follow_weights(self, output: StepOutput) -> None:
        """Act on the runner's weights version, skipped requests and LoRA adapter digests."""
        if output.weights_version != self._weights_version:
            self._weights_version = output.weights_version
            self._restart_all()
        elif output.skipped:
            self._restart_skipped(output.skipped)
        for request in filter(None, map(self.requests.get, output.adapter_digests)):
            if not (has_adapter_digest(request) or request.is_finished()):
                digest = output.adapter_digests[request.request_id]
                self._adapter_digests.set_digest(request, digest)
                # A restarted request is computed locally, as any preempted request is.
                if not request.num_preemptions:
                    for connector in piton_connectors(self.connector):
                        connector.on_new_request(request)

    def _restart_all(self) -> None:
        """Drop every KV cache block and encoder output. Unfinished requests compute them again."""
        # In reverse, since each preempted request goes to the front of the waiting queue.
        for request in self.running[::-1]:
            self._restart(request, drop_stale_output=True)
        for request in self.kv_holding_waiting:
            self._restart(request, drop_stale_output=True)
        # `reset_prefix_cache` would give up if a step in flight still held a block.
        self.kv_cache_manager.evict_blocks(set(range(self.kv_cache_config.num_blocks)))
        self.reset_encoder_cache()
        if self.aux_output_connector:
            self.aux_output_connector.reset()

    def _restart_skipped(self, skipped: Container[str]) -> None:
        affected = [x for x in self.running if x.request_id in skipped and not _is_output_stale(x)]
        for request in reversed(affected):
            self._restart(request, drop_stale_output=True)
        for request in (request for request in affected if request.lora_request):
            self._adapter_digests.invalidate(request)
            for connector in piton_connectors(self.connector):
                connector.withdraw(request)

    @staticmethod
    def _holds_kv_blocks(request: Request) -> bool:
        """Whether a request holds KV blocks, or is an idle session, which a pause must find."""
        is_idle = request.status == RequestStatus.WAITING_FOR_STREAMING_REQ
        return is_idle or StepSizeScheduler._holds_kv_blocks(request)

    def _handle_stopped_request(self, request: Request) -> bool:
        """End a request, or one turn of a streaming session.

        The next turn overwrites the KV of the tokens that this turn discards, but an SSM state
        cannot be rolled back. The state is ahead if a step in flight has consumed the stop token,
        and in another block after drafts. The next turn then starts from the prefix cache. So
        it does with routed experts, whose record cannot be rolled back either.
        """
        is_ahead = request.num_in_flight_tokens or self.num_spec_tokens
        if not (
            request.resumable
            and ((self.has_mamba_layers and is_ahead) or self.aux_output_connector)
        ):
            return super()._handle_stopped_request(request)
        self._free_caches(request)
        is_finished = super()._handle_stopped_request(request)
        request.num_computed_tokens = 0
        return is_finished

    def _update_request_as_session(self, session: Request, update: StreamingUpdate) -> Any:
        """Limit prompt logprobs and routed experts to the new turn, whatever is computed again."""
        params = update.sampling_params
        if params:
            params.routed_experts_prompt_start += session.num_tokens - 1
        if (
            params
            and params.prompt_logprobs is not None
            and params.prompt_logprob_token_ids is None
        ):
            params.prompt_logprob_start = max(
                params.prompt_logprob_start or 0, session.num_tokens - 1
            )
        return super()._update_request_as_session(session, update)

    def _requeue_after_failed_load(self, request: Request) -> None:
        """Move a request whose KV load has failed back to the ordinary waiting queue.

        vLLM would leave it ahead of the other loads. With a sliding window it needs more blocks
        than it had, so it would wait for their blocks while they wait for it.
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
        """Fail the P/D requests whose KV load has ended in an error."""
        # One rank may report the cause some steps before the last rank has finished.
        self._load_causes = failure_causes(transfers.kv_connector_worker_meta) | self._load_causes
        for request_id in transfers.finished_recving or ():
            cause, request = self._load_causes.pop(request_id, None), self.requests[request_id]
            if (
                cause
                and not request.is_finished()
                and transfer_params(request).get("do_remote_prefill")
            ):
                message = f"The prompt's KV cache did not arrive: {cause}."
                error = RequestError("generation_error", message)
                self.grammar_compile_error_reqs[request_id] = error


class PitonAsyncScheduler(PitonScheduler, AsyncScheduler):
    """`PitonScheduler` with vLLM's async scheduling, which schedules a step while another runs."""
