"""Measure tensor parallelism on one host, and the shared-memory all-reduce against gloo."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import distributed

from benchmarks.engines import MODELS, PITON, vllm_engine
from benchmarks.speed import WORKLOADS, new_samples, warm_up
from vllm_piton import ops
from vllm_piton.devices import open_device
from vllm_piton.devices.interface.device import LocalPlacement
from vllm_piton.settings import Settings

# The all-reduce sums one token's hidden state of SmolLM2-1.7B.
HIDDEN_SIZE, NUM_CALLS = 2048, 500


def _all_reduce_seconds(rank: int, store: Path, rounds: int) -> dict[str, list[float]]:
    """Time one all-reduce from Python, although a replay calls the shared-memory one natively."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    device, groups = open_device("cpu", Settings()), {}
    for backend in ("shared memory", "gloo"):
        groups[backend] = distributed.new_group()
    # The rank binds to its core only now, so that gloo's threads may use either core.
    device.claim(LocalPlacement(rank, 2))
    device.collectives.connect(groups["shared memory"])
    x = torch.zeros(1, HIDDEN_SIZE, dtype=torch.bfloat16)
    seconds = {backend: [] for backend in groups}
    with ops.use_kernels(device.kernels):
        for _ in range(1 + rounds):
            for backend, group in groups.items():
                distributed.barrier()
                start = time.perf_counter()
                for _ in range(NUM_CALLS):
                    ops.all_reduce(x, group.group_name)
                seconds[backend].append((time.perf_counter() - start) / NUM_CALLS)
    return {backend: times[1:] for backend, times in seconds.items()}


def measure(rounds: int) -> dict:
    """Return the rates and weight sizes of one and two TP ranks, and the all-reduce times."""
    figures = new_samples()
    with ExitStack() as stack:
        engines = {
            "one": stack.enter_context(vllm_engine(PITON, MODELS["1.7B"])),
            "two": stack.enter_context(
                vllm_engine(PITON, MODELS["1.7B"], options={"tensor_parallel_size": 2})
            ),
        }
        for name, engine in engines.items():
            warm_up(engine)
            figures["weights"][name] = engine.weight_bytes()
        for _ in range(2 * rounds):
            for kind in ("decode", "prefill"):
                for name, engine in engines.items():
                    figures[kind][name].append(engine.rate(WORKLOADS[kind]))
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, spawn) as pool:
        store = Path(folder, "store")
        rank_0, _ = pool.map(_all_reduce_seconds, (0, 1), [store] * 2, [3 * rounds] * 2)
    return figures | {"all-reduce": rank_0}
