"""Prefix cache lookup in a shared KV store: how many tokens of a prompt any server has stored."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.messages import UNSHARDED, Directory, Sharding
from vllm_piton.kv_transfer.routing import full_model_slices
from vllm_piton.kv_transfer.settings import TransferSettings
from vllm_piton.kv_transfer.store import EntryNames, Store, all_shards, canonical_shard

# After this long, a request stops waiting for the store, and its prompt is computed locally.
_TIMEOUT_SECONDS = 2
_MISS = 0, UNSHARDED


class StoreLookup:
    """Finds a prompt's longest stored prefix, on a thread, so that the scheduler never blocks."""

    def __init__(
        self,
        settings: TransferSettings,
        directory: Directory,
        window_reaches: Sequence[int],
        segment_size: int,
    ) -> None:
        """`window_reaches` has, by layer, how many earlier tokens are attended to, or 0 for all."""
        self._store = Store(settings)
        self._names = EntryNames.for_model(Secret.from_settings(settings), directory.fingerprint)
        self._layers, self._window_reaches = full_model_slices(directory.ranks, 0), window_reaches
        self._unsharded = {layer for rank in directory.ranks for layer in rank.unsharded_layers}
        self._shardings = {UNSHARDED, canonical_shard(directory.ranks[0].shard)}
        self._segment_size, self._executor = segment_size, ThreadPoolExecutor(1, "piton-lookup")
        self._store.exist([bytes(32)])

    def start(
        self, prefix_hashes: Sequence[bytes], num_tokens: int
    ) -> Callable[[], tuple[int, Sharding] | None]:
        """Start a lookup, and return a function that polls it.

        That function returns the stored prefix's length and sharding, or None while the lookup
        runs. A failure or a timeout counts as a length of 0.
        """
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        future = self._executor.submit(
            lambda: max(
                (self._longest_prefix(prefix_hashes, num_tokens, shard), shard)
                for shard in self._shardings
            )
        )

        def poll() -> tuple[int, Sharding] | None:
            if future.done():
                return _MISS if future.cancelled() or future.exception() else future.result()
            if time.monotonic() < deadline:
                return None
            future.cancel()
            return _MISS

        return poll

    def close(self) -> None:
        """Cancel the queued lookups and disconnect from the store."""
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._store.close()

    def _shards(self, layer: int, shard: Sharding) -> Sequence[Sharding]:
        return all_shards(UNSHARDED if layer in self._unsharded else shard)

    def _longest_prefix(self, hashes: Sequence[bytes], num_tokens: int, shard: Sharding) -> int:
        # One entry per segment bounds the search. The last layer's entries are stored last.
        last = self._layers[-1].layer
        probed = self._store.exist(
            [self._names.entry_name(h, last, 0, self._shards(last, shard)[0]) for h in hashes]
        )
        max_segments = max((index + 1 for index, exists in enumerate(probed) if exists), default=0)
        entries = [
            (part.layer, index, self._names.entry_name(hashes[index], part.layer, head, kv_shard))
            for part in self._layers
            for index in range(max_segments)
            for head in part.heads
            for kv_shard in self._shards(part.layer, shard)
        ]
        is_stored = self._store.exist([name for *_, name in entries])
        gaps = {
            (self._window_reaches[layer], index)
            for (layer, index, _), exists in zip(entries, is_stored, strict=True)
            if not exists
        }
        for num_segments in range(max_segments, 0, -1):
            length = min(num_tokens, num_segments * self._segment_size)
            # A gap does no harm if it lies before its layer's sliding window.
            if not any(
                index < num_segments
                and (not reach or index >= (length - reach) // self._segment_size)
                for reach, index in gaps
            ):
                return length
        return 0
