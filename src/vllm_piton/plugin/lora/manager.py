"""The adapters that are loaded on the host. One that is unloaded stays with its requests."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

from vllm_piton.batch.request import Failure, Request
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.lora.adapter import Adapter, read_adapter
from vllm_piton.plugin.lora.digests import NamedAdapter
from vllm_piton.plugin.lora.targets import BaseMatrix


def refusal_in(message: str) -> str | None:
    """The refusal of an adapter within an error that vLLM has wrapped, if there is one."""
    found = re.search(r"The adapter .* cannot be used: .*\.", message, re.DOTALL)
    return found[0] if found else None


class LoRAManager:
    def __init__(
        self, limits: LoRAConfig, matrices: Mapping[str, BaseMatrix], engine: Peers
    ) -> None:
        """`matrices` are those of this rank's stage."""
        self._limits, self._engine = limits, engine
        self._matrices = {
            name: x for own in engine.all_gather_object(matrices) for name, x in own.items()
        }
        # The least recently used first.
        self._loaded: dict[int, Adapter] = {}
        self._pinned: set[int] = set()

    @property
    def ids(self) -> set[int]:
        return set(self._loaded)

    def digests(self, questions: Mapping[str, LoRARequest]) -> dict[str, str | Failure]:
        """By request, the digest of its adapter, or why that is refused. Each is read once."""
        answers: dict[tuple[object, ...], str | Failure] = {}
        by_request = {}
        for request_id, asked in questions.items():
            key = asked.lora_name, asked.lora_int_id, asked.lora_path, asked.load_inplace
            if key not in answers:
                try:
                    answers[key] = self.add(asked).digest
                except ValueError as error:
                    answers[key] = Failure(str(error), is_client_error=True)
            by_request[request_id] = answers[key]
        return by_request

    def admit(self, request: Request) -> None:
        """Replaces the request's `NamedAdapter` by the adapter, or skips it if that has changed."""
        named, request.lora_request = request.lora_request, None
        if named is None:
            return
        assert isinstance(named, NamedAdapter)
        with suppress(ValueError):  # Asking for its digest again gives the cause.
            if (adapter := self.add(named.unnamed())).digest == named.digest:
                request.lora_request = adapter
        request.is_skipped = request.lora_request is None

    def add(self, asked: LoRARequest) -> Adapter:
        adapter = self._loaded.get(asked.lora_int_id)
        if not adapter or asked.load_inplace or adapter.path != asked.lora_path:
            adapter = self._read(asked)
        self._loaded.pop(asked.lora_int_id, None)
        spare = (each for each in self._loaded if each not in self._pinned)
        if len(self._loaded) >= (self._limits.max_cpu_loras or 1) and (oldest := next(spare, None)):
            del self._loaded[oldest]
        self._loaded[asked.lora_int_id] = adapter
        return adapter

    def remove(self, number: int) -> bool:
        self._pinned.discard(number)
        return self._loaded.pop(number, None) is not None

    def pin(self, number: int) -> bool:
        self._pinned |= {number} & self.ids
        return number in self._pinned

    def _read(self, asked: LoRARequest) -> Adapter:
        """The ranks succeed or fail together, though they may see other files."""
        try:
            adapter = self._engine.all_or_none(
                partial(read_adapter, asked, self._limits, self._matrices)
            )
            if len(set(self._engine.all_gather_object(adapter.digest))) > 1:
                raise ValueError("the ranks have read different weights from its folder")
        except Exception as error:
            cause = str(error).rstrip(".") or type(error).__name__
            raise ValueError(f"The adapter {asked.lora_name!r} cannot be used: {cause}.") from None
        return adapter
