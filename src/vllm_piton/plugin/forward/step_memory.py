"""Profiles a model, to find the memory that its largest step needs."""

from functools import partial

import torch

from vllm_piton import ops
from vllm_piton.devices.interface.device import Device
from vllm_piton.kv_cache.budget import StepMemory
from vllm_piton.parallel.modes import StepMode
from vllm_piton.plugin.attention.context_parallel import ring_attention_bytes
from vllm_piton.plugin.forward.forward import buffer_limits_of, graph_sizes
from vllm_piton.plugin.forward.model_call import is_pooling
from vllm_piton.plugin.forward.rank_model import RankModel
from vllm_piton.plugin.layers.moe import EPMetadata
from vllm_piton.plugin.layers.step_context import step_context

# Beside the lm_head's result, the sampler and custom logits processors hold this many copies of it.
_LOGITS_COPIES = 4


@torch.no_grad()
def step_memory(model: RankModel, device: Device) -> StepMemory:
    """Run the model's largest step in each mode, and return its memory. It runs alone."""
    config, _, parallel, call = model
    max_num_tokens = parallel.modes[-1].max_num_tokens
    zeros = torch.zeros(max_num_tokens, dtype=torch.int64, device=device.torch_device)
    padding, output_bytes = zeros - 1, {}

    def run(mode: StepMode, num_units: int) -> None:
        num_tokens = num_units * mode.token_multiple
        with step_context(config, None, EPMetadata(padding[:num_tokens, None], mode.all_to_all)):
            output = call(zeros[:num_tokens], zeros[:num_tokens])
        output_bytes[mode] = output.nbytes * mode.max_num_tokens // num_tokens

    def peak(mode: StepMode, num_tokens: int) -> int:
        num_units = -(-min(num_tokens, mode.max_num_tokens) // mode.token_multiple)
        with ops.use_kernels(ops.with_dummy_collectives(device.kernels)):
            profiled = device.memory.measure_peak_bytes(partial(run, mode), num_units)
        if not mode.all_to_all:
            return profiled
        if parallel.num_tokens_may_differ:
            num_units = mode.max_num_tokens // mode.token_multiple
        received = partial(device.collectives.all_to_all_bytes, num_tokens=num_units)
        return profiled + max(map(received, parallel.moe_shapes))

    peaks = [peak(mode, max_num_tokens) for mode in parallel.modes]
    sizes = [] if config.model_config.enforce_eager else graph_sizes(config, device, parallel)
    pooled = max(peak(mode, max(sizes)) for mode in parallel.modes) if sizes else 0
    vocab_size = 0 if is_pooling(config) else config.model_config.get_vocab_size()
    logits = call.max_num_logits * vocab_size * 4
    kept = logits + _buffer_bytes(model, device)
    if not parallel.ranks.is_last_stage:
        # The outputs that are on their way to the next PP stage.
        kept += parallel.ranks.layout.pp_size * max(output_bytes.values())
    if device.memory.plans_activations:
        # The C library may not reuse what an eager pass has freed, as a device's allocator does.
        return StepMemory(kept + sum(peaks), pooled, max(peaks) + _LOGITS_COPIES * logits)
    return StepMemory(
        kept + sum(output_bytes.values()), pooled, max(*peaks, _LOGITS_COPIES * logits)
    )


def _buffer_bytes(model: RankModel, device: Device) -> int:
    config, parallel = model.config, model.parallel
    model_config = config.model_config
    # RoPE's cosines and sines for every position, apart and joined. MLA's head size covers those,
    # and one head's expanded keys and values too.
    table_width = model_config.get_head_size() * (1 if model_config.use_mla else 4)
    total = model_config.max_model_len * table_width * 4 * len(parallel.modes)
    if (received := model.call.input_hidden_states) is not None:
        total += received.nbytes
    if parallel.context_parallel.has_ring:
        limits = buffer_limits_of(config, device, parallel)
        total += ring_attention_bytes(config, device, parallel.context_parallel, limits)
    return total
