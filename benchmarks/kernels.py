"""Measures the CPU GEMM against the machine's peak FLOP rate and memory bandwidth.

The weights have SmolLM2-1.7B's shapes, and together are far larger than any CPU cache. The calls
are replayed, as in a served step. Piton and the machine's limit are measured alternately.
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
PREFILL_TOKENS = 512


class Workload:
    """The linear layers of LAYERS decoder layers, recorded as one native program."""

    def __init__(self, settings: Settings) -> None:
        self.device = CpuDevice(settings)
        matrices = [(torch.randn(shape) * 0.05).bfloat16() for shape in SHAPES]
        self.layers = [
            [self.device.weights.pack(matrix.clone()) for matrix in matrices] for _ in range(LAYERS)
        ]
        self.weight_count = sum(n * k for n, k in SHAPES)

        self._program = Program(self.device.runtime, PREFILL_TOKENS)
        self._tensors = [
            (torch.zeros(PREFILL_TOKENS, n).bfloat16(), torch.randn(PREFILL_TOKENS, k).bfloat16())
            for n, k in SHAPES
        ]
        for layer in self.layers:
            for (out, x), weight in zip(self._tensors, layer, strict=True):
                self._program.linear(out, x, weight, None, out.shape[1], out.dtype)

    def seconds_per_layer(self, num_tokens: int, layers: int) -> float:
        """Run the first `layers` layers on `num_tokens`, and return the mean time of one."""
        return seconds(lambda: self._program.run(num_tokens, 0, layers * len(SHAPES))) / layers

    def multiply_rate(self) -> float:
        """Return the FLOP/s of a prefill of PREFILL_TOKENS."""
        return (
            2
            * PREFILL_TOKENS
            * self.weight_count
            / self.seconds_per_layer(PREFILL_TOKENS, layers=2)
        )

    def read_rate(self) -> float:
        """Return the bytes/s of a one-token decode, at two bytes a weight however it is stored."""
        return 2 * self.weight_count / self.seconds_per_layer(1, LAYERS)


def compare(
    name: str, unit: str, ours: Callable[[], float], limit: Callable[[], float], rounds: int
) -> None:
    """Print a table row with the medians of `ours` and `limit`, and their ratio's quartiles."""
    ours()
    pairs = [(ours(), limit()) for _ in range(rounds)]
    low, middle, high = statistics.quantiles(rate / peak for rate, peak in pairs)
    rate, peak = (statistics.median(rates) / 1e9 for rates in zip(*pairs, strict=True))
    share = f"{middle:.0%} ({low:.0%} to {high:.0%})"
    print(f"| {name} | {rate:.1f} {unit} | {peak:.1f} {unit} | {share} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds

    torch.manual_seed(0)
    plain, compressed = (
        Workload(Settings(compress_weights=compress)) for compress in (False, True)
    )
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
