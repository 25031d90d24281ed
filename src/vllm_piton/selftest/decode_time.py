"""Times a dense model's decode step, against the time that reading its weights takes."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from vllm_piton.kv_cache.budget import format_bytes
from vllm_piton.plugin.tools.selftest_engine import decode_seconds
from vllm_piton.selftest import checkpoints
from vllm_piton.selftest.compare import Bench
from vllm_piton.selftest.target import Target

# The model is as large as the device reads in this time, so that memory bounds its step.
_READ_SECONDS = 0.005
_MIN_BYTES, _MAX_BYTES = 16 << 20, 4 << 30
_PROBE_BYTES, _ROW_SIZE = 64 << 20, 4096
_NUM_ROUNDS, _READS_PER_ROUND, _NUM_STEPS = 3, 4, 16


def read_bandwidth(bench: Bench, num_bytes: int) -> float:
    """Return the bytes a second at which the device sums a float32 buffer of this size."""
    device = bench.device
    rows = torch.ones(num_bytes // (4 * _ROW_SIZE), _ROW_SIZE, device=device.torch_device)
    parts, seconds = rows.chunk(device.threads), []

    def read(part: torch.Tensor) -> list[torch.Tensor]:
        return [part.sum(1) for _ in range(_READS_PER_ROUND)]

    # A device that computes on the host's threads keeps torch to one of them.
    with ThreadPoolExecutor(len(parts)) as pool:
        for _ in range(_NUM_ROUNDS):
            bench.synchronize()
            start = time.perf_counter()
            sums = list(pool.map(read, parts)) if len(parts) > 1 else [read(rows)]
            bench.synchronize()
            seconds.append(time.perf_counter() - start)
    if not all((part[-1].cpu() == _ROW_SIZE).all() for part in sums):
        raise RuntimeError("torch.sum gives wrong results, so its time says nothing.")
    return _READS_PER_ROUND * rows.nbytes / min(seconds)


def weight_bytes(config: Any, dtype: torch.dtype) -> int:
    """Return the bytes of the matrices that a dense GQA model's decode step reads."""
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    num_rows = config.num_hidden_layers * (heads + 3 * config.intermediate_size) + config.vocab_size
    return num_rows * config.hidden_size * dtype.itemsize


def decode_step(bench: Bench, target: Target) -> str:
    """Return the step's time for one request, its bytes, and their share of the bandwidth."""
    limit = min(_MAX_BYTES, bench.device.memory.info().available // 4)
    size = min(int(_READ_SECONDS * read_bandwidth(bench, _PROBE_BYTES)), limit)
    config = checkpoints.dense_of_size(max(size, _MIN_BYTES))
    num_bytes = weight_bytes(config, bench.dtype)
    # On as many bytes as the model has, so that a cache helps both alike.
    bandwidth = read_bandwidth(bench, num_bytes)
    # Compressed weights would have fewer bytes than are counted.
    settings = target.with_settings(compress_weights=False).additional_config
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        target.unbind()
        seconds = decode_seconds(folder, bench.dtype, settings, _NUM_STEPS)
    return (
        f"{seconds * 1e3:.2f} ms for {format_bytes(num_bytes)} of weights, which is "
        f"{num_bytes / seconds / bandwidth:.0%} of the measured {bandwidth / 1e9:.1f} GB/s"
    )
