"""The KV connector's send path: serves prompts' KV cache from one rank of a producer.

A prompt is *published* when its request arrives, and can be read layer by layer during prefill.
The step thread launches the reads of the KV cache. On an asynchronous device, a `Packer` waits for
them. Transport threads only encrypt and send KV chunks.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from threading import Lock
from typing import NamedTuple

from msgspec.structs import replace

from vllm_piton.batch.request import BlockIds
from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.chunks import PendingFrame, RankKVCache
from vllm_piton.kv_transfer.layer_bytes import SSMLayer
from vllm_piton.kv_transfer.messages import End, KVSlice, ProducerStatus, Refusal, Sharding
from vllm_piton.kv_transfer.packer import Packer
from vllm_piton.kv_transfer.wire import MAX_PAYLOAD_BYTES, Frame
from vllm_piton.parallel.context.partition import KVShard

# How many KV chunks may wait to be packed or sent. That bounds their pinned memory too.
_MAX_QUEUED_PER_STREAM, _MAX_QUEUED_TOTAL = 16, 128
# A request that arrives during a step reaches the workers within this many more steps.
_STEPS_TO_ARRIVE = 3
# How long a step waits for a store to say what it lacks, if a sliding window is about to move on.
_LACKING_SECONDS = 0.05


class PromptInfo(NamedTuple):
    """Identifies the tokens whose KV cache is transferred.

    They are all of a prompt's but the last, which the consumer computes to get its logits. A store
    also gets a prompt together with its answer.
    """

    prompt_id: bytes
    num_tokens: int
    prefix_hashes: list[bytes]
    # False if no decode server waits for them, so that they only fill a store.
    is_awaited: bool = True
    # Those of `prefix_hashes` that have just been loaded from the store, which need not be asked.
    stored_hashes: frozenset[bytes] = frozenset()


class PrefillProgress(NamedTuple):
    """A published prompt's blocks, and how many of its tokens are computed after this step.

    A preempted prompt has no blocks.
    """

    block_ids: BlockIds = ()
    num_tokens: int = 0
    # For each KV cache group, the first position that is cached during this step, and the first
    # that stays cached after it. Both are 0 without a sliding window.
    first_cached: tuple[int, ...] = ()
    first_kept: tuple[int, ...] = ()
    # A request may be preempted and resumed in other blocks between two steps.
    num_preemptions: int = 0


@dataclass(eq=False)
class SendStream:
    """The KV slices that one reader still needs of a prompt, and the frames queued for it.

    The sender fills `frames`. A transport thread drains it, and sets `is_closed` when done.
    """

    prompt_id: bytes
    remaining: list[KVSlice]
    shard: Sharding = KVShard()  # noqa: RUF009  # It is a tuple.
    # Set for a store, which takes whole segments, and does without what a sliding window has lost.
    segment_size: int | None = None
    # Set while a store is asked which of `remaining` it lacks. Nothing is read until it answers.
    lacking: Future[list[KVSlice]] | None = None
    frames: SimpleQueue[Frame] = field(default_factory=SimpleQueue)
    is_closed: bool = False
    # The step thread alone counts the one, and the thread that packs the other.
    num_started: int = 0
    num_packed: int = 0

    @property
    def num_queued(self) -> int:
        """How many frames wait to be packed, or to be sent."""
        return self.num_started - self.num_packed + (0 if self.is_closed else self.frames.qsize())

    def pack(self, frame: PendingFrame) -> None:
        """Wait for a frame's payload, and queue the frame."""
        self.put(Frame(frame.message, frame.payload()))

    def put(self, frame: Frame) -> None:
        """Queue a frame that is packed."""
        self.frames.put(frame)
        self.num_packed += 1

    def pack_or_refuse(self, frame: PendingFrame) -> None:
        """Like `pack`, but tell the reader of an error, for a thread that has no caller."""
        try:
            self.pack(frame)
        except Exception as error:
            self.pack(PendingFrame(Refusal(f"its KV cache cannot be read ({error})")))


