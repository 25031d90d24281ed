"""The worker of an engine that has several ranks: TP, PP, DP or context parallelism."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import wraps
from typing import Any

from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_piton.parallel.heartbeat import Heartbeat, abort_rank
from vllm_piton.plugin.engine.worker import DeferredStep, Output, PitonWorker


@contextmanager
def _abort_on_error() -> Iterator[None]:
    try:
        yield
    except Exception:
        abort_rank("its step has failed, and the others would wait for it")


def _raise_on_last_rank_only(method: Callable[..., Any]) -> Any:
    """Wrap a worker method that fails on all ranks or on none.

    vLLM stops reading replies at the first failure, and would take the remaining ranks' replies for
    those of the next call.
    """

    @wraps(method)
    def call(worker: PitonWorker, *args: Any, **kwargs: Any) -> Any:
        is_last = worker.rank == worker.parallel_config.world_size - 1
        with nullcontext() if is_last else suppress(Exception):
            return method(worker, *args, **kwargs)

    return call


class PitonDistributedWorker(PitonWorker):
    """A worker that is one of several ranks.

    It starts `ModelRunner.step` as soon as the step arrives. `PitonWorker` may wait until the
    output is read, but vLLM reads the output of only one rank.
    """

    _heartbeat: Heartbeat | None = None

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Capture the graphs, and then start watching the other ranks' heartbeats."""
        times = super().compile_or_warm_up_model()
        self._heartbeat = Heartbeat(self.ranks)
        return times

    def execute_model(self, scheduler_output: SchedulerOutput) -> Output | None:
        """Run the step up to its logits. Return None if vLLM will call `sample_tokens` next."""
        self._scheduled = scheduler_output
        with _abort_on_error():
            self._sample = self._start_step(scheduler_output)
        return self._output_unless_sampled_later()

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Output:
        """Finish the step that `execute_model` has started, and return its output."""
        with _abort_on_error():
            output = self._sample(grammar_output)
            return DeferredStep(output) if self.runner.in_flight else output()

    def execute_dummy_batch(self) -> None:
        """Take part in the collectives of other DP ranks' step, with no requests on this rank."""
        with _abort_on_error():
            self._begin_step(True)
            self.runner.dummy_step()

    def _share_activity(self, is_computing: bool) -> bool:
        assert self._heartbeat
        self._heartbeat.is_computing = is_computing
        return is_computing or self._heartbeat.is_any_computing

    add_lora = _raise_on_last_rank_only(PitonWorker.add_lora)
    remove_lora = _raise_on_last_rank_only(PitonWorker.remove_lora)
    pin_lora = _raise_on_last_rank_only(PitonWorker.pin_lora)
    sleep = _raise_on_last_rank_only(PitonWorker.sleep)
    discard = _raise_on_last_rank_only(PitonWorker.discard)
    reload_weights = _raise_on_last_rank_only(PitonWorker.reload_weights)

    def shutdown(self) -> None:
        """Stop the heartbeat, and release everything that holds memory."""
        if self._heartbeat:
            self._heartbeat.stop()
        super().shutdown()
