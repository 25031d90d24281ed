"""The `datasystem` KV transport, through an openYuanrong store.

In P/D disaggregation, the consumer loads a prompt while the producer is still storing it. The
producer's heartbeats in the store tell the consumer how long to wait.
"""

import secrets
import time
from contextlib import suppress
from importlib.util import find_spec
from itertools import compress, count
from threading import Event, Thread

from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.messages import Address, Directory, Heartbeat, KVChunk, Sharding
from vllm_piton.kv_transfer.receiver import RecvStream
from vllm_piton.kv_transfer.sender import KVSender, StallDetector
from vllm_piton.kv_transfer.settings import TransferSettings
from vllm_piton.kv_transfer.store.interface import EntryName, Store
from vllm_piton.kv_transfer.store.loader import StoreLoader
from vllm_piton.kv_transfer.store.remote import RemoteStore
from vllm_piton.kv_transfer.store.transport import StoreTransport
from vllm_piton.kv_transfer.transport import Endpoint
from vllm_piton.kv_transfer.wire import Frame

# Only a subprocess imports `yr`: its glog library has the name of MindSpore's, but other symbols.
if not find_spec("yr"):
    raise ModuleNotFoundError("No module named 'yr'")

_HEARTBEAT_SECONDS, _POLL_SECONDS = 0.25, 0.01


class DatasystemTransport(StoreTransport):
    """A `StoreTransport` that also carries the prompts of P/D disaggregation."""

    _sender: KVSender

    @staticmethod
    def open_stores(settings: TransferSettings, host: str, is_rank: bool) -> dict[str, Store]:
        store_host, port = settings.store_address
        options = {"host": store_host, "port": port, "lifetime": settings.lifetime}
        store = RemoteStore("datasystem_process", settings.store, options)
        store.require_connection(
            "Start it with dscli, or set `store` in kv_connector_extra_config to its address."
        )
        return {"datasystem": store}

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._closed = Event()
        # Heartbeats go around the tiers, which would count them as KV cache.
        (self._heartbeats,) = self.store.tiers.values()

    def listen(self, sender: KVSender) -> Address:
        """Return a random id in place of an address. The first rank's id names the heartbeat."""
        self._sender = sender
        return secrets.token_hex(16), 0

    def serve(self, directory: Directory) -> None:
        """Work out what this rank stores, and on the first rank start writing heartbeats."""
        super().serve(directory)
        if self._endpoint.rank == 0:
            Thread(
                target=self._write_heartbeats, args=[directory], name="piton-beat", daemon=True
            ).start()

    def receive(self, stream: RecvStream) -> None:
        """Load a stream's slices from the store, polling for those that are still in prefill."""
        if stream.source.engine_token is None:
            return super().receive(stream)
        producer = _ProducerMonitor(self._endpoint, self._heartbeats, stream)
        loader = StoreLoader(self.store, self._segments, stream, producer.shard)
        pending = loader.wanted
        while pending:
            if (remaining := self._load_stored(pending, stream, loader)) == pending:
                producer.wait()
            else:
                producer.stall_detector.reset()
            pending = remaining
        return None

    def close(self) -> None:
        """Stop the heartbeats and disconnect from the store."""
        self._closed.set()
        super().close()

    def _load_stored(
        self, pending: list[list[KVChunk]], stream: RecvStream, loader: StoreLoader
    ) -> list[list[KVChunk]]:
        """Load the start of each list of segments whose first is stored. Return what remains."""
        hashes = stream.source.prefix_hashes
        firsts = [self._segments.entry_names(x[:1], hashes)[0] for x in pending]
        all_names = [name for names in firsts for name in names]
        stored = set(compress(all_names, self.store.exist(all_names)))
        remaining = (
            segments[loader.load_some(segments) :] if stored.issuperset(names) else segments
            for segments, names in zip(pending, firsts, strict=True)
        )
        return list(filter(None, remaining))

    def _write_heartbeats(self, directory: Directory) -> None:
        name = _heartbeat_name(self._endpoint, directory.ranks[0].address)
        for index in count():
            heartbeat = Heartbeat(index, directory, self._sender.status())
            with suppress(TransferError):
                self._heartbeats.put({name: wire.encode(name.key, Frame(heartbeat))})
            if self._closed.wait(_HEARTBEAT_SECONDS):
                return


def _heartbeat_name(endpoint: Endpoint, engine: Address) -> EntryName:
    return EntryName(endpoint.secret.derive_key(b"beat", engine[0].encode()))


class _ProducerMonitor:
    """Reads a producer's heartbeats, to tell whether it will ever finish a prompt."""

    def __init__(self, endpoint: Endpoint, store: Store, stream: RecvStream) -> None:
        self._endpoint, self._store, self._stream = endpoint, store, stream
        engine_token = endpoint.secret.open_engine_token(
            stream.source.engine_token or "", endpoint.settings.transport
        )
        self._name = _heartbeat_name(endpoint, engine_token.address)
        self._last = self._read_heartbeat()
        endpoint.fingerprint.require_same(self._last.directory.fingerprint)
        self.shard: Sharding = self._last.directory.ranks[0].shard
        self.stall_detector = StallDetector(stream.source.prompt_id, endpoint.settings.timeout)

    def wait(self) -> None:
        """Sleep for a poll interval. Raises TransferError if the load is over or has stalled."""
        time.sleep(_POLL_SECONDS)
        self._stream.require_open()
        if (heartbeat := self._read_heartbeat()).count != self._last.count:
            self._last = heartbeat
            self._stream.mark_alive()
            self.stall_detector.check(heartbeat.status)

    def _read_heartbeat(self) -> Heartbeat:
        (value,) = self._store.get([self._name])
        if value is None:
            raise TransferError("the prefill server has no heartbeat in this server's store")
        return wire.decode(self._name.key, value).expect(Heartbeat)
