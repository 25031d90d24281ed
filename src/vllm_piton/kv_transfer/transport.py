"""The one interface of the transports."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from vllm_piton.errors import StartupError
from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.chunks import RankKVCache
from vllm_piton.kv_transfer.messages import Address, Directory, Fingerprint, Release, Renewal
from vllm_piton.kv_transfer.receiver import RecvStream
from vllm_piton.kv_transfer.sender import KVSender, PromptInfo, SendStream
from vllm_piton.kv_transfer.settings import TransferSettings


class Endpoint(NamedTuple):
    """One rank's end of all transfers."""

    settings: TransferSettings
    secret: Secret
    identity: Fingerprint
    kv_cache: RankKVCache
    rank: int
    # Where it can be reached, if it listens. Port 0 is any.
    address: Address
    # The tokens that one of a prompt's digests adds.
    segment_size: int


class Transport(Protocol):
    def listen(self, outbox: KVSender) -> Address:
        """Returns what stands for this rank in the engine's directory and on its card."""

    def serve(self, directory: Directory) -> None:
        """From now on, others can read the outbox."""

    def demand_for(self, offer: PromptInfo) -> SendStream | None:
        """What it takes of an offer unasked."""

    def fetch(self, delivery: RecvStream) -> None:
        """Puts all its parcels, or raises. It has a thread of its own."""

    def tell(self, card: str, news: Release | Renewal) -> None:
        """The prefill engine of this card. It does not wait."""

    def close(self) -> None: ...


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise StartupError(
            f"The {extra} transport cannot be loaded ({error}). In Piton's folder, run "
            f"`pip install '.[{extra}]'`. docs/guides/pd-disaggregation.md has the details."
        ) from None


def transport_class(name: str) -> type:
    with needing_extra(name):
        module = importlib.import_module(f"{__package__}.{name}")
    return getattr(module, f"{name.capitalize()}Transport")
