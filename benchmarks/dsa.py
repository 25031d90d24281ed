"""One decode step of the indexer and sparse attention, against the same attention to every key."""

from functools import partial

import torch

from benchmarks import mla
from benchmarks.machine import seconds
from benchmarks.mla import BLOCK, HEADS, LATENT, LAYERS, PLAIN, ROTARY
from vllm_piton.devices.cpu._native import Program
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.devices.cpu.kv_cache import view_blocks
from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache
from vllm_piton.settings import Settings

CONTEXT, INDEX_HEADS, INDEX_WIDTH, TOP_K = 16_000, 64, 128, 2048
# Dense attention is one kernel with its projections. Heads this narrow make them cost nothing.
NARROW = 1


def filled(device: CpuDevice, blocks: int, key: int, value: int) -> LayerKVCache:
    shape = KVBlockShape(BLOCK, 1, key, value, torch.bfloat16, True, is_dsa=True)
    cache = view_blocks(
        device.memory.allocate(blocks * device.kv_cache.page_size_bytes(shape)).view(blocks, -1),
        shape,
    )
    # Keys must differ, or the choice would be of ties.
    for view in cache.views:
        view.copy_(torch.randn(view.shape))
    return cache


class Workload:
    def __init__(self, requests: int) -> None:
        device, blocks = CpuDevice(Settings()), requests * CONTEXT // BLOCK
        self._requests = requests
        self.programs = {name: Program(device.runtime, requests) for name in ("sparse", "dense")}
        table = torch.randperm(blocks).int().view(requests, -1)
        starts = torch.arange(requests + 1).int()
        looks = starts[:-1], torch.full((requests,), CONTEXT).int(), table
        out, query, rotary, narrow_out, narrow = (
            torch.randn(requests, HEADS, width).bfloat16()
            for width in (LATENT, LATENT, ROTARY, NARROW, NARROW)
        )
        asking = (
            torch.randn(requests, INDEX_HEADS, INDEX_WIDTH).bfloat16(),
            torch.randn(requests, INDEX_HEADS).bfloat16(),
        )
        stack = torch.randn(HEADS, NARROW, LATENT).bfloat16()
        chosen = torch.empty(requests, TOP_K).int()
        stacks = [device.weights.pack(each.clone()) for each in (stack.mT, stack, stack)]
        scale = (PLAIN + ROTARY) ** -0.5
        self._held = [looks, out, query, rotary, narrow_out, narrow, asking, chosen, stacks]
        for _ in range(LAYERS):
            keys = filled(device, blocks, INDEX_WIDTH, 0)
            cache = filled(device, blocks, LATENT, ROTARY)
            sparse, dense = self.programs.values()
            sparse.indexer_topk(chosen, *asking, keys.keys, None, *looks, TOP_K)
            sparse.dsa_attention(
                out, None, query, rotary, *cache.dsa_args, *looks, chosen, 0, 0, 1, 1, scale, None
            )
            dense.mla_attention(
                narrow_out,
                None,
                narrow,
                rotary,
                *cache,
                starts,
                *looks[1:],
                *stacks,
                LATENT,
                scale,
                0,
                True,
            )
            self._held += keys, cache

    def seconds(self, name: str) -> float:
        """Of one layer."""
        calls = LAYERS * (2 if name == "sparse" else 1)
        return seconds(partial(self.programs[name].run, self._requests, 0, calls)) / LAYERS


def measure(rounds: int) -> dict:
    results = {}
    for requests in mla.BATCHES:
        work = Workload(requests)
        turns = [
            {name: work.seconds(name) for name in work.programs} for _ in range(1 + 3 * rounds)
        ]
        results[requests] = {name: [turn[name] for turn in turns[1:]] for name in work.programs}
    return results
