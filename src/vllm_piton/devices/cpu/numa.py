"""Spreads one server's threads and weights over NUMA nodes, so each thread reads its own node's.

Linux puts a page on the node of the thread that first writes it. That places the weights with no
system call, of the kind that containers forbid. csrc/weights/placement.h has the layout.
"""

import mmap
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor, uint8

from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.memory import HUGE_PAGE
from vllm_piton.devices.host import Core

# One thread writes to the pages of so many bytes at a time.
_TASK_BYTES = 32 << 20


class Node(NamedTuple):
    """A NUMA node, with the number of compute threads that run on it and their logical CPUs."""

    num_threads: int
    cpus: list[int]


def fits_one_node(cores: Sequence[Core], num_threads: int) -> bool:
    """Return whether one NUMA node has a core for each thread."""
    return num_threads <= max(Counter(core.node for core in cores).values())


def spread_threads(cores: Sequence[Core], num_threads: int) -> list[Node]:
    """Divide the threads among the nodes of `cores`, in proportion to their cores.

    Return no node if one could hold them all. Linux then chooses it, and servers can share weights.
    """
    if fits_one_node(cores, num_threads):
        return []
    counts = Counter(cores[i * len(cores) // num_threads].node for i in range(num_threads))
    return [
        Node(count, [cpu for core in cores if core.node == node for cpu in core.cpus])
        for node, count in sorted(counts.items())
    ]


def _write_to_pages(memory: Tensor, span: range) -> None:
    """Write a zero to each page that starts in `span` and lies wholly within `memory`."""
    first = span.start + -(memory.data_ptr() + span.start) % mmap.PAGESIZE
    end = min(span.stop, len(memory) - mmap.PAGESIZE + 1)
    memory.numpy()[first : max(end, 0) : mmap.PAGESIZE].fill(0)


class NumaLayout:
    """The `nodes` that a rank spans. With fewer than two there are none, and nothing is placed."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes) if len(nodes) > 1 else []
        # The number of matrices in each placed tensor, by its address.
        self._placed: dict[int, int] = {}

    def native_nodes(self) -> list[_native.Node]:
        """Return the nodes for the thread pool, which pins its threads to them."""
        return [_native.Node(node.num_threads, node.cpus) for node in self.nodes]

    def spans(self, size: int, num_matrices: int) -> Iterator[tuple[int, range]]:
        """Yield the runs of bytes of a packed stack, each with the index of its node."""
        by_half = _native.has_stripe_per_half(num_matrices, size // num_matrices, len(self.nodes))
        num_stripes = 2 * num_matrices if by_half else 1
        starts = [0, *accumulate(node.num_threads for node in self.nodes)]
        for begin, end in pairwise(size * i // num_stripes for i in range(num_stripes + 1)):
            bounds = (begin + (end - begin) * thread // starts[-1] for thread in starts)
            yield from enumerate(range(*pair) for pair in pairwise(bounds))

    def place(self, tensor: Tensor, num_matrices: int) -> None:
        """Give a new tensor of a packed stack its pages, on the nodes that will read them."""
        if not self.nodes or tensor.nbytes < HUGE_PAGE:
            return
        self._placed[tensor.data_ptr()] = num_matrices
        write = partial(_write_to_pages, tensor.flatten().view(uint8))
        tasks = [
            self._writers[index].submit(write, span[start : start + _TASK_BYTES])
            for index, span in self.spans(tensor.nbytes, num_matrices)
            for start in range(0, len(span), _TASK_BYTES)
        ]
        for task in tasks:
            task.result()

    def place_again(self, tensor: Tensor) -> None:
        """Repeat `place` for a tensor whose whole pages sleep mode has freed, if it was placed."""
        if num_matrices := self._placed.get(tensor.data_ptr()):
            self.place(tensor, num_matrices)

    @cached_property
    def _writers(self) -> list[ThreadPoolExecutor]:
        return [
            ThreadPoolExecutor(x.num_threads, "piton-numa", os.sched_setaffinity, (0, x.cpus))
            for x in self.nodes
        ]
