"""The adapters that are loaded on the host. One that is unloaded stays with its requests."""

from collections.abc import Mapping
from functools import partial

from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

from vllm_piton.batch.request import Failure, Request
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.lora.files import Adapter, read_adapter
from vllm_piton.plugin.lora.sites import Stored


class Library:
    def __init__(self, limits: LoRAConfig, matrices: Mapping[str, Stored], engine: Peers) -> None:
        """`matrices` are those of this rank's stage."""
        self._limits, self._engine = limits, engine
        self._matrices = {name: x for own in engine.gathered(matrices) for name, x in own.items()}
        # The least recently used first.
        self._loaded: dict[int, Adapter] = {}
        self._pinned: set[int] = set()

    @property
    def ids(self) -> set[int]:
        return set(self._loaded)

    def admit(self, request: Request) -> None:
        """Puts the adapter in the place of what the request has asked for."""
        asked, request.adapter = request.adapter, None
        try:
            request.adapter = asked and self.add(asked)
        except ValueError as error:
            request.failure = Failure(str(error), by_client=True)

    def add(self, asked: LoRARequest) -> Adapter:
        adapter = self._loaded.get(asked.lora_int_id)
        if not adapter or asked.load_inplace or adapter.path != asked.lora_path:
            adapter = self._read(asked)
        self._loaded.pop(adapter.id, None)
        spare = (each for each in self._loaded if each not in self._pinned)
        if len(self._loaded) >= (self._limits.max_cpu_loras or 1) and (oldest := next(spare, None)):
            del self._loaded[oldest]
        self._loaded[adapter.id] = adapter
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
            return self._engine.all_or_none(
                partial(read_adapter, asked, self._limits, self._matrices)
            )
        except Exception as error:
            cause = str(error).rstrip(".") or type(error).__name__
            raise ValueError(f"The adapter {asked.lora_name!r} cannot be used: {cause}.") from None
