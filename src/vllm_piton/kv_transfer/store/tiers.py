"""Several KV stores as one: an entry is written to all, and read from the fastest that has it."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from threading import Lock, Thread

from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.store.interface import EntryName, Store
from vllm_piton.kv_transfer.wire import Bytes

_WARNING_SECONDS = 60
_logger = logging.getLogger("vllm.piton")


class TieredStore:
    """A `Store` that fails only if all its tiers do. It counts each tier's bytes."""

    def __init__(self, tiers: Mapping[str, Store]) -> None:
        """`tiers` are by their names in the metrics, the fastest first."""
        self.tiers = tiers
        self._traffic, self._lock = Counter[tuple[str, str]](), Lock()
        self._discarding: set[Thread] = set()
        self._quiet_until = 0.0

    def put(self, entries: Mapping[EntryName, bytes]) -> int:
        """Store entries in every tier, and return how many bytes were written in all."""
        total, failures = 0, list[str]()
        for tier, store in self.tiers.items():
            with self._tolerating(tier, failures):
                total += self._count(tier, "written_bytes", store.put(entries))
        return total

    def get(self, names: Sequence[EntryName]) -> list[Bytes | None]:
        """Return each named entry, or None where no tier has it."""
        found, failures = dict[EntryName, Bytes](), list[str]()
        for tier, store in self.tiers.items():
            if missing := [name for name in names if name not in found]:
                with self._tolerating(tier, failures):
                    values = zip(missing, store.get(missing), strict=True)
                    found |= (new := {name: value for name, value in values if value is not None})
                    self._count(tier, "read_bytes", sum(map(len, new.values())))
        return [found.get(name) for name in names]

    def exist(self, names: Sequence[EntryName]) -> list[bool]:
        """Return whether each named entry is in any tier."""
        return list(map(any, zip(*self.exist_by_tier(names), strict=True)))

    def exist_by_tier(self, names: Sequence[EntryName]) -> list[list[bool]]:
        """Return `exist` of each tier that works. All are asked, so that all count the use."""
        with self._lock:
            discarding = list(self._discarding)
        for thread in discarding:
            thread.join()
        answers, failures = list[list[bool]](), list[str]()
        for tier, store in self.tiers.items():
            with self._tolerating(tier, failures):
                answers.append(store.exist(names))
        return answers

    def discard(self, names: Sequence[EntryName]) -> None:
        """Remove the named entries from every tier that works."""
        for store in self.tiers.values():
            with suppress(TransferError):
                store.discard(names)

    def discard_soon(self, names: Sequence[EntryName]) -> None:
        """Like `discard`, but on another thread. A later `exist` waits for it."""

        def discard() -> None:
            self.discard(names)
            self._discarding.discard(thread)

        thread = Thread(target=discard, name="piton-discard", daemon=True)
        with self._lock:
            self._discarding.add(thread)
            thread.start()

    def close(self) -> None:
        """Close every tier."""
        for store in self.tiers.values():
            store.close()

    def take_traffic(self) -> Counter[tuple[str, str]]:
        """Return the bytes since the last call, by tier and "read_bytes" or "written_bytes"."""
        with self._lock:
            traffic, self._traffic = self._traffic, Counter()
        return traffic

    def _count(self, tier: str, counter: str, num_bytes: int) -> int:
        with self._lock:
            self._traffic[tier, counter] += num_bytes
        return num_bytes

    @contextmanager
    def _tolerating(self, tier: str, failures: list[str]) -> Iterator[None]:
        """Log a tier's error and add the tier to `failures`. Raise it if no tier is left."""
        try:
            yield
        except TransferError as error:
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _WARNING_SECONDS
                _logger.warning("Piton goes on without a KV store, since %s.", str(error))
            failures.append(tier)
            if len(failures) == len(self.tiers):
                raise
