"""What tensor parallelism costs on one host, and what shared memory saves."""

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

# One token of SmolLM2-1.7B.
WIDTH, CALLS = 2048, 500


def _all_reduce_seconds(rank: int, store: Path, rounds: int) -> dict[str, list[float]]:
    """Both ways are called from Python, which a replay does not need for shared memory."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    device, groups = open_device("cpu", Settings()), {}
    for way in ("shared memory", "gloo"):
        groups[way] = distributed.new_group()
    # Only now, so that gloo's threads may use either core.
    device.claim(LocalPlacement(rank, 2))
    device.collectives.connect(groups["shared memory"])
    x, seconds = torch.zeros(1, WIDTH, dtype=torch.bfloat16), {way: [] for way in groups}
    with ops.use_kernels(device.kernels):
        for _ in range(1 + rounds):
            for way, group in groups.items():
                distributed.barrier()
                start = time.perf_counter()
                for _ in range(CALLS):
                    ops.all_reduce(x, group.group_name)
                seconds[way].append((time.perf_counter() - start) / CALLS)
    return {way: own[1:] for way, own in seconds.items()}


def measure(rounds: int) -> dict:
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
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, spawning) as pool:
        store = Path(folder, "store")
        first, _ = pool.map(_all_reduce_seconds, (0, 1), [store] * 2, [3 * rounds] * 2)
    return figures | {"all-reduce": first}
