"""The CPU's `Device`: picks the instruction set, binds cores, and owns the native runtime."""

import os
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch

from vllm_piton.devices import openmp
from vllm_piton.devices.cpu import _native, binding, self_check
from vllm_piton.devices.cpu.collectives import CpuCollectives, collective_kernels
from vllm_piton.devices.cpu.copies import CpuCopies
from vllm_piton.devices.cpu.device_memory import CpuMemory
from vllm_piton.devices.cpu.drafting import CpuDrafting
from vllm_piton.devices.cpu.kernels import eager_kernels
from vllm_piton.devices.cpu.kv_cache import CpuKVCache
from vllm_piton.devices.cpu.kv_transfer import CpuKVTransfer
from vllm_piton.devices.cpu.layouts import advise_layout
from vllm_piton.devices.cpu.memory import return_large_blocks, reusing_large_blocks
from vllm_piton.devices.cpu.numa import NumaLayout, spread_threads
from vllm_piton.devices.cpu.rank_resources import RankResources
from vllm_piton.devices.cpu.replay import CpuReplay
from vllm_piton.devices.cpu.torch_threads import TorchThreads
from vllm_piton.devices.cpu.weight_files import CpuWeightFiles
from vllm_piton.devices.cpu.weights import CpuWeights
from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import SINGLE_WORKER, LocalPlacement, Result
from vllm_piton.errors import StartupError
from vllm_piton.graph.ir import Graph
from vllm_piton.graph.plan import Plan
from vllm_piton.kv_cache.budget import format_bytes
from vllm_piton.migration.translate import with_variable
from vllm_piton.ops import Kernels
from vllm_piton.scaling.trace import Call, Job, Trace
from vllm_piton.settings import NPU_SETTINGS, Settings

_REBUILD = (
    "To build every instruction set, run `make setup` in Piton's source folder, or "
    "`pip install --force-reinstall --no-deps .` there with PITON_INSTRUCTION_SETS unset."
)


def _instruction_set(requested: str) -> str:
    """Resolve the setting `cpu_instruction_set` against this CPU and this build."""
    usable, on_cpu = _native.instruction_sets(), _native.cpu_instruction_sets()
    if not usable:
        raise StartupError(
            f"Piton's kernels were built only for {', '.join(_native.built_instruction_sets())}, "
            f"and this CPU has {', '.join(on_cpu)}. {_REBUILD}"
        )
    if requested == "auto":
        return usable[0]
    if requested in usable:
        return requested
    choices = f"Leave it out, or set it to one of: {', '.join(usable)}."
    if requested not in on_cpu:
        raise StartupError(
            f"cpu_instruction_set is {requested!r}, which this CPU does not have. {choices}"
        )
    raise StartupError(
        f"cpu_instruction_set is {requested!r}, which Piton's kernels were not built for. "
        f"{choices} {_REBUILD}"
    )


