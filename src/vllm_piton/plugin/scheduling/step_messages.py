"""What Piton's scheduler and its runner tell each other with a step, beyond vLLM's own fields."""

from dataclasses import dataclass, field

from torch import Tensor
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

_NOTES = "piton_notes"


@dataclass
class StepNotes:
    """From the scheduler. The mappings are by request id."""

    # How many reloads of the weights the scheduler knows of. After another, no token is computed.
    weights_version: int = 0
    # The adapters whose digests waiting requests need before they can look for cached prefixes.
    adapters_to_name: dict[str, LoRARequest] = field(default_factory=dict)
    # The `cache_salt` of each request that the step admits, if it has one.
    cache_salts: dict[str, str] = field(default_factory=dict)

    def attach_to(self, scheduled: SchedulerOutput) -> None:
        vars(scheduled)[_NOTES] = self

    @staticmethod
    def of(scheduled: SchedulerOutput) -> "StepNotes":
        return vars(scheduled).get(_NOTES) or StepNotes()


@dataclass
class StepOutput(ModelRunnerOutput):
    """From the runner. The mappings are by request id."""

    errors: dict[str, RequestError] = field(default_factory=dict)
    # How many reloads of the weights there have been.
    weights_version: int = 0
    # The answers to `StepNotes.adapters_to_name`. An adapter that is refused is in `errors`.
    adapter_digests: dict[str, str] = field(default_factory=dict)
    # Requests that were left out of the step, and must be started again. See `Request.is_skipped`.
    skipped: set[str] = field(default_factory=set)
    # The KV cache blocks that must leave the prefix cache. See `Request.is_void`.
    invalid_blocks: dict[str, set[int]] = field(default_factory=dict)
    # How many drafts of each request the step has checked, if it could have had any.
    num_verified_drafts: dict[str, int] | None = None
    # For each request's next step.
    drafts: dict[str, list[int]] = field(default_factory=dict)
    # As `Request.states`.
    hidden_states: dict[str, tuple[int, Tensor]] = field(default_factory=dict)
