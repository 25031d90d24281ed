"""The harness for graphs: captures a function, and compares its replays with the references."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.batch.staging_buffer import StagingBuffer, StagingGroup
from vllm_piton.graph.capture import MAX_TRACE_TOKENS
from vllm_piton.graph.replay import GraphedPass
from vllm_piton.selftest.calls import Call
from vllm_piton.selftest.compare import Bench, Outcome, Pair

# The tokens of each step that a check replays.
NUM_TOKENS = 8


class Inputs:
    """A graph's inputs: activations `x` [num_tokens, hidden_size], and vectors of integers."""

    def __init__(self, bench: Bench, hidden_size: int, *buffers: StagingBuffer) -> None:
        self._bench, self._buffers = bench, buffers
        self._staging = StagingGroup(buffers, bench.device.copies) if buffers else None
        self.x = bench.both(bench.normal(MAX_TRACE_TOKENS, hidden_size))
        self.vectors = [
            Pair(x.tensor, torch.zeros(x.tensor.shape, dtype=x.tensor.dtype)) for x in buffers
        ]

    def fill(self, *values: Sequence[int]) -> None:
        """Draw a new `x`, and write `values` to the start of each vector, with no wait."""
        x = self.x.for_reference.copy_(self._bench.normal(*self.x.for_reference.shape))
        self.x.on_device.copy_(*self._bench.device.copies.upload(x))
        for buffer, (_, reference), written in zip(
            self._buffers, self.vectors, values, strict=True
        ):
            buffer.write(written)
            reference[: len(written)] = torch.tensor(written)
        if self._staging:
            self._staging.upload()


class GraphTrial:
    """The graph of `forward(x[:num_tokens], *args)`, whose `args` are each a `Pair`.

    `idle(num_tokens)` returns the values of the input vectors for that many dummy tokens. The
    expected result is `reference`, or else `forward`, on the operators' references.
    """

    def __init__(
        self,
        bench: Bench,
        forward: Callable[..., Tensor],
        inputs: Inputs,
        args: Sequence[Pair] = (),
        idle: Callable[[int], Sequence[Sequence[int]]] = lambda num_tokens: (),
        reference: Callable[..., Tensor] | None = None,
        num_tokens: int = NUM_TOKENS,
    ) -> None:
        self._bench, self._inputs, self._args = bench, inputs, args
        self._reference, self._num_tokens = reference or forward, num_tokens
        self._results: list[Pair] = []
        device, on_device = bench.device, [arg.on_device for arg in args]

        def pad(count: int) -> None:
            inputs.fill(*idle(count))

        with self._launching("capturing the graph"):
            self._graphed = graphed = GraphedPass(
                lambda count: forward(inputs.x.on_device[:count], *on_device),
                [pair.on_device for pair in (inputs.x, *inputs.vectors)],
                MAX_TRACE_TOKENS,
                device,
                idle=pad,
            )
            sizes = [num_tokens] if device.graph_sizes(num_tokens) else []
            graphed.specialize(sizes, pad)
        if graphed.why_eager or graphed.buckets != sizes:
            raise RuntimeError(f"No graph was captured: {graphed.why_eager or 'capture failed'}")
        self._node_names = list(dict.fromkeys(node.name for node in graphed.replay.replay_nodes))

    def run(self, steps: Sequence[Sequence[Sequence[int]]] = ((),) * 3) -> None:
        """Run the first step node by node, and replay the others with no wait between them.

        Each step has the values of the input vectors.
        """
        nodes = ", ".join(name.rpartition("::")[2] for name in self._node_names)
        with torch.no_grad(), self._bench.calling(f"a graph of {nodes}, node by node") as call:
            self._step(call, steps[0], specialized=False)
        with self._launching("the graph, replayed") as call:
            for values in steps[1:]:
                self._step(call, values, specialized=True)

    def outcome(self, bound: float = 0.0) -> Outcome:
        """Compare all steps. The remark names the operators that the device has fused."""
        names = (name.partition("::") for name in self._node_names)
        fused = [name for space, _, name in names if space == "piton" and name not in vars(ops)]
        remark = f"as {', '.join(fused)}" if fused else ""
        return self._bench.compare(self._results, bound)._replace(remark=remark)

    def _step(self, call: Call, values: Sequence[Sequence[int]], specialized: bool) -> None:
        self._inputs.fill(*values)
        result = self._graphed(self._num_tokens, specialized).clone()
        x = self._inputs.x.for_reference[: self._num_tokens]
        with ops.use_kernels({}):
            expected = self._reference(x, *(arg.for_reference for arg in self._args))
        call.references = *call.references, expected
        self._results.append(Pair(result, expected))

    @contextmanager
    def _launching(self, title: str) -> Iterator[Call]:
        """Like `Bench.calling`, but with no recording, so that capture is as in a server."""
        self._bench.calls.append(call := Call(title))
        with torch.no_grad(), ops.use_kernels(self._bench.device.kernels):
            yield call
        self._bench.synchronize()
        call.is_done = True