@dataclass
class _Published:
    prompt: PromptInfo
    # The stream of a transport that sends without being asked.
    push_stream: SendStream | None
    progress: PrefillProgress = PrefillProgress()  # noqa: RUF009  # It is a tuple.
    # By layer, how many tokens are in the KV cache.
    num_written: dict[int, int] = field(default_factory=dict)
    is_done: bool = False


class StallDetector:
    """Decides when a reader stops waiting for a prompt's KV cache.

    A reader waits for as long as the producer has the prompt and keeps computing. A producer that
    is out of blocks may be waiting for this very consumer, so waiting for ever could deadlock.
    """

    def __init__(self, prompt_id: bytes, timeout: float) -> None:
        self._prompt_id, self._timeout = prompt_id, timeout
        self._last_progress: tuple[float, ProducerStatus] | None = None

    def reset(self) -> None:
        """Restart the timeout, because KV data has moved."""
        self._last_progress = None

    def check(self, status: ProducerStatus) -> None:
        """Raise TransferError if the producer has made no progress for the whole timeout."""
        has_prompt = self._prompt_id in status.prompt_ids
        if not self._last_progress or (
            has_prompt and status.num_working_steps > self._last_progress[1].num_working_steps
        ):
            self._last_progress = time.monotonic(), status
        since, earlier = self._last_progress
        is_long_step = status.is_busy and status.num_steps - earlier.num_steps < _STEPS_TO_ARRIVE
        if time.monotonic() - since > self._timeout and not is_long_step:
            cause = "had no free blocks for the prompt" if has_prompt else "not received the prompt"
            raise TransferError(f"the prefill server has {cause} for {self._timeout:g} s")


def _wait_quietly(download: Callable[[], object]) -> None:
    # The step's own output reports an error of the device.
    with suppress(Exception):
        download()


