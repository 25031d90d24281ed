"""Aux hidden states: the outputs of the target model's inner layers that a drafter reads.

EAGLE-3, DFlash, DSpark and `extract_hidden_states` use them. They are consumed inside the target
model's graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.interfaces import get_eagle_decoder, supports_eagle3
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

from vllm_piton.errors import StartupError
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.attention.kv_cache import max_seq_len
from vllm_piton.plugin.config.spec_methods import (
    BlockDrafter,
    DraftKind,
    block_drafter_of,
    draft_kind_of,
    drafter_max_len,
)
from vllm_piton.plugin.forward.model_call import AuxHiddenStates

# Writes a block drafter's KV cache from the aux hidden states and their positions.
_WriteKV = Callable[[Tensor, Tensor], None]


def setup_aux_hidden_states(
    config: VllmConfig, ranks: Ranks, target: Any, drafter: Any
) -> AuxHiddenStates:
    """Make the target model return aux hidden states, and choose what consumes them.

    `drafter` is None on a PP stage that does not run it. Raises StartupError if the target model
    cannot give the hidden states that the drafter needs.
    """
    spec_config, kind = config.speculative_config, draft_kind_of(config)
    if not spec_config or not spec_config.uses_aux_hidden_states:
        return AuxHiddenStates()
    decoder = get_eagle_decoder(target)
    num_layers = config.model_config.get_total_num_hidden_layers()
    is_supported: bool = supports_eagle3(target)
    uses_pp = ranks.layout.pp_size > 1
    if not (is_supported and decoder) or (
        uses_pp and not decoder.supports_aux_hidden_states_over_pp
    ):
        raise StartupError(
            f"vLLM's code for this model does not give {spec_config.method} its aux hidden states"
            f"{' across PP stages' * uses_pp}. Pass --model-impl transformers."
        )
    layers = get_eagle3_aux_layers_from_config(spec_config) or (2, num_layers // 2, num_layers - 3)
    if len(set(layers)) < len(layers) or not 0 <= min(layers) <= max(layers) <= num_layers:
        raise StartupError(
            f"{spec_config.method} reads the aux hidden states after {list(layers)} layers, but "
            f"those must differ, and this model has {num_layers}. Check that the drafter was made "
            "for it."
        )
    target.set_aux_hidden_state_layers(tuple(layers))
    names = decoder.aux_hidden_state_slot_keys()
    if kind is DraftKind.EXTRACTION:
        return AuxHiddenStates(*names, lambda aux, _: aux)
    if drafter is None:
        return AuxHiddenStates(*names)
    if block_drafter_of(config) is BlockDrafter.DEEPSEEK_V4_DSPARK:
        write = partial(drafter.write_context_kv, target)
        return AuxHiddenStates(*names, _within_drafter_context(config, drafter, write))
    if drafter.model.fc.input_size != len(layers) * config.model_config.get_hidden_size():
        raise StartupError(
            f"The drafter takes aux hidden states of size {drafter.model.fc.input_size}, but this "
            f"model gives {len(layers)} of size {config.model_config.get_hidden_size()}. Check "
            "that the drafter was made for this model."
        )
    if kind is DraftKind.FROM_HIDDEN_STATES:
        return AuxHiddenStates(*names, lambda aux, _: drafter.combine_hidden_states(aux))
    write = partial(_write_context_kv, drafter)
    return AuxHiddenStates(*names, _within_drafter_context(config, drafter, write))


def _within_drafter_context(config: VllmConfig, drafter: Any, write: _WriteKV) -> _WriteKV:
    """Give `write` no position beyond the drafter's RoPE table. Nothing reads the KV from there."""
    if (max_len := drafter_max_len(config)) == config.model_config.max_model_len:
        return write
    # The CPU's graphs cannot clamp integers, but can look up rows of 32-bit words.
    clamped = torch.arange(max_seq_len(config)).clamp(max=max_len - 1)
    table = clamped.view(torch.int32).view(-1, 2).to(drafter.model.norm.weight.device)

    def write_clamped(aux: Tensor, positions: Tensor) -> None:
        write(aux, torch.embedding(table, positions).view(torch.int64)[:, 0])

    return write_clamped


def _write_context_kv(drafter: Any, aux: Tensor, positions: Tensor) -> None:
    """Write each layer's KV cache of a DFlash or DSpark drafter, from the same aux hidden states.

    `aux` is `[num_tokens, num_aux_layers * hidden_size]`.
    """
    context = drafter.model.hidden_norm(drafter.combine_hidden_states(aux))
    metadata: Any = get_forward_context().attn_metadata
    for attn in (layer.self_attn for layer in drafter.model.layers):
        qkv = attn.qkv_proj(context)[0].split([attn.q_size, attn.kv_size, attn.kv_size], dim=1)
        key, value = (x.unflatten(1, (-1, attn.head_dim)) for x in qkv[1:])
        key = attn.k_norm(key)
        _, key = attn.rotary_emb(positions, key, key)
        # The memory profiling step runs before the KV cache is allocated.
        if attn.attn.impl.cache:
            value = value if attn.v_scale is None else value * attn.v_scale
            attn.attn.impl.write_kv(metadata[attn.attn.layer_name], key, value)
