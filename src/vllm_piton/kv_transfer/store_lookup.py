"""How much of a prompt a store has already, whoever computed it."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.messages import UNSHARDED, Directory, Sharding
from vllm_piton.kv_transfer.routing import full_model_slices
from vllm_piton.kv_transfer.settings import TransferSettings
from vllm_piton.kv_transfer.store import EntryNames, Store, plain, shards_like

# A request waits no longer for the answer, and is then computed here.
_PATIENCE = 2
_NOTHING = 0, UNSHARDED


class StoreLookup:
    def __init__(
        self, settings: TransferSettings, directory: Directory, reaches: Sequence[int], segment: int
    ) -> None:
        """`reaches` tell how far back each layer's window goes, if it has one."""
        self._store = Store(settings)
        self._names = EntryNames.for_model(Secret.from_settings(settings), directory.identity)
        self._layers, self._reaches = full_model_slices(directory.ranks, 0), reaches
        self._whole = {layer for each in directory.ranks for layer in each.whole}
        self._shardings = {UNSHARDED, plain(directory.ranks[0].shard)}
        self._segment, self._asking = segment, ThreadPoolExecutor(1, "piton-catalog")
        self._store.exist([bytes(32)])

    def inquire(
        self, digests: Sequence[bytes], tokens: int
    ) -> Callable[[], tuple[int, Sharding] | None]:
        """What it returns gives the tokens and their sharding, or None while it does not know."""
        deadline = time.monotonic() + _PATIENCE
        asked = self._asking.submit(
            lambda: max(
                (self._longest_prefix(digests, tokens, own), own) for own in self._shardings
            )
        )

        def answer() -> tuple[int, Sharding] | None:
            if asked.done():
                return _NOTHING if asked.cancelled() or asked.exception() else asked.result()
            if time.monotonic() < deadline:
                return None
            asked.cancel()
            return _NOTHING

        return answer

    def close(self) -> None:
        self._asking.shutdown(wait=False, cancel_futures=True)
        self._store.close()

    def _shards(self, layer: int, shard: Sharding) -> Sequence[Sharding]:
        return shards_like(UNSHARDED if layer in self._whole else shard)

    def _longest_prefix(self, digests: Sequence[bytes], tokens: int, shard: Sharding) -> int:
        # One piece of each segment bounds the search. The last layer's are stored last.
        last = self._layers[-1].layer
        probed = self._store.exist(
            [
                self._names.entry_name(each, last, 0, self._shards(last, shard)[0])
                for each in digests
            ]
        )
        bound = max((nth + 1 for nth, found in enumerate(probed) if found), default=0)
        pieces = [
            (part.layer, nth, self._names.entry_name(digests[nth], part.layer, head, own))
            for part in self._layers
            for nth in range(bound)
            for head in part.heads
            for own in self._shards(part.layer, shard)
        ]
        found = self._store.exist([name for *_, name in pieces])
        gaps = {
            (self._reaches[layer], nth)
            for (layer, nth, _), has in zip(pieces, found, strict=True)
            if not has
        }
        for segments in range(bound, 0, -1):
            length = min(tokens, segments * self._segment)
            if not any(
                nth < segments and (not reach or nth >= (length - reach) // self._segment)
                for reach, nth in gaps
            ):
                return length
        return 0
