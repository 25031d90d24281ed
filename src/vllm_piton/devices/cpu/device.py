import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed import ProcessGroup

from vllm_piton.devices.cpu import _native, activation_memory, kv_cache, kv_transfer, onednn, sleep
from vllm_piton.devices.cpu.collectives import collective_kernels
from vllm_piton.devices.cpu.kernels import eager_kernels
from vllm_piton.devices.cpu.memory import map_bytes, return_free_pages, return_large_blocks
from vllm_piton.devices.cpu.quantized import is_quantized
from vllm_piton.devices.cpu.rank_resources import Share
from vllm_piton.devices.cpu.replay import CpuReplay
from vllm_piton.devices.cpu.shm_links import link_of
from vllm_piton.devices.cpu.weights import WeightPacker
from vllm_piton.devices.device import ONLY_SEAT, Mixture, Role, Seat, Usage
from vllm_piton.devices.host import Host
from vllm_piton.errors import StartupError
from vllm_piton.graph.ir import Graph
from vllm_piton.graph.plan import Plan
from vllm_piton.kv_cache.budget import Memory, format_bytes
from vllm_piton.kv_cache.raw_blocks import CachePool
from vllm_piton.kv_cache.spec import LayerCache, PageShape, Region, Shape, StateShape
from vllm_piton.ops import Kernels
from vllm_piton.quant import online
from vllm_piton.quant.matrix import Matrix
from vllm_piton.settings import NPU_SETTINGS, Settings

# Of one rank. With fewer, the calls cost more than the bytes that all-to-all saves.
_ALL_TO_ALL_ROWS = range(16, 2**31)


def _instruction_set(wanted: str) -> str:
    supported = _native.instruction_sets()
    if wanted == "auto":
        return supported[0]
    if wanted not in supported:
        raise StartupError(
            f"cpu_instruction_set is {wanted!r}, which this CPU does not have. Leave it out, or "
            f"set it to one of: {', '.join(supported)}."
        )
    return wanted


