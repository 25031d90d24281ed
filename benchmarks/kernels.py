"""Piton's matrix multiply against the machine's limits, measured in turns.

The weights have SmolLM2-1.7B's shapes, and together are far larger than any cache. The calls are
replayed, as in a served step.
"""

import argparse
import statistics
from collections.abc import Callable

import torch

from benchmarks.machine import Machine, processor, seconds
from vllm_piton.devices.cpu._native import Program
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.settings import Settings

# (out_features, in_features) of one layer's projections.
SHAPES = [(6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)]
LAYERS = 12
ROWS = 512


class Workload:
    def __init__(self, settings: Settings) -> None:
        self.device = CpuDevice(settings)
        matrices = [(torch.randn(shape) * 0.05).bfloat16() for shape in SHAPES]
        self.layers = [
            [self.device.weights.pack(matrix.clone()) for matrix in matrices] for _ in range(LAYERS)
        ]
        self.weight_count = sum(columns * depth for columns, depth in SHAPES)

        self._program = Program(self.device.runtime, ROWS)
        self._tensors = [
            (torch.zeros(ROWS, columns).bfloat16(), torch.randn(ROWS, depth).bfloat16())
            for columns, depth in SHAPES
        ]
        for layer in self.layers:
            for (out, x), weight in zip(self._tensors, layer, strict=True):
                self._program.linear(out, x, weight, None, out.shape[1], out.dtype)

    def seconds_per_layer(self, rows: int, layers: int) -> float:
        return seconds(lambda: self._program.run(rows, 0, layers * len(SHAPES))) / layers

    def multiply_rate(self) -> float:
        return 2 * ROWS * self.weight_count / self.seconds_per_layer(ROWS, layers=2)

    def read_rate(self) -> float:
        """Counts two bytes a weight, however they are stored."""
        return 2 * self.weight_count / self.seconds_per_layer(1, LAYERS)


def compare(
    name: str, unit: str, ours: Callable[[], float], limit: Callable[[], float], rounds: int
) -> None:
    ours()
    pairs = [(ours(), limit()) for _ in range(rounds)]
    low, middle, high = statistics.quantiles(own / best for own, best in pairs)
    own, best = (statistics.median(each) / 1e9 for each in zip(*pairs, strict=True))
    share = f"{middle:.0%} ({low:.0%} to {high:.0%})"
    print(f"| {name} | {own:.1f} {unit} | {best:.1f} {unit} | {share} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds

    torch.manual_seed(0)
    plain, compressed = (Workload(Settings(compress_weights=each)) for each in (False, True))
    plain.device.claim()
    machine = Machine(plain.device.threads)
    print(f"{processor()}, {plain.device.threads} threads, {plain.device.instruction_set}")
    print(f"{2 * LAYERS * plain.weight_count / 1e9:.2f} GB of weights, {rounds} rounds\n")
    print("| Work | Piton | Limit | Share of the limit (quartiles) |\n|---|---|---|---|")
    for storage, work in (("16-bit", plain), ("12-bit", compressed)):
        compare(
            f"512 rows, {storage}", "GFLOP/s", work.multiply_rate, machine.multiply_rate, rounds
        )
        compare(f"1 row, {storage}", "GB/s", work.read_rate, machine.read_rate, rounds)


if __name__ == "__main__":
    main()
