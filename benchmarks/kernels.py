"""Measures the CPU GEMM against the machine's peak FLOP rate and memory bandwidth.

The weights have SmolLM2-1.7B's shapes, and together are far larger than any CPU cache. The calls
are replayed, as in a served step. Piton and the machine's limit are measured alternately.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.machine import Machine, processor, seconds
from vllm_piton.devices.cpu._native import Program
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.devices.interface.weights import WeightUsage
from vllm_piton.quant.matrix import QuantizedMatrix
from vllm_piton.settings import Settings

# (out_features, in_features) of one layer's projections.
SHAPES = [(6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)]
LAYERS = 12
PREFILL_TOKENS = 512
# The bits of a weight, and the inputs that share a scale.
MINIFLOATS = {"FP8": (8, 128), "MXFP8": (8, 32), "MXFP4": (4, 32), "NVFP4": (4, 16)}


def random_minifloats(shape: tuple[int, int], bits: int, group_size: int) -> QuantizedMatrix:
    codes = torch.randint(16, shape, dtype=torch.uint8)
    qweight = codes if bits == 4 else (torch.randn(shape) * 64).to(torch.float8_e4m3fn)
    scales = torch.randint(-12, -8, (shape[0], shape[1] // group_size)).float().exp2()
    has_byte_scales = group_size <= 32
    channel_scales = torch.ones(shape[0], 1) if has_byte_scales else None
    return QuantizedMatrix(qweight, scales, bits, group_size, channel_scales=channel_scales)


class Workload:
    """The linear layers of LAYERS decoder layers, recorded as one native program."""

    def __init__(self, settings: Settings, minifloat: tuple[int, int] | None = None) -> None:
        """`minifloat` is a value of MINIFLOATS. Without it, the weights are in bfloat16."""
        self.device = CpuDevice(settings)
        pack = partial(self.device.weights.pack, usage=WeightUsage(torch.bfloat16))
        self.weight_count = sum(n * k for n, k in SHAPES)
        if minifloat:
            quantized = [random_minifloats(shape, *minifloat) for shape in SHAPES]
            # As many bytes in all as in bfloat16.
            count = LAYERS * 16 // minifloat[0]
            self.layers = [[pack(matrix) for matrix in quantized] for _ in range(count)]
            self.layer_bytes = sum(x.nbytes for weight in self.layers[0] for x in weight.tensors())
        else:
            matrices = [(torch.randn(shape) * 0.05).bfloat16() for shape in SHAPES]
            self.layers = [[pack(matrix.clone()) for matrix in matrices] for _ in range(LAYERS)]
            self.layer_bytes = 2 * self.weight_count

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
        """Return the bytes/s of a one-token decode, with bfloat16 counted as two bytes."""
        return self.layer_bytes / self.seconds_per_layer(1, len(self.layers))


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
    formats = ["16-bit", "12-bit", *MINIFLOATS]
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    rounds = (args := parser.parse_args()).rounds

    torch.manual_seed(0)
    (device := CpuDevice(Settings())).claim()
    machine = Machine(device.threads)
    print(f"{processor()}, {device.threads} threads, {device.instruction_set}, {rounds} rounds\n")
    print("| Work | Piton | Limit | Share of the limit (quartiles) |\n|---|---|---|---|")
    for storage in args.formats:
        work = Workload(Settings(compress_weights=storage == "12-bit"), MINIFLOATS.get(storage))
        compare(
            f"512 rows, {storage}", "GFLOP/s", work.multiply_rate, machine.multiply_rate, rounds
        )
        compare(f"1 row, {storage}", "GB/s", work.read_rate, machine.read_rate, rounds)


if __name__ == "__main__":
    main()
