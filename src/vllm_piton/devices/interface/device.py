"""`Device`: the one object through which the rest of Piton reaches a CPU or an NPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from vllm_piton.devices.interface.collectives import DeviceCollectives
from vllm_piton.devices.interface.copies import DeviceCopies
from vllm_piton.devices.interface.drafting import DeviceDrafting
from vllm_piton.devices.interface.kv_cache import DeviceKVCache
from vllm_piton.devices.interface.kv_transfer import DeviceKVTransfer
from vllm_piton.devices.interface.memory import DeviceMemory
from vllm_piton.devices.interface.weights import DeviceWeights
from vllm_piton.graph.ir import Graph
from vllm_piton.graph.replay import Replay
from vllm_piton.ops import Kernels
from vllm_piton.scaling.trace import Trace

Result = TypeVar("Result")
# From so many tokens on, torch's share of a step is worth `Device.on_all_cores`.
MIN_THREADED_TOKENS = 256


@dataclass(frozen=True)
class LocalPlacement:
    """A worker's place among the workers that share its host."""

    index: int = 0
    num_workers: int = 1
    local_rank: int = 0
    # The NPU that the launcher has chosen, by the host's own numbering.
    npu_id: int | None = None


SINGLE_WORKER = LocalPlacement()


class Device(Protocol):
    """A CPU or an NPU. It runs kernels and graphs itself, and has a part for each other concern."""

    torch_device: torch.device
    # The number of host threads that compute a step.
    threads: int
    # True if `memory` and `kv_cache` may be used before `claim`.
    usable_before_claim: bool
    # Whether no result for a token may depend on the other tokens of its step.
    batch_invariant: bool
    # Tokens in a KV cache block, if the device prefers another size than vLLM's default.
    default_block_size: int | None

    def check_local_ranks(self, num_ranks: int) -> None:
        """Raise `StartupError` if the settings do not suit `num_ranks` of a server on this host."""

    def claim(self, placement: LocalPlacement = SINGLE_WORKER) -> None:
        """Bind this process to its cores or its NPU, before it loads a model."""

    def describe(self) -> dict[str, str]:
        """Return labelled facts about the device, for the log and `piton doctor`."""

    def advice(self) -> list[str]:
        """Return a sentence for each setting of this machine that slows the device down."""

    def layouts(self) -> list[str]:
        """Return a sentence for each good way to lay a server out on this host, best first."""

    def on_all_cores(self, work: Callable[[], Result]) -> Result:
        """Return `work()`, in which torch's host operators may use all of the rank's cores."""

    def run_encoder(self, work: Callable[[], Result]) -> Result:
        """Return `work()`, a multimodal encoder's eager pass with its many large temporaries."""

    def trace(self, work: Callable[[], object], num_cores: int) -> Trace:
        """Run `work` on one core, and time the tasks into which `num_cores` would divide it."""

    @property
    def dtypes(self) -> list[torch.dtype]:
        """The dtypes that a model can run in, best first."""

    @property
    def kernels(self) -> Kernels:
        """The device's kernels by operator name. An operator without one runs as its reference."""

    @property
    def scratch_bytes(self) -> int:
        """The most memory that the kernels allocate for their own workspaces."""

    @property
    def saturating_tokens(self) -> int:
        """The size from which a dense model's step gains nothing by being larger. 0 if none is."""

    def why_no_attention_lse(self) -> str | None:
        """Return why attention has no log-sum-exp for context parallelism, or None if it has."""

    def graph_sizes(self, max_num_tokens: int) -> list[int]:
        """Return the token counts to prepare fixed-shape graphs for, up to `max_num_tokens`."""

    def build_replay(self, graph: Graph, capacity: int) -> Replay:
        """Allocate a captured graph's buffers for `capacity` tokens, and return its executor."""

    @property
    def memory(self) -> DeviceMemory: ...

    @property
    def copies(self) -> DeviceCopies: ...

    @property
    def weights(self) -> DeviceWeights: ...

    @property
    def drafting(self) -> DeviceDrafting | None:
        """None if a step with drafts may round differently from one without."""

    @property
    def kv_cache(self) -> DeviceKVCache: ...

    @property
    def kv_transfer(self) -> DeviceKVTransfer: ...

    @property
    def collectives(self) -> DeviceCollectives: ...