class KVSender:
    """Holds one producer rank's published prompts, and queues their KV chunks for readers.

    Transport threads may call `status`, `add_stream`, `release` and `renew`. The other methods are
    for the step thread.
    """

    def __init__(self, kv_cache: RankKVCache, lease: float, counts_releases: bool) -> None:
        """`counts_releases` is for the one rank of an engine to which consumers send `Release`."""
        self._kv_cache, self._lease, self._counts_releases = kv_cache, lease, counts_releases
        self._published: dict[str, _Published] = {}
        self._num_steps = self._num_working_steps = self._sent_bytes = 0
        self._is_busy = self._has_tokens = False
        self._packer: Packer | None = None
        # A store's frames wait here for the step's last, or its writer would compete for the GIL.
        self._held: list[tuple[SendStream, Frame]] = []
        # The lock guards these three. A release may come before its prompt, so it has a timestamp.
        self._active_ids: set[bytes] = set()
        self._streams: list[SendStream] = []
        self._releases: deque[tuple[float, bytes]] = deque(maxlen=1 << 16)
        self._lock = Lock()

    def start(self) -> None:
        """On a producer, start the thread that waits for the device, if that is asynchronous."""
        if (device := self._kv_cache.device).copies.is_asynchronous:
            self._packer = Packer(device.kv_transfer)

    def close(self) -> None:
        """Withdraw all prompts, and end the thread that `start` has started."""
        for request_id in list(self._published):
            self.withdraw(request_id)
        if self._packer:
            self._packer.close()

    def status(self) -> ProducerStatus:
        """Return this rank's step counts and the ids of its published prompts."""
        prompt_ids = frozenset(entry.prompt.prompt_id for entry in list(self._published.values()))
        is_busy = self._is_busy or bool(self._packer and self._packer.is_busy)
        return ProducerStatus(self._num_steps, self._num_working_steps, is_busy, prompt_ids)

    def add_stream(self, stream: SendStream) -> None:
        """Register a reader's stream, which the following steps fill with KV chunks."""
        with self._lock:
            self._streams.append(stream)

    def release(self, prompt_id: bytes, may_be_early: bool) -> None:
        """Record that one consumer request is done with a prompt.

        A release that comes too late is dropped, or it would end the same prompt's next lease.
        """
        with self._lock:
            entries = (entry for entry in list(self._published.values()) if not entry.is_done)
            num_published = sum(entry.prompt.prompt_id == prompt_id for entry in entries)
            if may_be_early or num_published > sum(id_ == prompt_id for _, id_ in self._releases):
                self._releases.append((time.monotonic(), prompt_id))

    def renew(self, prompt_ids: Iterable[bytes]) -> None:
        """Record that a consumer still needs these prompts, so that their leases are renewed."""
        with self._lock:
            self._active_ids |= self.status().prompt_ids.intersection(prompt_ids)

    def publish(self, request_id: str, prompt: PromptInfo, push_stream: SendStream | None) -> None:
        """Make a request's prompt readable. `push_stream` is what `Transport.push` returned."""
        self._published[request_id] = _Published(prompt, push_stream)
        if push_stream:
            self.add_stream(push_stream)

    def withdraw(self, request_id: str) -> None:
        """Stop serving a request's prompt, whose blocks the scheduler has freed."""
        entry = self._published.pop(request_id, None)
        if entry and entry.push_stream and entry.push_stream.remaining:
            self._end_stream(entry.push_stream, End())
            self._release_held()

    def begin_step(self, progress: dict[str, PrefillProgress], has_tokens: bool) -> None:
        """Note, by request id, how far the coming step takes each published prompt."""
        self._num_steps, self._is_busy = self._num_steps + 1, True
        self._num_working_steps += has_tokens
        self._has_tokens = has_tokens
        for request_id, update in progress.items():
            entry = self._published[request_id]
            if update.num_preemptions != entry.progress.num_preemptions:
                entry.num_written.clear()
            entry.progress = update

    def layer_written(self, layer: int) -> None:
        """Queue KV chunks in mid-step, now that this layer's KV cache is written."""
        for entry in self._published.values():
            entry.num_written[layer] = entry.progress.num_tokens
        self._fill_streams()

    def end_step(self) -> None:
        """Queue KV chunks after the forward pass, when every layer's KV cache is written."""
        if self._packer and self._has_tokens:
            # The step is only launched. Readers must see it as busy until the device has run it.
            self._packer.submit(partial(_wait_quietly, self._kv_cache.device.copies.download()))
        for entry in self._published.values():
            entry.num_written = dict.fromkeys(self._kv_cache.layers, entry.progress.num_tokens)
        self._await_lacking()
        self._fill_streams()
        for entry in self._published.values():
            entry.progress = entry.progress._replace(first_cached=entry.progress.first_kept)
        self._is_busy = False

    def take_done(self) -> list[str]:
        """Return, once each, the ids of the requests whose KV blocks this rank no longer needs."""
        with self._lock:
            while self._releases and time.monotonic() - self._releases[0][0] > self._lease:
                self._releases.popleft()
            releases_by_id = defaultdict(list)
            for release in self._releases:
                releases_by_id[release[1]].append(release)
            done = []
            for request_id, entry in ((r, e) for r, e in self._published.items() if not e.is_done):
                if stream := entry.push_stream:
                    # Its lease keeps a stopping engine alive until a store has the whole prefix.
                    is_read = entry.prompt.is_awaited and not stream.remaining
                    entry.is_done = stream.is_closed or is_read
                elif releases := releases_by_id[entry.prompt.prompt_id]:
                    self._releases.remove(releases.pop())
                    entry.is_done = True
                else:
                    entry.is_done = not self._counts_releases
                done += [request_id] * entry.is_done
        return done

    def take_traffic(self) -> tuple[set[bytes], int]:
        """Return the ids of the prompts read or renewed since the last call, and the bytes sent."""
        with self._lock:
            traffic = self._active_ids, self._sent_bytes
            self._active_ids, self._sent_bytes = set(), 0
        return traffic

    def _await_lacking(self) -> None:
        losing = (
            entry.push_stream
            for entry in self._published.values()
            if entry.progress.first_kept > entry.progress.first_cached
        )
        if answers := [x.lacking for x in losing if x and x.lacking and not x.is_closed]:
            wait(answers, _LACKING_SECONDS)

    def _fill_streams(self) -> None:
        with self._lock:
            streams = self._streams = [s for s in self._streams if not s.is_closed or s.num_queued]
        budget = _MAX_QUEUED_TOTAL - sum(s.num_queued for s in streams)
        # Several requests may publish the same prompt. The one that is furthest along serves it.
        by_progress = sorted(self._published.values(), key=lambda e: sum(e.num_written.values()))
        by_id = {entry.prompt.prompt_id: entry for entry in by_progress}
        for stream in [
            s for s in streams if s.remaining and s.prompt_id in by_id and not s.is_closed
        ]:
            if stream.lacking:
                if not stream.lacking.done():
                    continue
                stream.remaining, stream.lacking = stream.lacking.result(), None
            # A store may get all layers of a step at once, and a sliding window does not wait.
            limit = _MAX_QUEUED_TOTAL // 2 if stream.segment_size else _MAX_QUEUED_PER_STREAM
            # An empty queue gets one chunk even over budget, so that no reader starves another.
            num_queued = stream.num_queued
            max_chunks = max(min(budget, limit - num_queued), not num_queued)
            try:
                budget -= self._fill_stream(stream, by_id[stream.prompt_id], max_chunks)
            except TransferError as error:
                self._end_stream(stream, Refusal(str(error)))
        self._release_held()

    def _release_held(self) -> None:
        for stream, frame in self._held:
            stream.put(frame)
        self._held.clear()

    def _fill_stream(self, stream: SendStream, entry: _Published, max_chunks: int) -> int:
        """Queue up to `max_chunks` KV chunks that are ready, and return their number."""
        num_chunks, remaining = 0, []
        for part in stream.remaining:
            while num_chunks < max_chunks and (piece := self._next_slice(stream, entry, part)):
                if piece.start < piece.stop:
                    frame = self._kv_cache.read(piece, entry.progress.block_ids, stream.shard)
                    self._queue(stream, frame)
                    num_chunks += 1
                    self._sent_bytes += frame.num_bytes
                    self._active_ids.add(stream.prompt_id)
                part = replace(part, start=piece.stop)
            remaining += [part] * (part.start < part.stop)
        stream.remaining = remaining
        if not remaining:
            self._end_stream(stream, End())
        return num_chunks

    def _next_slice(self, stream: SendStream, entry: _Published, part: KVSlice) -> KVSlice | None:
        """Return the start of `part` that is written and fits one frame, or None if none is ready.

        An empty slice means that the tokens before its `stop` are skipped.
        """
        layer, unit = self._kv_cache.layer_of(part), stream.segment_size or 1
        ready = min(part.stop, entry.num_written.get(part.layer, 0))
        if part.start >= (ready := ready if ready == part.stop else ready - ready % unit):
            return None
        if isinstance(layer, SSMLayer):
            if part.stop != entry.prompt.num_tokens:
                raise TransferError(
                    f"layer {part.layer} has only the SSM state after the whole prompt"
                )
            return replace(part, start=(ready - 1) // unit * unit) if ready == part.stop else None
        if part.start < (first := entry.progress.first_cached[layer.group]):
            if not stream.segment_size:
                raise TransferError(f"layer {part.layer} is cached only from token {first} on")
            return replace(part, start=first, stop=first)
        max_len = MAX_PAYLOAD_BYTES // (max(1, len(part.heads)) * layer.head_bytes)
        return replace(part, stop=min(ready, part.start + max(unit, max_len - max_len % unit)))

    def _end_stream(self, stream: SendStream, last_message: End | Refusal) -> None:
        stream.remaining = []
        self._queue(stream, PendingFrame(last_message))

    def _queue(self, stream: SendStream, frame: PendingFrame) -> None:
        stream.num_started += 1
        if self._packer:
            self._packer.submit(partial(stream.pack_or_refuse, frame))
        elif stream.segment_size:
            self._held.append((stream, Frame(frame.message, frame.payload())))
        else:
            stream.pack(frame)
