"""Prefill puts every prompt into an openYuanrong store, and decode takes from there what it lacks.

A value is one key head of one layer for one segment of a prompt. So any layout can read it, and any
prompt that begins alike.
"""

import logging
import secrets
import time
from contextlib import suppress
from importlib.util import find_spec
from itertools import compress, count
from threading import Event, Thread

from msgspec.structs import replace

from vllm_piton.errors import StartupError, TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.messages import Address, Beat, Directory, KVSlice, Parcel, Sharding
from vllm_piton.kv_transfer.receiver import RecvStream
from vllm_piton.kv_transfer.routing import full_model_slices, route_slices
from vllm_piton.kv_transfer.sender import KVSender, Patience, PromptInfo, SendStream
from vllm_piton.kv_transfer.store import EntryNames, Store, plain, shards_like
from vllm_piton.kv_transfer.transport import Endpoint
from vllm_piton.kv_transfer.wire import Frame
from vllm_piton.parallel.context.partition import KVShard

# Only a helper process loads it: its glog has the name of MindSpore's, and other symbols.
if not find_spec("yr"):
    raise ModuleNotFoundError("No module named 'yr'")

_BEAT_SECONDS, _POLL_SECONDS = 0.25, 0.01
_logger = logging.getLogger("vllm.piton")


