"""vLLM's schedulers, with a way for the runner to fail one request and leave the others."""

from dataclasses import dataclass, field
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput


@dataclass
class StepOutput(ModelRunnerOutput):
    errors: dict[str, RequestError] = field(default_factory=dict)


class PitonScheduler(Scheduler):
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        if isinstance(model_runner_output, StepOutput):
            # Despite its name, this ends any request, and sends its client the error.
            self.grammar_compile_error_reqs.update(model_runner_output.errors)
        return super().update_from_output(scheduler_output, model_runner_output)


class PitonAsyncScheduler(PitonScheduler, AsyncScheduler):
    pass