class CpuDevice:
    """The `Device` that runs Piton's native kernels on the host's cores."""

    torch_device = torch.device("cpu")
    usable_before_claim = True
    default_block_size: int | None = None

    def __init__(self, settings: Settings, batch_invariant: bool = False) -> None:
        self._host, self._settings, self.batch_invariant = Host(), settings, batch_invariant
        self.instruction_set = _instruction_set(settings.cpu_instruction_set)
        self.threads = settings.cpu_threads or self._host.threads()
        # The portable kernels have no byte shuffle with which to decompress 12-bit weights.
        compression_helps = self.instruction_set != "portable"
        self.compresses_weights = (
            compression_helps if settings.compress_weights is None else settings.compress_weights
        )
        self._rank_resources: RankResources | None = None
        self.memory = CpuMemory(self._host, None, self.threads)
        self.collectives, self.copies = CpuCollectives(), CpuCopies()
        self._mismatch_notes: list[str] = []

    @property
    def scratch_bytes(self) -> int:
        """The workspaces: GEMM inputs up to K = 65,536, MoE, and each thread's partial results."""
        return (72 + 64 + 16 * self.threads) << 20

    @property
    def saturating_tokens(self) -> int:
        """With 104, a step on AVX-512 takes about 11 times a step of one. 384 is unmeasured."""
        return 384 if self.instruction_set == "amx" else 104

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @cached_property
    def runtime(self) -> _native.Runtime:
        """The native thread pool and kernels, started on first use."""
        return _native.Runtime(self.instruction_set, self.threads, self.memory.numa.native_nodes())

    @cached_property
    def _torch_threads(self) -> TorchThreads:
        # torch's results may depend on its threads, and OpenMP aborts if it cannot map a stack.
        is_serial = self.batch_invariant or self._host.address_space() or openmp.binds_threads()
        return TorchThreads(self.runtime, 1 if is_serial else self.threads)

    def on_all_cores(self, work: Callable[[], Result]) -> Result:
        return self._torch_threads.run(work)

    def run_encoder(self, work: Callable[[], Result]) -> Result:
        with reusing_large_blocks():
            return self.on_all_cores(work)

    def trace(self, work: Callable[[], object], num_cores: int) -> Trace:
        self.runtime.start_trace(num_cores)
        try:
            work()
        finally:
            calls = self.runtime.finish_trace()
        return [
            Call(
                x.kernel,
                x.serial_seconds,
                [Job(j.bytes, j.shares, np.array(j.seconds)) for j in x.jobs],
            )
            for x in calls
        ]

    def layouts(self) -> list[str]:
        return advise_layout(self._host)

    @cached_property
    def kernels(self) -> Kernels:
        return {
            **eager_kernels(self.runtime),
            **collective_kernels(self.runtime, self.collectives.links),
        }

    def describe(self) -> dict[str, str]:
        memory, quota = self.memory.info(), self._host.cpu_quota()
        limits = f"cores: {self._host.cores()}, quota: {f'{quota:g}' if quota else 'none'}"
        if nodes := self.memory.numa.nodes:
            limits += f", by NUMA node: {' + '.join(str(node.num_threads) for node in nodes)}"
        elif self._rank_resources:
            limits += f", NUMA nodes: {', '.join(map(str, self._rank_resources.nodes))}"
        return {
            "device": "cpu",
            "instruction set": self.instruction_set,
            "threads": f"{self.threads} ({limits})",
            "memory": f"{format_bytes(memory.available)} available of {format_bytes(memory.total)}",
        }

    def advice(self) -> list[str]:
        advice = self._settings.no_effect_notes(NPU_SETTINGS, "a CPU")
        if self._host.npu_ids() and not os.environ.get("PITON_DEVICE"):
            advice.append(
                "This host has Ascend NPUs, but Piton serves on the CPU, since there is no "
                "/dev/davinci* here. Load the driver, or pass the devices into the container."
            )
        if self._settings.cpu_reserved_cores and self._settings.cpu_bind != "auto":
            advice.append(f"{with_variable('cpu_reserved_cores')} has no effect beside cpu_bind.")
        if (self._settings.cpu_threads or 0) > self._host.threads():
            advice.append(
                f"cpu_threads is {self.threads}, but this process can keep only "
                f"{self._host.threads()} running. Leave the setting out."
            )
        advice += self._mismatch_notes
        best = _native.instruction_sets()[0]
        if self.instruction_set != best and not self._mismatch_notes:
            advice.append(f"This CPU has {best}. Leave cpu_instruction_set out to use it.")
        if not self._host.has_huge_pages():
            advice.append(
                "Transparent huge pages are off, which slows decoding. As root, write 'madvise' "
                "to /sys/kernel/mm/transparent_hugepage/enabled."
            )
        return advice

    def check_local_ranks(self, num_ranks: int) -> None:
        binding.check_num_ranks(self._settings, num_ranks)

    def claim(self, placement: LocalPlacement = SINGLE_WORKER) -> None:
        share = self._host.physical_cores()
        if placement.num_workers > 1:
            self._rank_resources = RankResources(self._host, placement)
            share = self._rank_resources.cores
        num_threads = binding.bind(self._host, self._settings, placement, share)
        self.threads = self._settings.cpu_threads or num_threads
        is_bound = self._settings.cpu_bind != "nobind"
        nodes = spread_threads(self._host.physical_cores(), self.threads) if is_bound else []
        self.memory = CpuMemory(self._host, self._rank_resources, self.threads, NumaLayout(nodes))
        # torch's threads would spin on the cores that the kernels need.
        torch.set_num_threads(1)
        return_large_blocks()
        plain = self_check.PLAIN_SETS.get(self.instruction_set)
        if plain and (kernel := self_check.first_mismatch(self.instruction_set)):
            self._mismatch_notes.append(
                f"On this CPU, Piton's {self.instruction_set} {kernel} differs from the plain one, "
                f"so Piton uses {plain} instead. Please report it, with the output of `lscpu`."
            )
            self.instruction_set = plain

    def why_no_attention_lse(self) -> str | None:
        return None

    def graph_sizes(self, max_num_tokens: int) -> list[int]:
        return []

    def build_replay(self, graph: Graph, capacity: int) -> CpuReplay:
        plan = Plan(graph, capacity, self.memory.allocate)
        return CpuReplay(plan, self.runtime, self.collectives.links, self.on_all_cores)

    @cached_property
    def weights(self) -> CpuWeights:
        label = self.instruction_set + ", compress_weights" * self.compresses_weights
        files = CpuWeightFiles(self.memory, label, self._settings.always_share_weights)
        return CpuWeights(self.runtime, self.compresses_weights, files, self.memory.numa)

    @property
    def drafting(self) -> CpuDrafting:
        return CpuDrafting(self.runtime, self.weights.allocate)

    @property
    def kv_cache(self) -> CpuKVCache:
        return CpuKVCache(self.memory.reserve)

    @cached_property
    def kv_transfer(self) -> CpuKVTransfer:
        return CpuKVTransfer(self.runtime)
