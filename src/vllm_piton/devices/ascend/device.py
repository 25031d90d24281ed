import logging
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch_npu
from torch.distributed import ProcessGroup

from vllm_piton.devices import VISIBLE_NPUS
from vllm_piton.devices.ascend import (
    affinity,
    buckets,
    hccl,
    installation,
    kv_cache,
    kv_transfer,
    sleep,
)
from vllm_piton.devices.ascend.attention import causal_mask
from vllm_piton.devices.ascend.attention_tasks import AtOnce, Issuer
from vllm_piton.devices.ascend.chips import NZ, Chip, chip_of, likely_chip
from vllm_piton.devices.ascend.kernels import kernels_of
from vllm_piton.devices.ascend.replay import AscendReplay
from vllm_piton.devices.ascend.weights import WeightPacker
from vllm_piton.devices.device import ONLY_SEAT, Mixture, Role, Seat, Usage
from vllm_piton.devices.host import Host
from vllm_piton.devices.ring import Ring
from vllm_piton.errors import StartupError
from vllm_piton.graph.ir import Graph
from vllm_piton.kv_cache.budget import Memory, format_bytes
from vllm_piton.kv_cache.raw_blocks import CachePool
from vllm_piton.kv_cache.spec import LayerCache, PageShape, Region, Shape, StateShape
from vllm_piton.ops import Kernels
from vllm_piton.quant import online
from vllm_piton.quant.matrix import Matrix
from vllm_piton.settings import CPU_SETTINGS, Settings

_logger = logging.getLogger("vllm.piton")


def _visible_cards() -> list[str]:
    return [each.strip() for each in os.environ.get(VISIBLE_NPUS, "").split(",") if each]


def _index_of(seat: Seat) -> int:
    """Among the cards that this process sees."""
    visible = _visible_cards()
    if seat.card is None or not visible:
        return seat.local_rank if seat.card is None else seat.card
    if str(seat.card) not in visible:
        raise StartupError(f"This worker was given NPU {seat.card}, which {VISIBLE_NPUS} hides.")
    return visible.index(str(seat.card))


