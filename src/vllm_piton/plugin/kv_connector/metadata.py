"""What the scheduler's side of the connector and the ranks tell each other."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from vllm_piton.kv_transfer.messages import Directory, Release, Renewal
from vllm_piton.kv_transfer.receiver import RecvRequest
from vllm_piton.kv_transfer.sender import PrefillProgress, PromptInfo


@dataclass
class Engine(KVConnectorHandshakeMetadata):
    """Once, from the ranks."""

    directory: Directory
    # For each layer, how far back its window reaches, or 0.
    reaches: list[int]
    segment: int
    card: str | None


@dataclass
class Instructions(KVConnectorMetadata):
    """With each step, by request."""

    offers: dict[str, PromptInfo] = field(default_factory=dict)
    progress: dict[str, PrefillProgress] = field(default_factory=dict)
    withdrawn: list[str] = field(default_factory=list)
    orders: dict[str, RecvRequest] = field(default_factory=dict)
    cancelled: list[str] = field(default_factory=list)
    # By the card of a prefill engine.
    news: list[tuple[str, Release | Renewal]] = field(default_factory=list)
    has_tokens: bool = False

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def take(self) -> "Instructions":
        taken = Instructions(**vars(self))
        vars(self).update(vars(Instructions()))
        return taken


@dataclass
class Report(KVConnectorWorkerMetadata):
    """After each step."""

    # For each offer, how many ranks have just seen their last need for it.
    done: Counter[str]
    # The keys of those that a decode server still wants.
    wanted: set[bytes]
    # Why loads have failed.
    causes: dict[str, str]

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "Report":
        assert isinstance(other, Report)
        return Report(
            self.done + other.done, self.wanted | other.wanted, other.causes | self.causes
        )


def failure_causes(report: Any) -> dict[str, str]:
    """Also of a MultiConnector's."""
    reports = getattr(report, "metadata", [report])
    return {name: cause for own in reports if own for name, cause in own.causes.items()}


def instructions_in(metadata: Any) -> list[Instructions]:
    """Of one connector, or of each part of a MultiConnector."""
    return list(getattr(metadata, "metadata", [metadata]))


def piton_connectors(connector: Any) -> list[Any]:
    """The `PitonConnector`s of an engine."""
    parts = getattr(connector, "sub_connectors", [connector])
    return [each for each in parts if hasattr(each, "on_preemption")]
