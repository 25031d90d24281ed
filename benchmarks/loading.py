"""Measure how long quantized checkpoints take to load, on one core and on all."""

import gc
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from benchmarks import random_checkpoints
from benchmarks.engines import BUILD_DIR, THREADS
from benchmarks.in_process import in_child, start_worker
from benchmarks.many_cores import LLAMA_8B
from vllm_piton.devices.cpu.memory import map_bytes

# Twelve of Llama-3.1-8B's layers, with next to no float embedding.
CONFIG = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=12, **LLAMA_8B)


def _back_free_memory(size: int) -> None:
    """Write to free memory, for which a virtual machine's host may take seconds a GB at first."""
    map_bytes(size)[::4096] = 1


def time_loads(format: str, rounds: int) -> dict[str, list[float]]:
    """Return the seconds for a billion weights in each round, on "one" thread and on "all"."""
    from vllm.config import set_current_vllm_config

    with TemporaryDirectory(dir=BUILD_DIR) as folder:
        billions = random_checkpoints.write(CONFIG, format, Path(folder)) / 1e9
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        options = {"enforce_eager": True, "max_model_len": 256, "kv_cache_memory_bytes": 1 << 26}
        engines = {
            name: start_worker(folder, threads, **options)
            for name, threads in (("one", 1), ("all", THREADS))
        }
        seconds: dict[str, list[float]] = {name: [] for name in engines}
        for _ in range(rounds):
            for name, (_, worker) in engines.items():
                # The layers register themselves there, and would be taken for duplicates.
                worker.compilation_config.static_forward_context.clear()
                # Freeing a model is not loading, so the last one is held until after the timing.
                replaced = worker.models
                gc.collect()
                _back_free_memory(2 * size)
                start = time.perf_counter()
                with set_current_vllm_config(worker.vllm_config):
                    worker.load_model()
                seconds[name].append((time.perf_counter() - start) / billions)
                del replaced
    return seconds


def measure(rounds: int) -> dict:
    """Return `time_loads` for each format."""
    return {name: in_child(time_loads, name, rounds) for name in random_checkpoints.FORMATS}