class CpuDevice:
    torch_device = torch.device("cpu")
    answers_unclaimed = True
    default_block_size: int | None = None
    largest_layer_cache: int | None = None
    spreads_uneven_rows = keeps_states_apart = False
    state_dtype: torch.dtype | None = torch.float32

    def __init__(self, settings: Settings, batch_invariant: bool = False) -> None:
        self._host, self._settings = Host(), settings
        self.instruction_set = _instruction_set(settings.cpu_instruction_set)
        self.threads = settings.cpu_threads or self._host.threads()
        # The portable kernels have no byte shuffle to restore weights with.
        faster = self.instruction_set != "portable"
        self._compress = faster if settings.compress_weights is None else settings.compress_weights
        self._share: Share | None = None
        self._links: dict[str, _native.Link] = {}
        self._tries_onednn = not batch_invariant and settings.cpu_instruction_set == "auto"
        # From how many rows on oneDNN multiplies, if `claim` finds it faster.
        self.onednn_rows: int | None = None

    @property
    def scratch_bytes(self) -> int:
        """A slab of rows 65,536 wide, what experts stage, and each thread's sums or candidates."""
        return (72 + 64 + 4 * self.threads) << 20

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @cached_property
    def runtime(self) -> _native.Runtime:
        return _native.Runtime(self.instruction_set, self.threads)

    @cached_property
    def kernels(self) -> Kernels:
        return {**eager_kernels(self.runtime), **collective_kernels(self.runtime, self._links)}

    @cached_property
    def _packer(self) -> WeightPacker:
        return WeightPacker(self.runtime, self._compress)

    def describe(self) -> dict[str, str]:
        memory, quota = self.memory(), self._host.cpu_quota()
        limits = f"cores: {self._host.cores()}, quota: {f'{quota:g}' if quota else 'none'}"
        if self._share:
            limits += f", NUMA nodes: {', '.join(map(str, self._share.nodes))}"
        large = f", oneDNN from {self.onednn_rows} rows" if self.onednn_rows else ""
        return {
            "device": "cpu",
            "instruction set": self.instruction_set + large,
            "threads": f"{self.threads} ({limits})",
            "memory": f"{format_bytes(memory.available)} available of {format_bytes(memory.total)}",
        }

    def advice(self) -> list[str]:
        advice = self._settings.notes_on(NPU_SETTINGS, "a CPU")
        if self._host.npu_ids() and not os.environ.get("PITON_DEVICE"):
            advice.append(
                "This host has Ascend NPUs, but Piton serves on the CPU, since there is no "
                "/dev/davinci* here. Load the driver, or pass the devices into the container."
            )
        if self.threads > self._host.threads():
            advice.append(
                f"cpu_threads is {self.threads}, but this process can keep only "
                f"{self._host.threads()} running. Leave the setting out."
            )
        if self.instruction_set != (best := _native.instruction_sets()[0]):
            advice.append(f"This CPU has {best}. Leave cpu_instruction_set out to use it.")
        if not self._host.has_huge_pages():
            advice.append(
                "Transparent huge pages are off, which slows decoding. As root, write 'madvise' "
                "to /sys/kernel/mm/transparent_hugepage/enabled."
            )
        return advice

    def claim(self, seat: Seat = ONLY_SEAT) -> None:
        if seat.count > 1:
            self._share = Share(self._host, seat)
            self.threads = self._settings.cpu_threads or self._share.threads
            # The threads that start from here on inherit it.
            os.sched_setaffinity(0, self._share.cpus)
        # torch's threads would spin on the cores that the kernels need.
        torch.set_num_threads(1)
        return_large_blocks()
        if self._tries_onednn and onednn.has_amx():
            rival = onednn.OneDnn(self.runtime, self.threads, self.kernels)
            self.onednn_rows = rival.crossover(WeightPacker(self.runtime, self._compress).pack)
            if self.onednn_rows:
                self.kernels = rival.kernels(self.onednn_rows)

    def collective_backend(self, purpose: str) -> tuple[str, Any]:
        return "gloo", None

    def connect(self, group: ProcessGroup) -> None:
        if link := link_of(group):
            self._links[group.group_name] = link

    def all_to_all_rows(self, mixture: Mixture) -> range:
        return _ALL_TO_ALL_ROWS

    def why_no_partial_attention(self) -> str | None:
        return None

    def memory(self) -> Memory:
        return (self._share or self._host).memory()

    def peak_bytes(self, run: Callable[[int], object], rows: int) -> int:
        """Measured on a few rows and scaled up, since the largest step may take minutes."""
        few = min(rows, 32)
        return activation_memory.peak_bytes(lambda: run(few)) * rows // few

    def allocate(self, size: int) -> torch.Tensor:
        memory = map_bytes(size)
        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(lambda part: part.numpy()[::4096].fill(0), memory.chunk(self.threads)))
        return memory

    def quantizer(self, bits: int, role: Role, is_lm_head: bool) -> online.Quantizer:
        if bits == 4:
            # Its inputs have a scale for each 32, and rotating its weights raises perplexity.
            return partial(online.quantized, bits=4)
        return online.LmHeadQuantizer() if is_lm_head else online.rotated_int8

    def pack_weight(self, matrix: Matrix, usage: Usage | None = None) -> list[torch.Tensor]:
        if not isinstance(matrix, torch.Tensor):
            # What decoding or quantizing it has left.
            return_free_pages()
        if usage and usage.movable:
            # In memory of its own, which goes when it does.
            return WeightPacker(self.runtime, compress=False, narrow=False).pack(matrix)
        return self._packer.pack(matrix)

    def form_of(self, weight: list[torch.Tensor]) -> Hashable:
        return None

    def by_expert(self, weight: list[torch.Tensor], count: int) -> list[torch.Tensor]:
        parts = weight[:-1] if is_quantized(weight) else weight
        return [each.view(count, -1) for each in parts if each.numel()]

    def graph_sizes(self, most_rows: int) -> list[int]:
        return []

    def replay_of(self, graph: Graph, capacity: int) -> CpuReplay:
        plan = Plan(graph, capacity, self.allocate)
        return CpuReplay(plan, self.runtime, self._links, self.onednn_rows, onednn.OneDnn.OPERATORS)

    def page_bytes(self, shape: Shape) -> int:
        return kv_cache.page_bytes(shape)

    def page_alignment(self, shape: Shape) -> int:
        return 1

    def page_tokens(self, shape: PageShape) -> int:
        return shape.block_size

    def holds_state(self, page: PageShape, state: StateShape) -> bool:
        return kv_cache.page_bytes(state) <= kv_cache.page_bytes(page)

    def allocate_cache(self, size: int, blocks: int, regions: Mapping[str, Region]) -> CachePool:
        memory, layers = self.allocate(size), {}
        for name, (offset, stride, shape) in regions.items():
            own = memory[offset:].as_strided((blocks, kv_cache.page_bytes(shape)), (stride, 1))
            layers[name] = kv_cache.view_pages(own, shape)
        return CachePool([memory], layers, blocks)

    def why_no_sleep(self) -> str | None:
        return None

    def release(self, tensors: Iterable[torch.Tensor], folder: Path | None) -> Callable[[], None]:
        return sleep.release(tensors, folder)

    def read_tokens(
        self, cache: LayerCache, shape: PageShape, slots: torch.Tensor
    ) -> list[torch.Tensor]:
        return kv_transfer.read_tokens(cache, shape, slots)

    def write_tokens(
        self,
        cache: LayerCache,
        shape: PageShape,
        slots: torch.Tensor,
        parts: Sequence[torch.Tensor],
    ) -> None:
        kv_transfer.write_tokens(self.runtime, cache, slots, parts)

    def transfer_buffer(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8)

    def mooncake_protocol(self, endpoints: str | None) -> str:
        if endpoints:
            raise StartupError("ascend_local_comm_res_path is for an NPU. Leave it out.")
        return "tcp"
