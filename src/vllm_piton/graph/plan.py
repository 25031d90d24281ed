"""Places all of a graph's temporaries in one arena."""

from collections.abc import Callable, Container

import torch

from vllm_piton.graph.ir import Buffer, Graph, View, resolve

_ALIGNMENT = 512


def buffer_lifetimes(graph: Graph) -> dict[Buffer, tuple[int, int]]:
    """The first and the last node to use each temporary."""
    uses = [
        (index, view)
        for index, node in enumerate(graph.nodes)
        for view in (*node.reads, *node.creates)
    ]
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for index, view in (*uses, (len(graph.nodes), graph.output)):
        if view.buffer.storage is None:
            lifetimes[view.buffer] = lifetimes.get(view.buffer, (index,))[0], index
    return lifetimes


def place(
    graph: Graph, capacity: int, only: Container[Buffer] | None = None
) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset, and the arena's size. Largest first, each in the lowest gap."""
    lifetimes = {
        each: span for each, span in buffer_lifetimes(graph).items() if not only or each in only
    }
    # One unit more than needed, or buffers of round sizes would start in the same cache sets.
    sizes = {
        each: (resolve(each.nbytes, capacity) // _ALIGNMENT + 1) * _ALIGNMENT for each in lifetimes
    }
    offsets: dict[Buffer, int] = {}
    alive_at: list[list[Buffer]] = [[] for _ in range(len(graph.nodes) + 1)]
    for buffer in sorted(sizes, key=lambda each: -sizes[each]):
        first, last = lifetimes[buffer]
        during = alive_at[first : last + 1]
        offset = 0
        for other in sorted({each for alive in during for each in alive}, key=offsets.__getitem__):
            if offset + sizes[buffer] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[buffer] = offset
        for alive in during:
            alive.append(buffer)
    return offsets, max((offsets[each] + sizes[each] for each in offsets), default=0)


class Plan:
    """A graph with memory for up to `capacity` rows. It keeps alive all that a replay touches."""

    def __init__(
        self,
        graph: Graph,
        capacity: int,
        allocate: Callable[[int], torch.Tensor],
        only: Container[Buffer] | None = None,
    ) -> None:
        """With `only`, the other temporaries are left to the device's allocator."""
        self.graph, self.capacity = graph, capacity
        self._offsets, size = place(graph, capacity, only)
        self.arena = allocate(size)

    def has_place(self, buffer: Buffer) -> bool:
        return buffer.storage is not None or buffer in self._offsets

    def tensor(self, view: View, rows: int) -> torch.Tensor:
        if view.buffer.storage is not None:
            return view.tensor(rows, view.buffer.storage)
        start = int(self.arena.storage_offset()) + self._offsets[view.buffer]
        return view.tensor(rows, self.arena.untyped_storage(), start)
