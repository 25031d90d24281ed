"""The worker that is one of several ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import wraps
from typing import Any

from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_piton.parallel.heartbeat import Heartbeat, abort_rank
from vllm_piton.plugin.engine.model_runner import Computed
from vllm_piton.plugin.engine.worker import Output, PitonWorker


@contextmanager
def _or_end() -> Iterator[None]:
    try:
        yield
    except Exception:
        abort_rank("its step has failed, and the others would wait for it")


def _failing_last(method: Callable[..., Any]) -> Any:
    """For calls that fail on all ranks or on none.

    vLLM stops reading at the first failure, and would take the others for the next call's answers.
    """

    @wraps(method)
    def call(worker: PitonWorker, *args: Any, **kwargs: Any) -> Any:
        is_last = worker.rank == worker.parallel_config.world_size - 1
        with nullcontext() if is_last else suppress(Exception):
            return method(worker, *args, **kwargs)

    return call


class PitonDistributedWorker(PitonWorker):
    """Computes each step as it arrives: vLLM asks only one rank for the output."""

    _computed: Computed
    _heartbeat: Heartbeat | None = None

    def compile_or_warm_up_model(self) -> CompilationTimes:
        times = super().compile_or_warm_up_model()
        self._heartbeat = Heartbeat(self.ranks)
        return times

    def execute_model(self, scheduler_output: SchedulerOutput) -> Output | None:
        self._scheduled = scheduler_output
        with _or_end():
            self._begin_step(bool(scheduler_output.total_num_scheduled_tokens))
            self._computed = self.runner.compute(scheduler_output)
        return self._unless_asked_later()

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Output:
        with _or_end():
            return self.runner.sample(self._computed, grammar_output)

    def execute_dummy_batch(self) -> None:
        with _or_end():
            self._begin_step(True)
            self.runner.dummy_step()

    add_lora = _failing_last(PitonWorker.add_lora)
    remove_lora = _failing_last(PitonWorker.remove_lora)
    pin_lora = _failing_last(PitonWorker.pin_lora)
    sleep = _failing_last(PitonWorker.sleep)
    discard = _failing_last(PitonWorker.discard)
    reload_weights = _failing_last(PitonWorker.reload_weights)

    def shutdown(self) -> None:
        if self._heartbeat:
            self._heartbeat.stop()
        vars(self).pop("_computed", None)
        super().shutdown()
