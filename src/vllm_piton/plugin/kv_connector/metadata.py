"""The KV connector's metadata, which passes between its scheduler side and its worker side."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from vllm_piton.kv_transfer.messages import Directory, LeaseRenewal, Release
from vllm_piton.kv_transfer.receiver import RecvRequest
from vllm_piton.kv_transfer.sender import PrefillProgress, PromptInfo


@dataclass
class HandshakeMetadata(KVConnectorHandshakeMetadata):
    """The description of an engine's KV cache, which its first worker gives the scheduler once."""

    directory: Directory
    # For every layer of the model, how many earlier tokens it attends to, or 0 for all.
    window_reaches: list[int]
    segment_size: int
    # Sealed. None unless the engine is a producer.
    engine_token: str | None


@dataclass
class StepMetadata(KVConnectorMetadata):
    """The scheduler's KV transfer instructions to the workers for one step, by request id."""

    to_publish: dict[str, PromptInfo] = field(default_factory=dict)
    progress: dict[str, PrefillProgress] = field(default_factory=dict)
    to_withdraw: list[str] = field(default_factory=list)
    to_recv: dict[str, RecvRequest] = field(default_factory=dict)
    to_cancel: list[str] = field(default_factory=list)
    # Messages for producers, each with its producer's sealed engine token.
    notifications: list[tuple[str, Release | LeaseRenewal]] = field(default_factory=list)
    # True if the step computes any token.
    has_tokens: bool = False

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def take(self) -> "StepMetadata":
        """Return the collected instructions, and reset this object in place for the next step."""
        taken = StepMetadata(**vars(self))
        vars(self).update(vars(StepMetadata()))
        return taken


@dataclass
class WorkerReport(KVConnectorWorkerMetadata):
    """What the workers tell the scheduler about KV transfers after a step."""

    # By request id, how many ranks have just stopped needing the blocks of its published prompt.
    num_ranks_done: Counter[str]
    # The prompts that a consumer has read or renewed during the step.
    active_prompt_ids: set[bytes]
    # By request id, why its load has failed.
    causes: dict[str, str]

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "WorkerReport":
        assert isinstance(other, WorkerReport)
        return WorkerReport(
            self.num_ranks_done + other.num_ranks_done,
            self.active_prompt_ids | other.active_prompt_ids,
            other.causes | self.causes,
        )


def failure_causes(worker_meta: Any) -> dict[str, str]:
    """Return by request id why KV loads failed, from one connector's or a MultiConnector's."""
    reports = getattr(worker_meta, "metadata", [worker_meta])
    return {request_id: cause for r in reports if r for request_id, cause in r.causes.items()}


def step_metadata_in(metadata: Any) -> list[StepMetadata]:
    """Return the step metadata of one connector, or of each connector in a MultiConnector."""
    return list(getattr(metadata, "metadata", [metadata]))


def piton_connectors(connector: Any) -> list[Any]:
    """Return the `PitonConnector`s in an engine's connector, which may be a MultiConnector."""
    connectors = getattr(connector, "sub_connectors", [connector])
    return [c for c in connectors if hasattr(c, "on_preemption")]
