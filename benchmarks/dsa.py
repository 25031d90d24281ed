"""Measures one DSA decode step on the CPU (indexer and sparse attention), against dense MLA."""

from functools import partial

import torch

from benchmarks import mla
from benchmarks.machine import seconds
from benchmarks.mla import BLOCK_SIZE, KV_LORA_RANK, LAYERS, NOPE_DIM, NUM_HEADS, ROPE_DIM
from vllm_piton.devices.cpu._native import Program
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.devices.cpu.kv_cache import view_blocks
from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache
from vllm_piton.settings import Settings

CONTEXT, INDEX_HEADS, INDEX_HEAD_DIM, TOP_K = 16_000, 64, 128, 2048
# Dense MLA includes its projections. With heads this narrow they cost next to nothing.
NARROW = 1


def random_kv_cache(
    device: CpuDevice, num_blocks: int, head_size: int, head_size_v: int
) -> LayerKVCache:
    """Return a DSA KV cache of `num_blocks` that holds random values."""
    shape = KVBlockShape(BLOCK_SIZE, 1, head_size, head_size_v, torch.bfloat16, True, is_dsa=True)
    kv_cache = view_blocks(
        device.memory.allocate(num_blocks * device.kv_cache.page_size_bytes(shape)).view(
            num_blocks, -1
        ),
        shape,
    )
    # Keys must differ, or the indexer's top-k would only break ties.
    for view in kv_cache.views:
        view.copy_(torch.randn(view.shape))
    return kv_cache


class Workload:
    """A decode step of `num_reqs` requests, as one native program each for DSA and dense MLA."""

    def __init__(self, num_reqs: int) -> None:
        device, num_blocks = CpuDevice(Settings()), num_reqs * CONTEXT // BLOCK_SIZE
        self._num_reqs = num_reqs
        self.programs = {name: Program(device.runtime, num_reqs) for name in ("sparse", "dense")}
        block_table = torch.randperm(num_blocks).int().view(num_reqs, -1)
        query_start_loc = torch.arange(num_reqs + 1).int()
        contexts = query_start_loc[:-1], torch.full((num_reqs,), CONTEXT).int(), block_table
        out, query, query_rope, narrow_out, narrow = (
            torch.randn(num_reqs, NUM_HEADS, width).bfloat16()
            for width in (KV_LORA_RANK, KV_LORA_RANK, ROPE_DIM, NARROW, NARROW)
        )
        indexer_inputs = (
            torch.randn(num_reqs, INDEX_HEADS, INDEX_HEAD_DIM).bfloat16(),
            torch.randn(num_reqs, INDEX_HEADS).bfloat16(),
        )
        stack = torch.randn(NUM_HEADS, NARROW, KV_LORA_RANK).bfloat16()
        topk_indices = torch.empty(num_reqs, TOP_K).int()
        stacks = [device.weights.pack(matrix.clone()) for matrix in (stack.mT, stack, stack)]
        scale = (NOPE_DIM + ROPE_DIM) ** -0.5
        self._keep_alive = [
            contexts,
            out,
            query,
            query_rope,
            narrow_out,
            narrow,
            indexer_inputs,
            topk_indices,
            stacks,
        ]
        for _ in range(LAYERS):
            indexer_cache = random_kv_cache(device, num_blocks, INDEX_HEAD_DIM, 0)
            kv_cache = random_kv_cache(device, num_blocks, KV_LORA_RANK, ROPE_DIM)
            sparse, dense = self.programs.values()
            sparse.indexer_topk(
                topk_indices, *indexer_inputs, indexer_cache.keys, None, *contexts, TOP_K
            )
            sparse.dsa_attention(
                out,
                None,
                query,
                query_rope,
                *kv_cache.dsa_args,
                *contexts,
                topk_indices,
                0,
                0,
                1,
                1,
                scale,
                None,
            )
            dense.mla_attention(
                narrow_out,
                None,
                narrow,
                query_rope,
                *kv_cache,
                query_start_loc,
                *contexts[1:],
                *stacks,
                KV_LORA_RANK,
                scale,
                0,
                True,
            )
            self._keep_alive += indexer_cache, kv_cache

    def seconds(self, name: str) -> float:
        """Return the time that one layer takes in the program `name`."""
        calls = LAYERS * (2 if name == "sparse" else 1)
        return seconds(partial(self.programs[name].run, self._num_reqs, 0, calls)) / LAYERS


def measure(rounds: int) -> dict:
    """Return each program's times for one layer, by batch size. The first round is a warm-up."""
    results = {}
    for num_reqs in mla.BATCHES:
        work = Workload(num_reqs)
        timings = [
            {name: work.seconds(name) for name in work.programs} for _ in range(1 + 3 * rounds)
        ]
        results[num_reqs] = {
            name: [timing[name] for timing in timings[1:]] for name in work.programs
        }
    return results
