"""The prefill side of one rank: the prompts that it offers, and who is reading them.

The thread that runs the steps copies parcels out of the cache. Other threads only send those.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Lock
from typing import NamedTuple

from msgspec.structs import replace

from vllm_piton.batch.request import BlockIds
from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.chunks import RankKVCache
from vllm_piton.kv_transfer.layer_bytes import SSMLayer
from vllm_piton.kv_transfer.messages import End, KVSlice, Refusal, Sharding, Standing
from vllm_piton.kv_transfer.wire import LARGEST_PAYLOAD, Frame
from vllm_piton.parallel.context.partition import KVShard

# How many parcels may wait to be sent to one reader, and to all.
_AHEAD_OF_ONE, _AHEAD_OF_ALL = 16, 128
# A request that arrives during a step is known to the ranks within this many more.
_STEPS_TO_ARRIVE = 3


class PromptInfo(NamedTuple):
    """All but the last token of a prompt, which the decode server computes for its logits."""

    prompt_id: bytes
    num_tokens: int
    prefix_hashes: list[bytes]


class PrefillProgress(NamedTuple):
    """Where an offer lies, and how far this step takes it. A preempted one has no blocks."""

    blocks: BlockIds = ()
    tokens: int = 0
    # For each group, its first token that is cached during this step, and the first that stays.
    firsts: tuple[int, ...] = ()
    kept: tuple[int, ...] = ()


@dataclass(eq=False)
class SendStream:
    """What one reader still wants of an offer."""

    key: bytes
    left: list[KVSlice]
    shard: Sharding = KVShard()  # noqa: RUF009  # It is a tuple.
    # A store takes whole segments of so many tokens, and does without those that a window has lost.
    segment: int | None = None
    frames: SimpleQueue[Frame] = field(default_factory=SimpleQueue)
    is_closed: bool = False


@dataclass
class _Held:
    offer: PromptInfo
    # If the transport is itself the reader.
    demand: SendStream | None
    progress: PrefillProgress = PrefillProgress()  # noqa: RUF009  # It is a tuple.
    written: dict[int, int] = field(default_factory=dict)
    is_done: bool = False


class Patience:
    """A reader waits for as long as the prefill engine has its prompt, and gets on with its work.

    One that has no room may be waiting for the very blocks that the reader's server holds.
    """

    def __init__(self, key: bytes, seconds: float) -> None:
        self._key, self._seconds = key, seconds
        self._since: tuple[float, Standing] | None = None

    def renew(self) -> None:
        self._since = None

    def require_hope(self, standing: Standing) -> None:
        is_known = self._key in standing.keys
        if not self._since or (is_known and standing.working_steps > self._since[1].working_steps):
            self._since = time.monotonic(), standing
        moment, then = self._since
        is_in_a_long_step = standing.is_busy and standing.steps - then.steps < _STEPS_TO_ARRIVE
        if time.monotonic() - moment > self._seconds and not is_in_a_long_step:
            fault = "had no room for the prompt" if is_known else "not been given the prompt"
            raise TransferError(f"the prefill server has {fault} for {self._seconds:g} s")


class KVSender:
    def __init__(self, cache: RankKVCache, lease: float, counts_releases: bool) -> None:
        """Readers tell only one rank of an engine when they are done."""
        self._cache, self._lease, self._counts_releases = cache, lease, counts_releases
        self._held: dict[str, _Held] = {}
        self._steps = self._working_steps = self._sent_bytes = 0
        self._is_busy = False
        # The lock is for these three. A release may come before its offer, and so has its time.
        self._wanted: set[bytes] = set()
        self._demands: list[SendStream] = []
        self._releases: deque[tuple[float, bytes]] = deque(maxlen=1 << 16)
        self._lock = Lock()

    def standing(self) -> Standing:
        keys = frozenset(each.offer.prompt_id for each in list(self._held.values()))
        return Standing(self._steps, self._working_steps, self._is_busy, keys)

    def add(self, demand: SendStream) -> None:
        with self._lock:
            self._demands.append(demand)

    def release(self, key: bytes, may_be_early: bool) -> None:
        """One that is too late must not be kept for the next offer of the same prompt."""
        with self._lock:
            held = (each for each in list(self._held.values()) if not each.is_done)
            offers = sum(each.offer.prompt_id == key for each in held)
            if may_be_early or offers > sum(own == key for _, own in self._releases):
                self._releases.append((time.monotonic(), key))

    def renew(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            self._wanted |= self.standing().keys.intersection(keys)

    def publish(self, name: str, offer: PromptInfo, demand: SendStream | None) -> None:
        self._held[name] = _Held(offer, demand)
        if demand:
            self.add(demand)

    def withdraw(self, name: str) -> None:
        if (held := self._held.pop(name, None)) and held.demand and held.demand.left:
            self._end(held.demand, Frame(End()))

    def begin_step(self, progress: dict[str, PrefillProgress], has_tokens: bool) -> None:
        self._steps, self._is_busy = self._steps + 1, True
        self._working_steps += has_tokens
        for name, own in progress.items():
            self._held[name].progress = own
            if not own.blocks:
                self._held[name].written.clear()

    def layer_written(self, layer: int) -> None:
        for held in self._held.values():
            held.written[layer] = held.progress.tokens
        self._serve_all()

    def end_step(self) -> None:
        for held in self._held.values():
            held.written = dict.fromkeys(self._cache.layers, held.progress.tokens)
        self._serve_all()
        for held in self._held.values():
            held.progress = held.progress._replace(firsts=held.progress.kept)
        self._is_busy = False

    def take_done(self) -> list[str]:
        """Each offer once, when this rank sees no more need for it."""
        with self._lock:
            while self._releases and time.monotonic() - self._releases[0][0] > self._lease:
                self._releases.popleft()
            released = defaultdict(list)
            for each in self._releases:
                released[each[1]].append(each)
            done = []
            for name, held in ((n, h) for n, h in self._held.items() if not h.is_done):
                if held.demand:
                    held.is_done = held.demand.is_closed or not held.demand.left
                elif own := released[held.offer.prompt_id]:
                    self._releases.remove(own.pop())
                    held.is_done = True
                else:
                    held.is_done = not self._counts_releases
                done += [name] * held.is_done
        return done

    def take_traffic(self) -> tuple[set[bytes], int]:
        """The offers that were read or renewed since the last call, and how many bytes."""
        with self._lock:
            traffic, self._wanted, self._sent_bytes = (self._wanted, self._sent_bytes), set(), 0
        return traffic

    def _serve_all(self) -> None:
        with self._lock:
            demands = self._demands = [each for each in self._demands if not each.is_closed]
        room = _AHEAD_OF_ALL - sum(each.frames.qsize() for each in demands)
        # The same prompt may be offered by several requests.
        furthest = sorted(self._held.values(), key=lambda each: sum(each.written.values()))
        by_key = {each.offer.prompt_id: each for each in furthest}
        for demand in [each for each in demands if each.left and each.key in by_key]:
            # Even without room it gets a parcel at a time, so that no reader starves another.
            waiting = demand.frames.qsize()
            allowed = max(min(room, _AHEAD_OF_ONE - waiting), not waiting)
            try:
                room -= self._serve(demand, by_key[demand.key], allowed)
            except TransferError as error:
                self._end(demand, Frame(Refusal(str(error))))

    def _serve(self, demand: SendStream, held: _Held, allowed: int) -> int:
        """Returns how many parcels it has made."""
        made, left = 0, []
        for part in demand.left:
            while made < allowed and (piece := self._next_piece(demand, held, part)):
                if piece.start < piece.stop:
                    frame = self._cache.read(piece, held.progress.blocks, demand.shard)
                    demand.frames.put(frame)
                    made, self._sent_bytes = made + 1, self._sent_bytes + len(frame.payload)
                    self._wanted.add(demand.key)
                part = replace(part, start=piece.stop)
            left += [part] * (part.start < part.stop)
        demand.left = left
        if not left:
            self._end(demand, Frame(End()))
        return made

    def _next_piece(self, demand: SendStream, held: _Held, part: KVSlice) -> KVSlice | None:
        layer, unit = self._cache.layer_of(part), demand.segment or 1
        ready = min(part.stop, held.written.get(part.layer, 0))
        if part.start >= (ready := ready if ready == part.stop else ready - ready % unit):
            return None
        if isinstance(layer, SSMLayer):
            if part.stop != held.offer.num_tokens:
                raise TransferError(f"layer {part.layer} has only the state after the whole prompt")
            return replace(part, start=(ready - 1) // unit * unit) if ready == part.stop else None
        if part.start < (first := held.progress.firsts[layer.group]):
            if not demand.segment:
                raise TransferError(f"layer {part.layer} is cached only from token {first} on")
            return replace(part, start=first, stop=first)
        tokens = LARGEST_PAYLOAD // (max(1, len(part.heads)) * layer.head_bytes)
        return replace(part, stop=min(ready, part.start + max(unit, tokens - tokens % unit)))

    @staticmethod
    def _end(demand: SendStream, last: Frame) -> None:
        demand.left = []
        demand.frames.put(last)