class DatasystemTransport:
    _outbox: KVSender
    # What this rank stores of each prompt. Of several with the same head, the first does.
    _share: list[KVSlice]

    def __init__(self, station: Endpoint) -> None:
        self._station, self._store = station, Store(station.settings)
        self._names, self._closed = EntryNames.for_model(station.secret, station.identity), Event()
        try:
            self._store.exist([bytes(32)])
        except TransferError as error:
            self._store.close()
            raise StartupError(
                f"Cannot connect: {error}. Start it with dscli, or set `store` to its address."
            ) from None

    def listen(self, outbox: KVSender) -> Address:
        self._outbox = outbox
        return secrets.token_hex(16), 0

    def serve(self, directory: Directory) -> None:
        shares = route_slices(full_model_slices(directory.ranks, 0), directory.ranks, 0)
        self._share = shares.get(self._station.rank, [])
        if self._station.rank == 0:
            Thread(target=self._beat, args=[directory], name="piton-beat", daemon=True).start()

    def demand_for(self, offer: PromptInfo) -> SendStream:
        slices = [replace(part, stop=offer.num_tokens) for part in self._share]
        demand = SendStream(offer.prompt_id, slices, segment=self._station.segment_size)
        if slices:
            Thread(target=self._put, args=[offer, demand], name="piton-put", daemon=True).start()
        return demand

    def fetch(self, delivery: RecvStream) -> None:
        source, segment = delivery.source, self._station.segment_size
        prefill = None if source.card is None else _Watch(self._station, self._store, delivery)
        shards = shards_like(prefill.shard if prefill else source.shard)
        if (own := plain(self._station.kv_cache.shard)) in shards:
            shards = [own]
        left = [
            Parcel(replace(part, start=part.start - part.start % segment), [shard])
            for part in delivery.slices
            for shard in ([KVShard()] if part.layer in self._station.kv_cache.whole else shards)
        ]
        while left:
            if (rest := self._take_next(left, delivery)) == left:
                if not prefill:
                    raise TransferError("the store has let a part of it go")
                prefill.wait()
            elif prefill:
                prefill.patience.renew()
            left = rest

    def tell(self, card: str, news: object) -> None:
        """The prefill server holds nothing once it is stored."""

    def close(self) -> None:
        self._closed.set()
        self._store.close()

    def _names_of(self, parcel: Parcel, digests: list[bytes]) -> list[bytes]:
        """Of its first segment."""
        part, digest = parcel.part, digests[parcel.part.start // self._station.segment_size]
        return [
            self._names.entry_name(digest, part.layer, head, parcel.shards[0])
            for head in part.heads
        ]

    def _cut(self, parcel: Parcel) -> tuple[Parcel, list[Parcel]]:
        """Its first segment, and any rest."""
        part = parcel.part
        edge = min(part.stop, part.start + self._station.segment_size)
        first, rest = replace(part, stop=edge), replace(part, start=edge)
        return Parcel(first, parcel.shards), [Parcel(rest, parcel.shards)] * (edge < part.stop)

    def _take_next(self, left: list[Parcel], delivery: RecvStream) -> list[Parcel]:
        """A segment of each, where it has come. Returns what is left then."""
        names = [self._names_of(each, delivery.source.digests) for each in left]
        every = [name for own in names for name in own]
        found, rest = set(compress(every, self._store.exist(every))), []
        for parcel, own in zip(left, names, strict=True):
            values = self._store.get(own) if found.issuperset(own) else [None]
            frames = [wire.decode(n, value) for n, value in zip(own, values, strict=False) if value]
            if len(frames) < len(own):
                rest.append(parcel)
                continue
            first, later = self._cut(parcel)
            delivery.put(first, b"".join(frame.payload for frame in frames))
            rest += later
        return rest

    def _put(self, offer: PromptInfo, demand: SendStream) -> None:
        try:
            while isinstance(parcel := (frame := demand.frames.get()).message, Parcel):
                self._store.put(self._values(parcel, frame.payload, offer.prefix_hashes))
        except TransferError as error:
            _logger.warning("Piton could not store a prompt: %s.", str(error))
        finally:
            demand.is_closed = True

    def _values(
        self, whole: Parcel, payload: wire.Bytes, digests: list[bytes]
    ) -> dict[bytes, bytes]:
        size = self._station.kv_cache.layer_of(whole.part).head_bytes
        values, left, at = {}, [whole], 0
        while left:
            parcel, left = self._cut(left[0])
            length = len(self._station.kv_cache.entries_in(parcel)) * size
            for nth, name in enumerate(self._names_of(parcel, digests)):
                start = at + nth * len(payload) // len(whole.part.heads)
                head = parcel.part.heads[nth]
                own = Parcel(replace(parcel.part, first_head=head, last_head=head), parcel.shards)
                values[name] = wire.encode(name, Frame(own, payload[start : start + length]))
            at += length
        return values

    def _beat(self, directory: Directory) -> None:
        name = _beat_name(self._station, directory.ranks[0].address)
        for nth in count():
            beat = Beat(nth, directory, self._outbox.standing())
            with suppress(TransferError):
                self._store.put({name: wire.encode(name, Frame(beat))})
            if self._closed.wait(_BEAT_SECONDS):
                return


def _beat_name(station: Endpoint, engine: Address) -> bytes:
    return station.secret.derive_key(b"beat", engine[0].encode())


class _Watch:
    """Tells a prefill engine that is still at work on a prompt from one that never will be."""

    def __init__(self, station: Endpoint, store: Store, delivery: RecvStream) -> None:
        self._station, self._store, self._delivery = station, store, delivery
        card = station.secret.open_engine_token(
            delivery.source.card or "", station.settings.transport
        )
        self._name = _beat_name(station, card.address)
        self._last = self._read()
        station.identity.require_same(self._last.directory.identity)
        self.shard: Sharding = self._last.directory.ranks[0].shard
        self.patience = Patience(delivery.source.key, station.settings.timeout)

    def wait(self) -> None:
        time.sleep(_POLL_SECONDS)
        self._delivery.require_wanted()
        if (beat := self._read()).count != self._last.count:
            self._last = beat
            self._delivery.heard()
            self.patience.require_hope(beat.standing)

    def _read(self) -> Beat:
        (value,) = self._store.get([self._name])
        if value is None:
            raise TransferError("the prefill server is not known to this server's store")
        return wire.decode(self._name, value).expect(Beat)
