"""Describes what a model's packed weights are made from, for the name of their cache entry.

The description is of the copies that the model's code has made, and not of the engine's flags. So
any flag, parallel layout or vLLM release that changes a weight changes the name, unlisted.
"""

from collections.abc import Sequence

from vllm_piton.plugin.config.canonical import canonical
from vllm_piton.plugin.config.quantization import (
    online_quant_bits,
    online_quant_method,
    quant_format_of,
)
from vllm_piton.plugin.loader.copy_tracker import CopyTracker
from vllm_piton.plugin.loader.load_hooks import LoadHooks
from vllm_piton.plugin.loader.pack_weights import PackJob
from vllm_piton.plugin.loader.weight_cache.cache import WeightSource
from vllm_piton.quant.file_versions import FileVersions


def weight_source(
    hooks: LoadHooks, jobs: Sequence[PackJob], tracker: CopyTracker, files: FileVersions
) -> WeightSource:
    """Return the source of the weights that `jobs` would pack."""
    model, format = hooks.model_config, quant_format_of(hooks.model_config)
    weights = [
        (job.usage, job.options, list(map(tracker.describe_shards, job.parameters))) for job in jobs
    ]
    matrices = [x for job in jobs for x in job.parameters]
    if bits := online_quant_bits(model):
        min_bytes = sum(x.numel() for x in matrices) * bits // 8
    else:
        # bfloat16 may take 12 bits.
        min_bytes = sum(map(tracker.packed_bytes, matrices)) * 3 // 4
    variant = [str(model.dtype).removeprefix("torch."), online_quant_method(model)]
    if (world_size := hooks.config.parallel_config.world_size) > 1:
        variant.append(f"rank {hooks.config.parallel_config.rank} of {world_size}")
    # Tensors from other files than safetensors are described by their values.
    reads_files = any(source.stored_at for source in tracker.sources.values())
    return WeightSource(
        files.files if reads_files else [],
        (type(format).__name__, canonical(format), weights),
        min_bytes,
        model.model,
        ", ".join(filter(None, variant)),
    )
