"""vLLM's schedulers, for a runner that fails single requests and chooses its own drafts."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request

from vllm_piton.plugin.differences import VLLM
from vllm_piton.plugin.speculation.extraction import HiddenStatesConnector
from vllm_piton.plugin.transfer.exchange import causes_in, parts_of
from vllm_piton.plugin.transfer.prompts import params_of


@dataclass
class StepOutput(ModelRunnerOutput):
    errors: dict[str, RequestError] = field(default_factory=dict)
    # How many drafts of each request the step has checked, if it could have had any.
    checked: dict[str, int] | None = None
    # For each request's next step.
    drafts: dict[str, list[int]] = field(default_factory=dict)
    # As `Request.states`.
    states: dict[str, tuple[int, Tensor]] = field(default_factory=dict)


class _OfRealDrafts(RequestSpecDecodeMetrics):
    def observe(self, num_draft_tokens: int, *args: Any, **kwargs: Any) -> None:
        if num_draft_tokens:
            super().observe(num_draft_tokens, *args, **kwargs)


class PitonScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM's other policy gives no cause, and would also end a request that only hoped for a
        # prefix in a store.
        self._fails_without_cache = not self.recompute_kv_load_failures
        self.recompute_kv_load_failures = True
        self._load_causes: dict[str, str] = {}

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if request.spec_decode_metrics:
            request.spec_decode_metrics = _OfRealDrafts.new(self.num_spec_tokens)

    def make_spec_decoding_stats(self, spec_decoding_stats: Any, *args: Any, **counts: Any) -> Any:
        """Room for drafts that the runner has left empty is no draft."""
        if not VLLM.real_drafts(*args, **counts):
            return spec_decoding_stats
        return super().make_spec_decoding_stats(spec_decoding_stats, *args, **counts)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        drafts = {}
        if isinstance(model_runner_output, StepOutput):
            # Despite its name, this ends any request, and sends its client the error.
            self.grammar_compile_error_reqs.update(model_runner_output.errors)
            self._forget_prefixes(model_runner_output.errors)
            drafts = model_runner_output.drafts
            if (checked := model_runner_output.checked) is not None:
                VLLM.report_drafts(scheduler_output, model_runner_output, checked)
            if isinstance(self.connector, HiddenStatesConnector):
                self.connector.collect(model_runner_output.states)
        transfers = model_runner_output.kv_connector_output
        if transfers and self._fails_without_cache:
            self._end_failed_loads(transfers)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for name in list(self.failed_recving_kv_req_ids):
            self._queue_again(self.requests[name])
        # Async scheduling makes room for the most. Otherwise vLLM would ask the runner, and with
        # several stages before it has the token that the drafts follow.
        if drafts and not self.scheduler_config.async_scheduling:
            running = [each for each in self.running if each.request_id in drafts]
            names = [each.request_id for each in running]
            self.update_draft_token_ids(DraftTokenIds(names, [drafts[name] for name in names]))
        return outputs

    def _forget_prefixes(self, failed: Iterable[str]) -> None:
        """They may have been computed without their adapter, or without an image."""
        for request in filter(None, map(self.requests.get, failed)):
            if request.lora_request or request.mm_features:
                groups = self.kv_cache_manager.get_block_ids(request.request_id)
                self.kv_cache_manager.evict_blocks(
                    {block for own in groups for block in own if block}
                )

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
        for connector in parts_of(self.connector):
            connector.on_preemption(request)

    def _end_failed_loads(self, transfers: KVConnectorOutput) -> None:
        """One rank may give the cause some steps before the last is done."""
        self._load_causes = causes_in(transfers.kv_connector_worker_meta) | self._load_causes
        for name in transfers.finished_recving or ():
            cause, request = self._load_causes.pop(name, None), self.requests[name]
            if cause and not request.is_finished() and params_of(request).get("do_remote_prefill"):
                message = f"The prompt's cache did not arrive: {cause}."
                self.grammar_compile_error_reqs[name] = RequestError("generation_error", message)


class PitonAsyncScheduler(PitonScheduler, AsyncScheduler):
    pass