class AscendDevice:
    """Until `claim` it touches no NPU: a process that has cannot fork, or change its cards."""

    threads = 1
    answers_unclaimed = False
    default_block_size: int | None = 128
    # Attention indexes a cache with 32 bits.
    largest_layer_cache: int | None = 2**31 - 1
    # The operators' workspaces, a prompt's gathered context, and the graphs' pool.
    scratch_bytes = 2 << 30
    state_dtype: torch.dtype | None = None
    torch_device: torch.device
    chip: Chip

    def __init__(self, settings: Settings, batch_invariant: bool = False) -> None:
        if batch_invariant:
            raise StartupError(
                "Ascend's stock operators are not batch invariant. Unset VLLM_BATCH_INVARIANT."
            )
        self._settings, self._host = settings, Host()
        self._cpus: list[int] = []
        self._seats = 1

    @property
    def dtypes(self) -> list[torch.dtype]:
        return list(self._likely_chip.dtypes)

    @property
    def spreads_uneven_rows(self) -> bool:
        return bool(self._likely_chip.mc2) and not self._settings.enable_mc2_hierarchy_comm

    @property
    def _likely_chip(self) -> Chip:
        return vars(self).get("chip") or likely_chip(self._host.npu_ids())

    @cached_property
    def kernels(self) -> Kernels:
        return self._kernels_for(AtOnce())

    def _kernels_for(self, issuer: Issuer) -> Kernels:
        mc2 = hccl.algorithm_of(self.chip, self._settings)
        return kernels_of(self.chip, mc2, self._mask, self._ring, issuer)

    def describe(self) -> dict[str, str]:
        memory = self.memory()
        kind = "" if memory.dedicated else ", shared with the host"
        return {
            "device": f"Ascend {self.chip.name} ({torch_npu.npu.get_device_name()})",
            "card": f"{self.torch_device.index} of {torch_npu.npu.device_count()} visible",
            "torch-npu": torch_npu.__version__,
            "CANN": torch_npu.utils.get_cann_version() or "unknown",
            "cores": f"{len(self._cpus)} from {self._cpus[0]} on" if self._cpus else "not bound",
            "memory": f"{format_bytes(memory.available)} available of {format_bytes(memory.total)}"
            + kind,
        }

    def advice(self) -> list[str]:
        advice = self._settings.notes_on(CPU_SETTINGS, "an NPU")
        if self._settings.enable_cpu_binding and not self._cpus:
            advice.append(
                "This worker is not bound to the cores near its card, which `npu-smi info` and "
                "sysfs do not tell. Put npu-smi on the PATH, or set enable_cpu_binding to false."
            )
        if self._settings.weight_prefetch_config.enabled and not self.chip.has("npu_prefetch"):
            advice.append(f"weight_prefetch_config has no effect on the {self.chip.name}.")
        if self._settings.enable_matmul_allreduce and not self.chip.has("npu_mm_all_reduce_base"):
            advice.append(f"The {self.chip.name} multiplies and reduces in two operators.")
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            advice.append("TASK_QUEUE_ENABLE=2 rules out NPU graphs. Unset it.")
        if self.chip.always_nz:
            advice += self._settings.notes_on(["weight_nz_mode"], f"the {self.chip.name}")
        return advice

    def claim(self, seat: Seat = ONLY_SEAT) -> None:
        index, self._seats = _index_of(seat), seat.count
        self.torch_device = torch.device("npu", index)
        try:
            if index >= (count := torch_npu.npu.device_count()):
                raise StartupError(
                    f"This worker needs NPU {index}, but {count} are visible, with {VISIBLE_NPUS} "
                    f"{os.environ.get(VISIBLE_NPUS, 'unset')}. Check that variable, and that "
                    "`npu-smi info` lists the cards for this user."
                )
            torch_npu.npu.set_device(self.torch_device)
            self.chip = chip_of(torch_npu.npu.get_soc_version())
        except RuntimeError as error:
            raise installation.unopenable(error) from error
        # Without the first, a cast to NZ does nothing. The second keeps to prebuilt kernels.
        torch_npu.npu.config.allow_internal_format = True
        torch_npu.npu.set_compile_mode(jit_compile=False)
        if self._settings.enable_cpu_binding:
            self._cpus = affinity.cpus_for(index, self._host, os.sched_getaffinity(0))
        if self._cpus:
            affinity.bind_process(self._cpus)
        self._mask = causal_mask(self.torch_device)
        self._ring = Ring(hccl.SideSender())
        self._packer = WeightPacker(self.chip, self.torch_device, self._settings.weight_nz_mode)

    def collective_backend(self, purpose: str) -> tuple[str, Any]:
        return "hccl", hccl.options_for(purpose, self._settings)

    def connect(self, group: ProcessGroup) -> None:
        """Now, so that its buffers are taken before the cache is sized."""
        hccl.communicator_of(group)

    def all_to_all_rows(self, mixture: Mixture) -> range:
        rows = hccl.mc2_rows(self.chip, hccl.algorithm_of(self.chip, self._settings), mixture)
        if isinstance(rows, int):
            _logger.info(
                "Piton uses MC2 for up to %d rows a rank, by %s.", rows, hccl.BUFFER_VARIABLE
            )
            # A rank measures its steps alone, and so without the four tensors of what arrives.
            arriving = rows * mixture.ranks * min(mixture.per_rank, mixture.top_k)
            self.scratch_bytes += 4 * arriving * mixture.width * 2
            return range(1, rows + 1)
        if self._settings.enable_mc2_hierarchy_comm:
            raise StartupError(f"enable_mc2_hierarchy_comm asks for hierarchical MC2, but {rows}.")
        _logger.info("Piton does not use MC2, since %s.", rows)
        return range(0)

    def why_no_partial_attention(self) -> str | None:
        if self.chip.has_fused_attention:
            return None
        return f"the Ascend {self.chip.name}, whose attention gives no log-sum-exp"

    def memory(self) -> Memory:
        torch_npu.npu.empty_cache()
        if self.chip.may_share_memory and not self._host.npu_ids():
            # The driver would count the host's file cache as taken.
            host = self._host.memory()
            return Memory(host.total // self._seats, host.available // self._seats)
        free, total = torch_npu.npu.mem_get_info(self.torch_device)
        return Memory(total, free, dedicated=True)

    def peak_bytes(self, run: Callable[[int], object], rows: int) -> int:
        """By the allocator, so that it counts what the vendor's operators take within."""
        torch_npu.npu.empty_cache()
        torch_npu.npu.reset_peak_memory_stats()
        before = torch_npu.npu.memory_allocated()
        try:
            run(rows)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"A step of {rows} tokens does not fit in the NPU's memory beside the weights. "
                "Lower --max-num-batched-tokens, or choose a smaller model."
            ) from error
        return torch_npu.npu.max_memory_allocated() - before

    def quantizer(self, bits: int, role: Role, is_lm_head: bool) -> online.Quantizer | None:
        # A tied embedding is multiplied in float, so rounding it would gain nothing.
        return None if role is Role.TIED else lambda weight: online.quantized(weight, bits)

    def pack_weight(self, matrix: Matrix, usage: Usage) -> list[torch.Tensor]:
        return self._packer.pack(matrix, usage).as_tensors()

    def form_of(self, weight: list[torch.Tensor]) -> Hashable:
        return tuple(bool(each.numel()) for each in weight)

    def by_expert(self, weight: list[torch.Tensor], count: int) -> list[torch.Tensor]:
        return [each.view(count, -1) for each in weight if each.numel()]

    def graph_sizes(self, most_rows: int) -> list[int]:
        given = self._settings.npu_graph_sizes
        return buckets.default_sizes(most_rows) if given is None else given

    def replay_of(self, graph: Graph, capacity: int) -> AscendReplay:
        allocate = partial(torch.zeros, dtype=torch.uint8, device=self.torch_device)
        return AscendReplay(graph, capacity, self.chip, self._settings, allocate, self._kernels_for)

    def page_bytes(self, shape: Shape) -> int:
        return kv_cache.page_bytes(self.chip, shape)

    def page_alignment(self, shape: Shape) -> int:
        return kv_cache.page_alignment(shape)

    def page_tokens(self, shape: PageShape) -> int:
        return kv_cache.page_tokens(self.chip, shape)

    def holds_state(self, page: PageShape, state: StateShape) -> bool:
        return kv_cache.holds_state(page, state)

    @property
    def keeps_states_apart(self) -> bool:
        return self.chip.cache_format == NZ

    def allocate_cache(self, size: int, blocks: int, regions: Mapping[str, Region]) -> CachePool:
        return kv_cache.allocate_cache(self.chip, self.torch_device, size, blocks, regions)

    def why_no_sleep(self) -> str | None:
        if self.chip.always_nz:
            return f"the {self.chip.name} has its weights in NZ, whose memory cannot be given back"
        return "weight_nz_mode is not 0" if self._settings.weight_nz_mode else None

    def release(self, tensors: Iterable[torch.Tensor], folder: Path | None) -> Callable[[], None]:
        return sleep.release(tensors, keep=folder is not None)

    def read_tokens(
        self, cache: LayerCache, shape: PageShape, slots: torch.Tensor
    ) -> list[torch.Tensor]:
        return kv_transfer.read_tokens(self.chip, cache, shape, slots)

    def write_tokens(
        self,
        cache: LayerCache,
        shape: PageShape,
        slots: torch.Tensor,
        parts: Sequence[torch.Tensor],
    ) -> None:
        kv_transfer.write_tokens(self.chip, cache, shape, slots, parts)

    def transfer_buffer(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def mooncake_protocol(self, endpoints: str | None) -> str:
        if endpoints:
            index, visible = self.torch_device.index, _visible_cards()
            kv_transfer.name_endpoint(
                self.chip, endpoints, int(visible[index]) if visible else index
            )
        return "ascend"
