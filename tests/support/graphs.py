"""Small forward passes under graph mode, without vLLM."""

import torch

from tests.support.kernels import assert_same_bits, cpu, normal
from vllm_piton import ops
from vllm_piton.graph.replay import GraphedPass, Positions

CAPACITY = 100
WIDTH = 64
POSITIONS = 200


class Pass:
    """Captures `function(x, positions)` on fixed input buffers, as `graphed`."""

    def __init__(self, function, dtype=torch.float32, device=None):
        self.function, self.device = function, device or cpu()
        self.x = torch.ones(CAPACITY, WIDTH, dtype=dtype)
        self.positions = torch.zeros(CAPACITY, dtype=torch.int64)
        inputs, positions = [self.x, self.positions], Positions(self.positions, POSITIONS)
        with ops.use_kernels(self.device.kernels):
            self.graphed = GraphedPass(self.eager, inputs, CAPACITY, self.device, positions)

    def eager(self, num_tokens):
        """Run the function on the first `num_tokens` of the inputs, without the graph."""
        return self.function(self.x[:num_tokens], self.positions[:num_tokens])

    @property
    def names(self):
        """The operator name of each node in the graph."""
        return [node.name for node in self.graphed.replay.replay_nodes]

    @property
    def covered(self):
        """The token counts that can be replayed."""
        return [
            num_tokens for num_tokens in range(1, CAPACITY + 2) if self.graphed.covers(num_tokens)
        ]

    def assert_replay_equals_eager(self):
        """Compare the bits at every covered token count, on new inputs and a poisoned arena."""
        generator = torch.Generator()
        with ops.use_kernels(self.device.kernels):
            for num_tokens in self.covered:
                self.x.copy_(normal(generator, CAPACITY, WIDTH))
                self.positions.random_(POSITIONS, generator=generator)
                self.graphed.plan.arena.fill_(255)
                assert_same_bits(self.graphed(num_tokens), self.eager(num_tokens))
