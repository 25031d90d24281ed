"""Validates a captured graph against forward passes over other token counts."""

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
    """Raises unless a pass over `num_tokens` makes the recorded calls on the same memory.

    Without `compute`, results are left uninitialized, so that even a large token count is quick.
    """

    def __init__(self, num_tokens: int, nodes: Sequence[Node], compute: bool) -> None:
        super().__init__(num_tokens)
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
            arguments = dict(zip(node.reads, tensors_in((args, kwargs)), strict=True))
            result = map_leaves(self._blank_maker(arguments, kwargs.get("device")), node.result)
        for view, tensor in zip(leaves(node.result), leaves(result), strict=False):
            if view in node.creates:
                self.temporaries[tensor.untyped_storage()] = view.buffer
        self._expect(node.result, result, op.name())
        return result

    def finish(self, output: View, tensor: torch.Tensor) -> None:
        """Raise unless the model made all the graph's calls, and returned `tensor` as `output`."""
        if node := next(self._nodes, None):
            raise self._differs(node.name)
        self._expect(output, tensor, "its result")

    def _blank_maker(
        self, arguments: dict[View, torch.Tensor], device: torch.device | None
    ) -> Callable[[Any], Any]:
        """Return a function that turns a recorded result into a tensor without computing it."""

        def blank(leaf: Any) -> Any:
            if not isinstance(leaf, View):
                return leaf
            if leaf in arguments:
                return arguments[leaf]
            if folded := leaf.buffer.storage:
                return leaf.tensor(self.num_tokens, _bytes(folded).clone().untyped_storage())
            storage = leaf.buffer.new_storage(
                self.num_tokens, device or device_of(arguments.values())
            )
            return leaf.tensor(self.num_tokens, storage)

        return blank

    def _expect(self, recorded: Any, actual: Any, where: str) -> None:
        recorded, actual = list(leaves(recorded)), list(leaves(actual))
        if len(recorded) != len(actual) or not all(map(self._matches, recorded, actual)):
            raise self._differs(where)

    def _matches(self, recorded: Any, actual: Any) -> bool:
        if isinstance(actual, torch.Tensor):
            return isinstance(recorded, View) and self._is_view(recorded, actual)
        # Compare as text, so that NaN equals itself.
        return repr(resolve(recorded, self.num_tokens)) == repr(actual)

    def _is_view(self, recorded: View, actual: torch.Tensor) -> bool:
        same_buffer = self._is_storage_of(recorded.buffer, actual.untyped_storage())
        return same_buffer and recorded.describes(actual, self.num_tokens)

    def _is_storage_of(self, buffer: Buffer, storage: torch.UntypedStorage) -> bool:
        if buffer.storage is None or storage in self.temporaries:
            return self.temporaries.get(storage) is buffer
        # A small tensor that every pass rebuilds from Python numbers is a constant too.
        return storage is buffer.storage or (
            storage in self.literals
            and buffer not in self._mutated
            and storage.nbytes() <= 2**16
            and torch.equal(_bytes(storage), _bytes(buffer.storage))
        )

    def _differs(self, where: str) -> NotReplayableError:
        return NotReplayableError(f"takes another path for {self.num_tokens} tokens, at {where}")


class OneTokenChecker(Checker):
    """Checks that a graph also holds for a step of one token, comparing shapes only.

    torch skips some copies for one token that it makes for more.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        super().__init__(1, [node for node in nodes if node.op is not aten.clone.default], True)
        self._compare_numel = False

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Piton's operators treat each head separately, however tokens and heads are grouped.
        self._compare_numel = op.namespace == "piton"
        return op(*args, **kwargs) if op is aten.clone.default else super().call(op, args, kwargs)

    def _is_view(self, recorded: View, actual: torch.Tensor) -> bool:
        shape = torch.Size(resolve(size, 1) for size in recorded.shape)
        return shape.numel() == actual.numel() if self._compare_numel else shape == actual.shape
