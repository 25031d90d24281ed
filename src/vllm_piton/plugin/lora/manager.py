"""The worker's LRU cache of LoRA adapters in host memory."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

from vllm_piton.batch.request import Failure, Request
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.lora.adapter import Adapter, read_adapter
from vllm_piton.plugin.lora.base_matrix import BaseMatrix
from vllm_piton.plugin.lora.digests import DigestLoRARequest


def find_adapter_error(message: str) -> str | None:
    """Extract Piton's refusal of an adapter from an error that vLLM has wrapped, or return None."""
    match = re.search(r"The adapter .* cannot be used: .*\.", message, re.DOTALL)
    return match[0] if match else None


class LoRAManager:
    """Loads, pins and evicts adapters. Running requests keep an adapter that has been evicted."""

    def __init__(
        self, lora_config: LoRAConfig, matrices: Mapping[str, BaseMatrix], engine: Peers
    ) -> None:
        """`matrices` are those of this rank's PP stage. A collective call over `engine`."""
        self._lora_config, self._engine = lora_config, engine
        by_rank = engine.all_gather_object(matrices)
        self._matrices = {name: x for of_rank in by_rank for name, x in of_rank.items()}
        # By `lora_int_id`, the least recently used first.
        self._loaded: dict[int, Adapter] = {}
        self._pinned: set[int] = set()

    @property
    def ids(self) -> set[int]:
        """The `lora_int_id` of every loaded adapter."""
        return set(self._loaded)

    def digests(self, queries: Mapping[str, LoRARequest]) -> dict[str, str | Failure]:
        """Answer the scheduler's queries: by request id, the adapter's digest or why it is refused.

        An adapter that several requests share is read only once.
        """
        answers: dict[tuple[object, ...], str | Failure] = {}
        by_request = {}
        for request_id, lora in queries.items():
            key = lora.lora_name, lora.lora_int_id, lora.lora_path, lora.load_inplace
            if key not in answers:
                try:
                    answers[key] = self.add(lora).digest
                except ValueError as error:
                    answers[key] = Failure(str(error), is_client_error=True)
            by_request[request_id] = answers[key]
        return by_request

    def admit(self, request: Request) -> None:
        """Replace a new request's `DigestLoRARequest` with the loaded `Adapter`.

        If the adapter no longer has that digest, the request is marked as skipped.
        """
        scheduled, request.lora_request = request.lora_request, None
        if scheduled is None:
            return
        assert isinstance(scheduled, DigestLoRARequest)
        with suppress(ValueError):  # The scheduler's next digest query reports the cause.
            if (adapter := self.add(scheduled.original())).digest == scheduled.digest:
                request.lora_request = adapter
        request.is_skipped = request.lora_request is None

    def add(self, lora_request: LoRARequest) -> Adapter:
        """Return an adapter, reading it if needed. Raise `ValueError` if it cannot be used."""
        lora_id = lora_request.lora_int_id
        adapter = self._loaded.get(lora_id)
        if not adapter or lora_request.load_inplace or adapter.path != lora_request.lora_path:
            adapter = self._read(lora_request)
        self._loaded.pop(lora_id, None)
        evictable = (loaded_id for loaded_id in self._loaded if loaded_id not in self._pinned)
        is_full = len(self._loaded) >= (self._lora_config.max_cpu_loras or 1)
        if is_full and (oldest := next(evictable, None)):
            del self._loaded[oldest]
        self._loaded[lora_id] = adapter
        return adapter

    def remove(self, lora_id: int) -> bool:
        """Unload an adapter, and return whether it was loaded."""
        self._pinned.discard(lora_id)
        return self._loaded.pop(lora_id, None) is not None

    def pin(self, lora_id: int) -> bool:
        """Protect an adapter from eviction, and return whether it is loaded."""
        self._pinned |= {lora_id} & self.ids
        return lora_id in self._pinned

    def _read(self, lora_request: LoRARequest) -> Adapter:
        """Read an adapter. All ranks succeed or fail together, even if they see different files."""
        try:
            adapter = self._engine.all_or_none(
                partial(read_adapter, lora_request, self._lora_config, self._matrices)
            )
            if len(set(self._engine.all_gather_object(adapter.digest))) > 1:
                raise ValueError("the ranks have read different weights from its folder")
        except Exception as error:
            name, cause = lora_request.lora_name, str(error).rstrip(".") or type(error).__name__
            raise ValueError(f"The adapter {name!r} cannot be used: {cause}.") from None
        return adapter
