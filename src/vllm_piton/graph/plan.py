"""The memory plan: places all of a graph's temporaries in one arena."""

from collections.abc import Callable, Container

import torch

from vllm_piton.graph.ir import Buffer, Graph, View, resolve

_ALIGNMENT = 512


def buffer_lifetimes(graph: Graph) -> dict[Buffer, tuple[int, int]]:
    """Return the indices of the first and the last node that use each temporary."""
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
    """Return each temporary's byte offset in the arena, and the arena's size.

    Buffers are sized for `capacity` tokens, and placed largest first, each in the lowest gap.
    """
    lifetimes = {
        temporary: lifetime
        for temporary, lifetime in buffer_lifetimes(graph).items()
        if not only or temporary in only
    }
    # Add one alignment unit, or buffers of round sizes would start in the same CPU cache sets.
    sizes = {
        temporary: (resolve(temporary.nbytes, capacity) // _ALIGNMENT + 1) * _ALIGNMENT
        for temporary in lifetimes
    }
    offsets: dict[Buffer, int] = {}
    alive_at: list[list[Buffer]] = [[] for _ in range(len(graph.nodes) + 1)]
    for buffer in sorted(sizes, key=lambda temporary: -sizes[temporary]):
        first, last = lifetimes[buffer]
        during = alive_at[first : last + 1]
        offset = 0
        for other in sorted(
            {temporary for alive in during for temporary in alive}, key=offsets.__getitem__
        ):
            if offset + sizes[buffer] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[buffer] = offset
        for alive in during:
            alive.append(buffer)
    return offsets, max((offsets[temporary] + sizes[temporary] for temporary in offsets), default=0)


class Plan:
    """A graph with memory for up to `capacity` tokens. It keeps alive all that a replay touches."""

    def __init__(
        self,
        graph: Graph,
        capacity: int,
        allocate: Callable[[int], torch.Tensor],
        only: Container[Buffer] | None = None,
    ) -> None:
        """Allocate the arena. Temporaries outside `only`, if given, are left to the allocator."""
        self.graph, self.capacity = graph, capacity
        self._offsets, size = place(graph, capacity, only)
        self.arena = allocate(size)

    def has_place(self, buffer: Buffer) -> bool:
        """Return whether the buffer has a fixed address, in its own storage or in the arena."""
        return buffer.storage is not None or buffer in self._offsets

    def tensor(self, view: View, num_tokens: int) -> torch.Tensor:
        """Return the tensor that `view` stands for in a step of `num_tokens`, without a copy."""
        if view.buffer.storage is not None:
            return view.tensor(num_tokens, view.buffer.storage)
        start = int(self.arena.storage_offset()) + self._offsets[view.buffer]
        return view.tensor(num_tokens, self.arena.untyped_storage(), start)
