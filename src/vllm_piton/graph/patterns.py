"""Pattern matching on a graph, for the fusions."""

from collections.abc import Iterable
from typing import Any

from vllm_piton.graph.ir import Graph, Node, View


def same_elements(first: View, second: View) -> bool:
    """Return whether two views differ only in buffer, offset and dimensions of size 1."""

    def layout(view: View) -> list[Any]:
        return [
            view.dtype,
            *(dim for dim in zip(view.shape, view.strides, strict=True) if dim[0] != 1),
        ]

    return layout(first) == layout(second)


class Matcher:
    """Answers a fusion's questions about one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # Constants that a fusion has derived from others, so that all layers share them.
        self.derived: dict[tuple[View, ...], View | None] = {}

    def creator(self, view: Any, op: Any, only_for: Node | None = None) -> Node | None:
        """Return the node of `op` that created the view's buffer, if nothing mutates that buffer.

        With `only_for`, that node must also be the buffer's only reader.
        """
        if not isinstance(view, View) or view.buffer in self.graph.mutated:
            return None
        node = self.graph.creator.get(view.buffer)
        if not node or node.op is not op:
            return None
        is_only_reader = self.graph.readers[view.buffer] == [only_for]
        return (
            node
            if not only_for or (is_only_reader and view.buffer is not self.graph.output.buffer)
            else None
        )

    def can_wait(self, reads: Iterable[View], result: View, until: Node) -> bool:
        """Return whether computing `result` from `reads` may be delayed until the node `until`."""
        order = self.graph.order
        return not any(view.buffer in self.graph.mutated for view in reads) and all(
            order[reader] > order[until] for reader in self.graph.readers[result.buffer]
        )
