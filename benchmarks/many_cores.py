"""Compute steps on 96 cores, for a few layers of large models at their published sizes.

DeepSeek V3 takes 16 GB of disk and 22 GB of memory.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from benchmarks import random_checkpoints
from benchmarks.engines import BUILD_DIR, THREADS
from benchmarks.in_process import in_child, start_worker
from vllm_piton.scaling import report
from vllm_piton.scaling.model import Machine
from vllm_piton.scaling.trace import HOST

NUM_CORES = 96
# The requests, the query length and the context of each step.
SHAPES = (1, 2048, 2048), *((n, 1, context) for n in (1, 32) for context in (1000, 32_000))
# The longest task is looked for in the kernels that take more than this share of a step.
_MIN_KERNEL_SHARE = 0.02

_FOUR_LAYERS = {"num_hidden_layers": 4, "max_position_embeddings": 32_768}
LLAMA_8B = {"intermediate_size": 14_336, "num_key_value_heads": 8}
# Each model's config and the format that it is published in. Other sizes are transformers' own.
MODELS = {
    "Llama-3.1-8B": (
        transformers.LlamaConfig(vocab_size=128_256, **LLAMA_8B, **_FOUR_LAYERS),
        None,
    ),
    "Qwen3-30B-A3B": (transformers.Qwen3MoeConfig(head_dim=128, **_FOUR_LAYERS), None),
    "Qwen3-Next": (transformers.Qwen3NextConfig(**_FOUR_LAYERS), None),
    "DeepSeek V3": (
        transformers.DeepseekV3Config(
            first_k_dense_replace=1, **_FOUR_LAYERS | {"num_hidden_layers": 2}
        ),
        "FP8",
    ),
}


def compute_steps(folder: str, rounds: int) -> dict:
    """Return each step's figures, with the "report" that `piton explain --cores` would print."""
    from vllm_piton.plugin.tools.synthetic_steps import StepShape, StepTimer

    # The largest batch goes round this KV cache, which is still far larger than the CPU's caches.
    sizes = {"max_num_seqs": 32, "max_num_batched_tokens": 2048, "kv_cache_memory_bytes": 1 << 30}
    _llm, worker = start_worker(folder, THREADS, **sizes)
    figures = {}
    for shape in (StepShape(*x) for x in SHAPES):
        timer = StepTimer(worker, shape)
        # The first trace takes the page faults of the scratch space.
        timer.trace(NUM_CORES)
        step = timer.computed(Machine.with_cores(NUM_CORES), rounds)
        large = {
            name: x.longest_task_share
            for name, x in step.kernels.items()
            if x.computed > _MIN_KERNEL_SHARE * step.computed
        }
        limit = step.one_core / NUM_CORES if shape.query_len > 1 else step.limit
        figures[shape.title] = {
            "computed": step.computed,
            "efficiency": limit / step.computed,
            "without the host": limit / (step.computed - step.kernels[HOST].computed),
            "longest task": max(large.values()),
            "its kernel": max(large, key=large.__getitem__),
            "report": list(report.details(shape.title, step)),
        }
    return figures


def measure(rounds: int) -> dict:
    """Return the figures of each step, for each of `MODELS`."""
    figures = {}
    for name, (config, format) in MODELS.items():
        with TemporaryDirectory(dir=BUILD_DIR) as folder:
            in_child(random_checkpoints.write, config, format, Path(folder))
            figures[name] = in_child(compute_steps, folder, rounds)
    return figures
