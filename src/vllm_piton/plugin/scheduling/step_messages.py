"""Piton's additions to vLLM's `SchedulerOutput` and `ModelRunnerOutput`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor
from vllm.distributed.aux_output_connector.connector import AuxOutputConnectorMetadata
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

_NOTES = "piton_notes"


@dataclass
class StepNotes:
    """What the scheduler sends the model runner with a step. The mappings are by request id."""

    # How many weight reloads the scheduler knows of. The runner skips the step if it has had more.
    weights_version: int = 0
    # The LoRA adapters whose digests waiting requests need before a prefix cache lookup.
    adapter_queries: dict[str, LoRARequest] = field(default_factory=dict)
    # The `cache_salt` of each request that the step admits, if it has one.
    cache_salts: dict[str, str] = field(default_factory=dict)
    # What the auxiliary output connector must apply before the step's own metadata.
    aux_output_updates: Sequence[AuxOutputConnectorMetadata] = ()

    def attach_to(self, scheduled: SchedulerOutput) -> None:
        """Store these notes as an attribute of `scheduled`, which carries them to the workers."""
        vars(scheduled)[_NOTES] = self

    @staticmethod
    def of(scheduled: SchedulerOutput) -> "StepNotes":
        """Return the notes that are attached to `scheduled`, or empty notes."""
        return vars(scheduled).get(_NOTES) or StepNotes()


@dataclass
class StepOutput(ModelRunnerOutput):
    """What the model runner returns to the scheduler for a step. The mappings are by request id."""

    # The requests that have failed, and must be finished with an error.
    errors: dict[str, RequestError] = field(default_factory=dict)
    # How many times the weights have been reloaded.
    weights_version: int = 0
    # The answers to `StepNotes.adapter_queries`. An adapter that is refused is in `errors`.
    adapter_digests: dict[str, str] = field(default_factory=dict)
    # Requests that were left out of the step, and must be restarted. See `Request.is_skipped`.
    skipped: set[str] = field(default_factory=set)
    # The block ids to evict from the prefix cache. See `Request.has_invalid_blocks`.
    invalid_blocks: dict[str, set[int]] = field(default_factory=dict)
    # How many draft tokens the step has verified. None without speculative decoding.
    num_verified_drafts: dict[str, int] | None = None
    # For self-drafting: how many draft slots each decoding request should get from now on.
    num_draft_slots: int = 0
    # The draft tokens for each request's next step.
    drafts: dict[str, list[int]] = field(default_factory=dict)
    # See `Request.extracted_hidden_states`.
    hidden_states: dict[str, tuple[int, Tensor]] = field(default_factory=dict)
