"""What a drafter takes from the target's inner layers. It runs within the target's plan."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.interfaces import get_eagle_decoder, supports_eagle3
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

from vllm_piton.errors import StartupError
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.config.spec_methods import DraftKind, draft_kind_of
from vllm_piton.plugin.forward.model_call import AuxHiddenStates


def setup_aux_hidden_states(
    config: VllmConfig, ranks: Ranks, target: Any, drafter: Any
) -> AuxHiddenStates:
    given, kind = config.speculative_config, draft_kind_of(config)
    if not given or not given.uses_aux_hidden_states:
        return AuxHiddenStates()
    decoder = get_eagle_decoder(target)
    count = config.model_config.get_total_num_hidden_layers()
    gives_states: bool = supports_eagle3(target)
    in_stages = ranks.layout.pp_size > 1
    if not (gives_states and decoder) or (
        in_stages and not decoder.supports_aux_hidden_states_over_pp
    ):
        raise StartupError(
            f"vLLM's code for this model does not give {given.method} its inner states"
            f"{' across stages' * in_stages}. Pass --model-impl transformers."
        )
    layers = get_eagle3_aux_layers_from_config(given) or (2, count // 2, count - 3)
    if len(set(layers)) < len(layers) or not 0 <= min(layers) <= max(layers) <= count:
        raise StartupError(
            f"{given.method} reads the states after {list(layers)} layers, but they must differ, "
            f"and this model has {count}. Check that the drafter was made for it."
        )
    target.set_aux_hidden_state_layers(tuple(layers))
    names = decoder.aux_hidden_state_slot_keys()
    if kind is DraftKind.EXTRACTION:
        return AuxHiddenStates(*names, lambda states, _: states)
    if drafter is None:
        return AuxHiddenStates(*names)
    if drafter.model.fc.input_size != len(layers) * config.model_config.get_hidden_size():
        raise StartupError(
            f"The drafter takes states {drafter.model.fc.input_size} wide, but this model has "
            f"{len(layers)} of {config.model_config.get_hidden_size()} for it. Check that the "
            "drafter was made for this model."
        )
    if kind is DraftKind.FROM_HIDDEN_STATES:
        return AuxHiddenStates(*names, lambda states, _: drafter.combine_hidden_states(states))
    return AuxHiddenStates(*names, partial(_store_context, drafter))


def _store_context(drafter: Any, states: Tensor, positions: Tensor) -> None:
    """Each layer of a block drafter makes its keys and values from the same combined states."""
    context = drafter.model.hidden_norm(drafter.combine_hidden_states(states))
    inputs: Any = get_forward_context().attn_metadata
    for own in (layer.self_attn for layer in drafter.model.layers):
        parts = own.qkv_proj(context)[0].split([own.q_size, own.kv_size, own.kv_size], dim=1)
        key, value = (each.unflatten(1, (-1, own.head_dim)) for each in parts[1:])
        key = own.k_norm(key)
        _, key = own.rotary_emb(positions, key, key)
        # A step is measured before there is a cache.
        if own.attn.impl.cache:
            value = value if own.v_scale is None else value * own.v_scale
            own.attn.impl.write_kv(inputs[own.attn.layer_name], key, value)
