"""The Ascend NPU's `Device`, on torch_npu's stock operators."""

import os
from collections.abc import Callable
from functools import cached_property

import torch
import torch_npu

from vllm_piton.devices import VISIBLE_NPUS
from vllm_piton.devices.ascend import (
    affinity,
    buckets,
    hccl,
    installation,
)
from vllm_piton.devices.ascend.attention import causal_mask
from vllm_piton.devices.ascend.attention_tasks import AttentionLauncher, EagerLauncher
from vllm_piton.devices.ascend.chips import (
    DEFAULT_BLOCK_SIZE,
    SCRATCH_BYTES,
    Chip,
    chip_of,
    likely_chip,
)
from vllm_piton.devices.ascend.collectives import AscendCollectives
from vllm_piton.devices.ascend.copies import AscendCopies
from vllm_piton.devices.ascend.device_memory import AscendMemory, use_expandable_segments
from vllm_piton.devices.ascend.kernels import make_kernels
from vllm_piton.devices.ascend.kv_cache import AscendKVCache
from vllm_piton.devices.ascend.kv_transfer import AscendKVTransfer
from vllm_piton.devices.ascend.replay import AscendReplay, ReplayContext
from vllm_piton.devices.ascend.weights import AscendWeights, WeightPacker
from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import SINGLE_WORKER, LocalPlacement, Result
from vllm_piton.devices.ring import Ring
from vllm_piton.errors import StartupError
from vllm_piton.graph.ir import Graph
from vllm_piton.kv_cache.budget import format_bytes
from vllm_piton.ops import Kernels
from vllm_piton.scaling.trace import Trace
from vllm_piton.settings import CPU_SETTINGS, Settings


def _visible_npus() -> list[str]:
    return [npu_id.strip() for npu_id in os.environ.get(VISIBLE_NPUS, "").split(",") if npu_id]


def _device_index(placement: LocalPlacement) -> int:
    """Return the worker's device index among the NPUs that this process sees."""
    visible = _visible_npus()
    if placement.npu_id is None or not visible:
        return placement.local_rank if placement.npu_id is None else placement.npu_id
    if str(placement.npu_id) not in visible:
        raise StartupError(
            f"This worker was given NPU {placement.npu_id}, which {VISIBLE_NPUS} hides."
        )
    return visible.index(str(placement.npu_id))


