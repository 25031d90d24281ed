"""Holds passes over other row counts against the recorded one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from vllm_piton.graph.ir import (
    Buffer,
    Node,
    NotReplayableError,
    View,
    device_of,
    leaves,
    map_leaves,
    resolve,
)
from vllm_piton.graph.trace import CallMode, run_idle, tensors_in

aten = torch.ops.aten


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return empty.set_(storage, 0, (storage.nbytes(),), (1,))


class Checker(CallMode):
    """Raises unless a pass over `rows` rows makes the recorded calls on the same memory.

    Without `compute`, results are left uninitialised, so that any row count is quick.
    """

    def __init__(self, rows: int, nodes: Sequence[Node], compute: bool) -> None:
        super().__init__(rows)
        self._nodes: Iterator[Node] = iter(nodes)
        self._compute = compute
        self._mutated = {view.buffer for node in nodes for view in node.mutates}

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        node = next(self._nodes, None)
        if not node or node.op is not op:
            raise self._differs(op.name())
        self._expect((node.args, node.kwargs), (args, kwargs), op.name())

        if self._compute:
            result = run_idle(op, args, kwargs)
        else:
            given = dict(zip(node.reads, tensors_in((args, kwargs)), strict=True))
            result = map_leaves(self._blank_maker(given, kwargs.get("device")), node.result)
        for view, tensor in zip(leaves(node.result), leaves(result), strict=False):
            if view in node.creates:
                self.temporaries[tensor.untyped_storage()] = view.buffer
        self._expect(node.result, result, op.name())
        return result

    def finish(self, output: View, tensor: torch.Tensor) -> None:
        if node := next(self._nodes, None):
            raise self._differs(node.name)
        self._expect(output, tensor, "its result")

    def _blank_maker(
        self, given: dict[View, torch.Tensor], device: torch.device | None
    ) -> Callable[[Any], Any]:
        def blank(leaf: Any) -> Any:
            if not isinstance(leaf, View):
                return leaf
            if leaf in given:
                return given[leaf]
            if folded := leaf.buffer.storage:
                return leaf.tensor(self.rows, _bytes(folded).clone().untyped_storage())
            storage = leaf.buffer.new_storage(self.rows, device or device_of(given.values()))
            return leaf.tensor(self.rows, storage)

        return blank

    def _expect(self, recorded: Any, seen: Any, where: str) -> None:
        recorded, seen = list(leaves(recorded)), list(leaves(seen))
        if len(recorded) != len(seen) or not all(map(self._matches, recorded, seen)):
            raise self._differs(where)

    def _matches(self, recorded: Any, seen: Any) -> bool:
        if isinstance(seen, torch.Tensor):
            return isinstance(recorded, View) and self._is_view(recorded, seen)
        # As text, so that NaN equals itself.
        return repr(resolve(recorded, self.rows)) == repr(seen)

    def _is_view(self, recorded: View, seen: torch.Tensor) -> bool:
        held = self._holds(recorded.buffer, seen.untyped_storage())
        return held and recorded.describes(seen, self.rows)

    def _holds(self, buffer: Buffer, storage: torch.UntypedStorage) -> bool:
        if buffer.storage is None or storage in self.temporaries:
            return self.temporaries.get(storage) is buffer
        # A small tensor that each pass makes anew from Python's numbers is a constant too.
        return storage is buffer.storage or (
            storage in self.literals
            and buffer not in self._mutated
            and storage.nbytes() <= 2**16
            and torch.equal(_bytes(storage), _bytes(buffer.storage))
        )

    def _differs(self, where: str) -> NotReplayableError:
        return NotReplayableError(f"takes another path for {self.rows} rows, at {where}")


class OneRowChecker(Checker):
    """Compares only shapes: torch leaves out copies for one row that it makes for several."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        super().__init__(1, [node for node in nodes if node.op is not aten.clone.default], True)
        self._flat = False

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Piton's own operators take each head alone, however rows and heads are grouped.
        self._flat = op.namespace == "piton"
        return op(*args, **kwargs) if op is aten.clone.default else super().call(op, args, kwargs)

    def _is_view(self, recorded: View, seen: torch.Tensor) -> bool:
        shape = torch.Size(resolve(size, 1) for size in recorded.shape)
        return shape.numel() == seen.numel() if self._flat else shape == seen.shape
