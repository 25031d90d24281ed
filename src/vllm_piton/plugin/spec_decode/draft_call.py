"""Adapts vLLM's draft models (EAGLE, MTP, DFlash, DSpark, `draft_model`) to a `ModelCall`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import single_pp_stage

from vllm_piton.attention_metadata.builder import MetadataBuilder
from vllm_piton.attention_metadata.draft_block import BlockShift, block_ends_builder
from vllm_piton.attention_metadata.per_token import PerTokenBuilder
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.parallel.context.rank import ContextParallel
from vllm_piton.parallel.group import Group
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.config.spec_methods import (
    BlockDrafter,
    DraftKind,
    block_drafter_of,
    draft_kind_of,
)
from vllm_piton.plugin.forward.lm_head import LogitInput
from vllm_piton.plugin.forward.parallel_setup import max_num_decode_tokens
from vllm_piton.plugin.layers.dynamic_rope import install_dynamic_rope
from vllm_piton.plugin.layers.rope_tables import extend_rope_tables
from vllm_piton.plugin.spec_decode.dflash2 import replace_convolutions


def drafter_context_parallel(
    config: VllmConfig, drafter: Any, target: ContextParallel
) -> ContextParallel:
    """Return the drafter's context parallelism, given the `target` model's.

    A block drafter (DFlash, DSpark) has too few tokens to split among ranks, so it uses context
    parallelism only if the KV cache is sharded.
    """
    if draft_kind_of(config) is not DraftKind.BLOCK:
        return target
    base = (
        target
        if target.dcp_group.size > 1
        else ContextParallel(max_decode_len=target.max_decode_len)
    )
    return base._replace(has_ring=False, causal=all(drafter.get_draft_attn_causal()))


def _max_token_id(drafter: Any, vocab_size: int) -> int | None:
    """Return the last id in the drafter's embedding, or None if it covers all of `vocab_size`."""
    embeddings = (
        module for name, module in drafter.named_modules() if name.endswith("embed_tokens")
    )
    size = min(
        (getattr(module, "org_vocab_size", vocab_size) for module in embeddings), default=vocab_size
    )
    return size - 1 if size < vocab_size else None


class DraftCall:
    """The `ModelCall` of a draft model.

    The first columns of its output go to the `lm_head`, and the last ones to its own next pass or
    to DFlash2's candidate selector.
    """

    is_drafter = True
    logit_input: LogitInput | None = None

    def __init__(
        self, config: VllmConfig, model: Any, pcp_group: Group, limits: BufferLimits
    ) -> None:
        assert config.speculative_config
        self._model, self._pcp_group, self._kind = model, pcp_group, draft_kind_of(config)
        draft_config = config.speculative_config.draft_model_config
        max_len, dtype = config.model_config.max_model_len, dtype_of(config)
        self.metadata_builders: Sequence[MetadataBuilder] = ()
        # A block drafter's RoPE also runs in the target's pass, which fills no drafter's builders.
        if self._kind is not DraftKind.BLOCK:
            self.metadata_builders = install_dynamic_rope(
                model, draft_config, max_len, dtype, limits
            )
        self._block_ends: PerTokenBuilder | None = None
        self._project: Callable[[Tensor], Tensor] | None = None
        if (block_drafter := block_drafter_of(config)) is BlockDrafter.DFLASH2:
            replace_convolutions(model, shift := BlockShift(limits, pcp_group))
            self.metadata_builders = [shift]
            self._project = model.model.candidate_selector.hidden_projection
        elif block_drafter is BlockDrafter.DEEPSEEK_V4_DSPARK:
            self._block_ends = block_ends_builder(limits)
            self.metadata_builders = [self._block_ends]
        extend_rope_tables(model, max_len)
        self._max_token_id = _max_token_id(model, config.model_config.get_vocab_size())
        max_num_reqs = config.scheduler_config.max_num_seqs
        self.max_num_logits = (
            max_num_decode_tokens(config) if self._kind is DraftKind.BLOCK else max_num_reqs
        )
        self._hidden_size: int | None = None
        self.input_hidden_states: Tensor | None = None
        if self._kind is DraftKind.FROM_HIDDEN_STATES:
            width = getattr(model, "target_hidden_size", draft_config.get_hidden_size())
            self.input_hidden_states = torch.zeros(
                limits.max_num_tokens, width, dtype=dtype, device=limits.device
            )

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Return the drafter's output [num_tokens, width]."""
        # The drafter's last id stands for every id that only the target has.
        if self._max_token_id is not None:
            token_ids = token_ids.clamp(max=self._max_token_id)
        kwargs: dict[str, Any] = {"input_ids": token_ids, "positions": positions}
        if self.input_hidden_states is not None:
            # Either gives a copy, which the model may change in place.
            prepare = getattr(self._model, "input_rotation", torch.clone)
            kwargs["hidden_states"] = prepare(self.input_hidden_states[: token_ids.shape[0]])
        elif self._kind is DraftKind.FROM_TOKENS:
            kwargs |= {"intermediate_tensors": None, "inputs_embeds": None}
        elif self._block_ends:
            kwargs["block_ends"] = self._block_ends.view(token_ids.shape[0])
        with single_pp_stage():
            result = self._model(**kwargs)
        if self._project:
            result = result, self._project(result)
        if isinstance(result, tuple):
            self._hidden_size = result[0].shape[1]
            result = result[0] if result[0] is result[1] else torch.cat(result, dim=1)
        return self._pcp_group.all_gather_tokens(result)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return logits over the drafter's own vocabulary, which may not be the target's."""
        model, lm_head_input = self._model, hidden_states[:, : self._hidden_size]
        if hasattr(model, "draft_id_to_target_id"):
            return model.logits_processor(model.lm_head, lm_head_input)
        return model.compute_logits(lm_head_input)
