"""The questions that fusions ask of a graph."""

from collections.abc import Iterable
from typing import Any

from vllm_piton.graph.ir import Graph, Node, View


def same_elements(first: View, second: View) -> bool:
    """Whether they differ in nothing but their buffers, offsets and dimensions of size 1."""

    def layout(view: View) -> list[Any]:
        return [
            view.dtype,
            *(each for each in zip(view.shape, view.strides, strict=True) if each[0] != 1),
        ]

    return layout(first) == layout(second)


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # Constants that a fusion has derived from others, so that all layers share them.
        self.derived: dict[tuple[View, ...], View | None] = {}

    def creator(self, view: Any, op: Any, only_for: Node | None = None) -> Node | None:
        """The node of `op` that made the view's buffer, provided that nothing changes it later."""
        if not isinstance(view, View) or view.buffer in self.graph.mutated:
            return None
        node = self.graph.creator.get(view.buffer)
        if not node or node.op is not op:
            return None
        alone = self.graph.readers[view.buffer] == [only_for]
        return (
            node
            if not only_for or (alone and view.buffer is not self.graph.output.buffer)
            else None
        )

    def can_wait(self, reads: Iterable[View], result: View, until: Node) -> bool:
        """Whether `result` may be computed from `reads` as late as in the place of `until`."""
        order = self.graph.order
        return not any(view.buffer in self.graph.mutated for view in reads) and all(
            order[reader] > order[until] for reader in self.graph.readers[result.buffer]
        )