class AscendDevice:
    """The `Device` for one Ascend NPU.

    It opens no NPU until `claim`, because a process that has opened one can neither fork nor change
    which NPUs it sees.
    """

    threads = 1
    saturating_tokens = 0
    drafting = None
    batch_invariant = False
    usable_before_claim = False
    default_block_size: int | None = DEFAULT_BLOCK_SIZE
    scratch_bytes = SCRATCH_BYTES
    torch_device: torch.device
    chip: Chip
    memory: AscendMemory
    copies: AscendCopies
    weights: AscendWeights
    kv_cache: AscendKVCache

    def __init__(self, settings: Settings, batch_invariant: bool = False) -> None:
        if batch_invariant:
            raise StartupError(
                "Ascend's stock operators are not batch invariant. Unset VLLM_BATCH_INVARIANT."
            )
        self._settings, self._host = settings, Host()
        self._cpus: list[int] = []

    @property
    def dtypes(self) -> list[torch.dtype]:
        return list(self._likely_chip.dtypes)

    @property
    def _likely_chip(self) -> Chip:
        return vars(self).get("chip") or likely_chip(self._host.npu_ids())

    @cached_property
    def kernels(self) -> Kernels:
        return self._kernels_for(EagerLauncher(self.copies))

    def _kernels_for(self, launcher: AttentionLauncher) -> Kernels:
        mc2 = hccl.algorithm_of(self.chip, self._settings)
        return make_kernels(self.chip, mc2, self._mask, self._ring, launcher)

    def describe(self) -> dict[str, str]:
        memory = self.memory.info()
        sharing = "" if memory.dedicated else ", shared with the host"
        return {
            "device": f"Ascend {self.chip.name} ({torch_npu.npu.get_device_name()})",
            "NPU": f"{self.torch_device.index} of {torch_npu.npu.device_count()} visible",
            "torch-npu": torch_npu.__version__,
            "CANN": torch_npu.utils.get_cann_version() or "unknown",
            "cores": f"{len(self._cpus)} from {self._cpus[0]} on" if self._cpus else "not bound",
            "memory": f"{format_bytes(memory.available)} available of {format_bytes(memory.total)}"
            + sharing,
        }

    def advice(self) -> list[str]:
        advice = self._settings.no_effect_notes(CPU_SETTINGS, "an NPU")
        if self._settings.enable_cpu_binding and not self._cpus:
            advice.append(
                "This worker is not bound to the cores near its NPU, which `npu-smi info` and "
                "sysfs do not show. Put npu-smi on the PATH, or set enable_cpu_binding to false."
            )
        if self._settings.weight_prefetch_config.enabled and not self.chip.has("npu_prefetch"):
            advice.append(f"weight_prefetch_config has no effect on the {self.chip.name}.")
        if self._settings.enable_matmul_allreduce and not self.chip.has("npu_mm_all_reduce_base"):
            advice.append(f"The {self.chip.name} has no fused GEMM and all-reduce.")
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            advice.append("TASK_QUEUE_ENABLE=2 rules out NPU graphs. Unset it.")
        if self.chip.always_nz:
            advice += self._settings.no_effect_notes(["weight_nz_mode"], f"the {self.chip.name}")
        return advice

    def check_local_ranks(self, num_ranks: int) -> None:
        """Accept any number. Only `claim` may count the NPUs."""

    def claim(self, placement: LocalPlacement = SINGLE_WORKER) -> None:
        index = _device_index(placement)
        self.torch_device = torch.device("npu", index)
        use_expandable_segments()
        try:
            if index >= (count := torch_npu.npu.device_count()):
                raise StartupError(
                    f"This worker needs NPU {index}, but {count} are visible, with {VISIBLE_NPUS} "
                    f"{os.environ.get(VISIBLE_NPUS, 'unset')}. Check that variable, and that "
                    "`npu-smi info` lists the NPUs for this user."
                )
            torch_npu.npu.set_device(self.torch_device)
            self.chip = chip_of(torch_npu.npu.get_soc_version())
        except RuntimeError as error:
            raise installation.open_error(error) from error
        # Without internal formats, a cast to NZ does nothing. Without JIT, only prebuilt kernels
        # run.
        torch_npu.npu.config.allow_internal_format = True
        torch_npu.npu.set_compile_mode(jit_compile=False)
        if self._settings.enable_cpu_binding:
            self._cpus = affinity.cpus_for(index, self._host, os.sched_getaffinity(0))
        if self._cpus:
            affinity.bind_process(self._cpus)
        self.copies = AscendCopies(self.torch_device)
        self._replay_context = ReplayContext(
            self.chip, self._settings, self.torch_device, self.copies, self._kernels_for
        )
        self._mask = causal_mask(self.torch_device)
        self._ring = Ring(hccl.SideSender())
        self.weights = AscendWeights(
            WeightPacker(self.chip, self.torch_device, self._settings.weight_nz_mode)
        )
        self.memory = AscendMemory(
            self.chip, self.torch_device, self._settings, self._host, placement.num_workers
        )
        self.kv_cache = AscendKVCache(self.chip, self.torch_device)

    def layouts(self) -> list[str]:
        return []

    def on_all_cores(self, work: Callable[[], Result]) -> Result:
        """Call `work`. No kernel competes for the host's cores, so torch keeps its threads."""
        return work()

    def run_encoder(self, work: Callable[[], Result]) -> Result:
        return work()

    def trace(self, work: Callable[[], object], num_cores: int) -> Trace:
        raise StartupError("--cores models a CPU. Leave it out, or set PITON_DEVICE=cpu.")

    def why_no_attention_lse(self) -> str | None:
        if self.chip.has_fused_attention:
            return None
        return f"the Ascend {self.chip.name}, whose attention gives no log-sum-exp"

    def graph_sizes(self, max_num_tokens: int) -> list[int]:
        sizes = self._settings.npu_graph_sizes
        return buckets.default_capture_sizes(max_num_tokens) if sizes is None else sizes

    def build_replay(self, graph: Graph, capacity: int) -> AscendReplay:
        return AscendReplay(graph, capacity, self._replay_context)

    @cached_property
    def kv_transfer(self) -> AscendKVTransfer:
        return AscendKVTransfer(self.chip, self.copies, self._physical_npu_id)

    def _physical_npu_id(self) -> int:
        index, visible = self.torch_device.index, _visible_npus()
        return int(visible[index]) if visible else index

    @property
    def collectives(self) -> AscendCollectives:
        return AscendCollectives(self._likely_chip, self._settings)
