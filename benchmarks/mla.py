"""The latent decode kernel at DeepSeek V3's sizes, against the machine's multiply rate."""

import statistics

import torch

from benchmarks.machine import Machine, seconds
from vllm_piton.devices.cpu._native import Program
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.devices.cpu.kv_cache import view_blocks
from vllm_piton.kv_cache.spec import KVBlockShape
from vllm_piton.settings import Settings

HEADS, LATENT, ROTARY, PLAIN, VALUE = 128, 512, 64, 128, 128
CONTEXT, BLOCK = 4096, 64
# Enough that no layer's cache or weights are still in a CPU cache when their turn comes.
LAYERS = 12
BATCHES = (1, 8)


class Workload:
    def __init__(self, requests: int) -> None:
        device = CpuDevice(Settings())
        shape = KVBlockShape(BLOCK, 1, LATENT, ROTARY, torch.bfloat16, True)
        self._requests, self._program = requests, Program(device.runtime, requests)
        table = torch.randperm(requests * CONTEXT // BLOCK).int().view(requests, -1)
        batch = torch.arange(requests + 1).int(), torch.full((requests,), CONTEXT).int(), table
        queries = [
            torch.randn(requests, HEADS, width).bfloat16() for width in (VALUE, PLAIN, ROTARY)
        ]
        keys, values = (
            torch.randn(HEADS, width, LATENT).bfloat16() / 20 for width in (PLAIN, VALUE)
        )
        self._held = []
        for _ in range(LAYERS):
            pages = device.memory.allocate(
                table.numel() * device.kv_cache.page_size_bytes(shape)
            ).view(table.numel(), -1)
            cache = view_blocks(pages, shape)
            for view in cache.views:
                view.copy_(torch.randn(view.shape[1:]))
            weights = [
                device.weights.pack(each.clone()) for each in (keys.transpose(1, 2), keys, values)
            ]
            arguments = *queries, *cache, *batch, *weights, LATENT, (PLAIN + ROTARY) ** -0.5, 0
            self._program.mla_attention(arguments[0], None, *arguments[1:], True)
            self._held.append(arguments)

    def rate(self) -> float:
        """Operations a second, with the projections into and out of the latent space."""
        per_head = CONTEXT * (2 * LATENT + ROTARY) + LATENT * (PLAIN + VALUE)
        took = seconds(lambda: self._program.run(self._requests, 0, LAYERS))
        return 2 * LAYERS * self._requests * HEADS * per_head / took


def measure(machine: Machine, rounds: int) -> dict:
    results = {}
    for requests in BATCHES:
        work = Workload(requests)
        work.rate()
        results[requests] = [(work.rate(), machine.multiply_rate()) for _ in range(5 * rounds)]
    return results


def table(results: dict) -> str:
    lines = [
        "| Requests | Piton | Multiply rate | Share (quartiles) |",
        "| --- | --- | --- | --- |",
    ]
    for requests, pairs in results.items():
        low, middle, high = statistics.quantiles(own / limit for own, limit in pairs)
        own, limit = (statistics.median(each) / 1e9 for each in zip(*pairs, strict=True))
        share = f"**{middle:.0%}** ({low:.0%} to {high:.0%})"
        lines.append(f"| {requests} | {own:.0f} GFLOP/s | {limit:.0f} GFLOP/s | {share} |")
    return "\n".join(lines)
