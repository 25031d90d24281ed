"""Measures the CPU's MLA decode kernel at DeepSeek V3's sizes, against the peak FLOP rate."""

import statistics

import torch

from benchmarks.machine import Machine, seconds
from vllm_piton.devices.cpu._native import Program
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.devices.cpu.kv_cache import view_blocks
from vllm_piton.kv_cache.spec import KVBlockShape
from vllm_piton.settings import Settings

NUM_HEADS, KV_LORA_RANK, ROPE_DIM, NOPE_DIM, V_HEAD_DIM = 128, 512, 64, 128, 128
CONTEXT, BLOCK_SIZE = 4096, 64
# Enough layers that each one's KV cache and weights have left the CPU caches by its turn.
LAYERS = 12
BATCHES = (1, 8)


class Workload:
    """One MLA decode step of `num_reqs` requests over LAYERS layers, as a native program."""

    def __init__(self, num_reqs: int) -> None:
        device = CpuDevice(Settings())
        shape = KVBlockShape(BLOCK_SIZE, 1, KV_LORA_RANK, ROPE_DIM, torch.bfloat16, True)
        self._num_reqs, self._program = num_reqs, Program(device.runtime, num_reqs)
        block_table = torch.randperm(num_reqs * CONTEXT // BLOCK_SIZE).int().view(num_reqs, -1)
        batch = (
            torch.arange(num_reqs + 1).int(),
            torch.full((num_reqs,), CONTEXT).int(),
            block_table,
        )
        queries = [
            torch.randn(num_reqs, NUM_HEADS, size).bfloat16()
            for size in (V_HEAD_DIM, NOPE_DIM, ROPE_DIM)
        ]
        keys, values = (
            torch.randn(NUM_HEADS, size, KV_LORA_RANK).bfloat16() / 20
            for size in (NOPE_DIM, V_HEAD_DIM)
        )
        self._keep_alive = []
        for _ in range(LAYERS):
            blocks = device.memory.allocate(
                block_table.numel() * device.kv_cache.page_size_bytes(shape)
            ).view(block_table.numel(), -1)
            kv_cache = view_blocks(blocks, shape)
            for view in kv_cache.views:
                view.copy_(torch.randn(view.shape[1:]))
            weights = [
                device.weights.pack(stack.clone()) for stack in (keys.transpose(1, 2), keys, values)
            ]
            arguments = (
                *queries,
                *kv_cache,
                *batch,
                *weights,
                KV_LORA_RANK,
                (NOPE_DIM + ROPE_DIM) ** -0.5,
                0,
            )
            self._program.mla_attention(arguments[0], None, *arguments[1:], True)
            self._keep_alive.append(arguments)

    def rate(self) -> float:
        """Return the FLOP/s, counting the projections into and out of the latent space."""
        per_head = CONTEXT * (2 * KV_LORA_RANK + ROPE_DIM) + KV_LORA_RANK * (NOPE_DIM + V_HEAD_DIM)
        elapsed = seconds(lambda: self._program.run(self._num_reqs, 0, LAYERS))
        return 2 * LAYERS * self._num_reqs * NUM_HEADS * per_head / elapsed


def measure(machine: Machine, rounds: int) -> dict:
    """Return pairs of Piton's and the machine's FLOP/s, by batch size."""
    results = {}
    for num_reqs in BATCHES:
        work = Workload(num_reqs)
        work.rate()
        results[num_reqs] = [(work.rate(), machine.multiply_rate()) for _ in range(5 * rounds)]
    return results


def table(results: dict) -> str:
    """Format the results of `measure` as a Markdown table."""
    lines = [
        "| Requests | Piton | Multiply rate | Share (quartiles) |",
        "| --- | --- | --- | --- |",
    ]
    for num_reqs, pairs in results.items():
        low, middle, high = statistics.quantiles(rate / limit for rate, limit in pairs)
        rate, limit = (statistics.median(rates) / 1e9 for rates in zip(*pairs, strict=True))
        share = f"**{middle:.0%}** ({low:.0%} to {high:.0%})"
        lines.append(f"| {num_reqs} | {rate:.0f} GFLOP/s | {limit:.0f} GFLOP/s | {share} |")
    return "\n".join(lines)
