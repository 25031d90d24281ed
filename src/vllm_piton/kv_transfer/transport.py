"""The interface that the KV transports implement: `tcp`, `mooncake`, and those of the stores."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from vllm_piton.errors import StartupError
from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.chunks import RankKVCache
from vllm_piton.kv_transfer.messages import Address, Directory, Fingerprint, LeaseRenewal, Release
from vllm_piton.kv_transfer.receiver import RecvStream
from vllm_piton.kv_transfer.sender import KVSender, PromptInfo, SendStream
from vllm_piton.kv_transfer.settings import TransferSettings


class Endpoint(NamedTuple):
    """All that a KV transport needs to know about the rank that it runs on."""

    settings: TransferSettings
    secret: Secret
    fingerprint: Fingerprint
    kv_cache: RankKVCache
    # Within its engine.
    rank: int
    # Where consumers reach this rank, if it listens. Port 0 means any free port.
    address: Address
    # The number of tokens per prefix hash, and so per store entry.
    segment_size: int


class Transport(Protocol):
    """Moves KV chunks from a producer's `KVSender` to a consumer's `KVReceiver`.

    Each rank has one, built from its `Endpoint`.
    """

    def listen(self, sender: KVSender) -> Address:
        """On a producer, attach the sender, and return this rank's address for the `Directory`."""

    def serve(self, directory: Directory) -> None:
        """On a producer, start serving consumers, once every rank's address is known."""

    def push(self, prompt: PromptInfo) -> SendStream | None:
        """Return a stream for a newly published prompt, if this transport sends it unasked."""

    def receive(self, stream: RecvStream) -> None:
        """On a consumer, put all of a stream's KV chunks into it, or raise. The call may block."""

    def notify(self, engine_token: str, message: Release | LeaseRenewal) -> None:
        """Send a message to the producer that a sealed engine token names, without waiting."""

    def close(self) -> None:
        """Release this transport's sockets and subprocesses."""


@contextmanager
def _explain_missing_extra(name: str) -> Iterator[None]:
    extra = name.removesuffix("_store")
    try:
        yield
    except ImportError as error:
        raise StartupError(
            f"The {name} transport cannot be loaded ({error}). In Piton's folder, run "
            f"`pip install '.[{extra}]'`. docs/guides/pd-disaggregation.md has the details."
        ) from None


def transport_class(name: str) -> Any:
    """Import and return the named transport. Raises StartupError if its extra is not installed."""
    with _explain_missing_extra(name):
        module = importlib.import_module(f"{__package__}.{name}")
    return getattr(module, f"{name.title().replace('_', '')}Transport")
