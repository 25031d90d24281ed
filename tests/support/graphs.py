"""Small forward passes under graph mode, without vLLM."""

import torch

from tests.support.kernels import assert_same_bits, cpu, normal
from vllm_piton import ops
from vllm_piton.graph.replay import GraphedPass, Positions

CAPACITY = 100
WIDTH = 64
POSITIONS = 200


class Pass:
    """`function(x, positions)` on fixed inputs, with its captured form."""

    def __init__(self, function, dtype=torch.float32, device=None):
        self.function, self.device = function, device or cpu()
        self.x = torch.ones(CAPACITY, WIDTH, dtype=dtype)
        self.positions = torch.zeros(CAPACITY, dtype=torch.int64)
        inputs, positions = [self.x, self.positions], Positions(self.positions, POSITIONS)
        with ops.use_kernels(self.device.kernels):
            self.graphed = GraphedPass(self.eager, inputs, CAPACITY, self.device, positions)

    def eager(self, rows):
        return self.function(self.x[:rows], self.positions[:rows])

    @property
    def names(self):
        return [stage.name for stage in self.graphed.replay.replay_nodes]

    @property
    def covered(self):
        return [rows for rows in range(1, CAPACITY + 2) if self.graphed.covers(rows)]

    def assert_replay_equals_eager(self):
        """At every row count that it replays, on new inputs and a poisoned arena."""
        generator = torch.Generator()
        with ops.use_kernels(self.device.kernels):
            for rows in self.covered:
                self.x.copy_(normal(generator, CAPACITY, WIDTH))
                self.positions.random_(POSITIONS, generator=generator)
                self.graphed.plan.arena.fill_(255)
                assert_same_bits(self.graphed(rows), self.eager(rows))
