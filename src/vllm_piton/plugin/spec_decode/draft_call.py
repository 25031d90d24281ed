"""Calls a learned drafter, with one tensor in and one out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import single_pp_stage

from vllm_piton.attention_metadata.builder import MetadataBuilder
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.parallel.context.rank import ContextParallel
from vllm_piton.parallel.group import Group
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.config.spec_methods import DraftKind, draft_kind_of
from vllm_piton.plugin.forward.parallel_setup import max_num_decode_tokens
from vllm_piton.plugin.layers.dynamic_rope import install_dynamic_rope
from vllm_piton.plugin.layers.rope_tables import extend_rope_tables


def drafter_context_parallel(
    config: VllmConfig, drafter: Any, targets: ContextParallel
) -> ContextParallel:
    """A block has too few rows to share out, unless the cache that they read is sharded."""
    if draft_kind_of(config) is not DraftKind.BLOCK:
        return targets
    own = (
        targets
        if targets.dcp_group.size > 1
        else ContextParallel(max_decode_len=targets.max_decode_len)
    )
    return own._replace(has_ring=False, causal=all(drafter.get_draft_attn_causal()))


def _last_token_id(drafter: Any, vocab_size: int) -> int | None:
    """The last id in the drafter's embedding, if the target has more. It stands for those."""
    tables = (x for name, x in drafter.named_modules() if name.endswith("embed_tokens"))
    size = min((getattr(x, "org_vocab_size", vocab_size) for x in tables), default=vocab_size)
    return size - 1 if size < vocab_size else None


class DraftCall:
    """The first columns of its result are for the head, and the last for its own next pass."""

    is_drafter = True

    def __init__(self, config: VllmConfig, model: Any, ranks: Group, room: BufferLimits) -> None:
        assert config.speculative_config
        self._model, self._ranks, self._kind = model, ranks, draft_kind_of(config)
        draft = config.speculative_config.draft_model_config
        max_len, dtype = config.model_config.max_model_len, dtype_of(config)
        self.metadata_builders: Sequence[MetadataBuilder] = ()
        # A block drafter's RoPE also runs in the target's pass, where no feed of its own is filled.
        if self._kind is not DraftKind.BLOCK:
            self.metadata_builders = install_dynamic_rope(model, draft, max_len, dtype, room)
        extend_rope_tables(model, max_len)
        self._last_token_id = _last_token_id(model, config.model_config.get_vocab_size())
        requests = config.scheduler_config.max_num_seqs
        self.max_num_logits = (
            max_num_decode_tokens(config) if self._kind is DraftKind.BLOCK else requests
        )
        self._width: int | None = None
        self.input_hidden_states: Tensor | None = None
        if self._kind is DraftKind.FROM_HIDDEN_STATES:
            width = getattr(model, "target_hidden_size", draft.get_hidden_size())
            self.input_hidden_states = torch.zeros(
                room.max_num_tokens, width, dtype=dtype, device=room.device
            )

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        if self._last_token_id is not None:
            token_ids = token_ids.clamp(max=self._last_token_id)
        given: dict[str, Any] = {"input_ids": token_ids, "positions": positions}
        if self.input_hidden_states is not None:
            given["hidden_states"] = self.input_hidden_states[: token_ids.shape[0]].clone()
        elif self._kind is DraftKind.FROM_TOKENS:
            given |= {"intermediate_tensors": None, "inputs_embeds": None}
        with single_pp_stage():
            result = self._model(**given)
        if isinstance(result, tuple):
            self._width = result[0].shape[1]
            result = result[0] if result[0] is result[1] else torch.cat(result, dim=1)
        return self._ranks.all_gather_tokens(result)

    def compute_logits(self, rows: Tensor) -> Tensor:
        """Over the drafter's own vocabulary."""
        model, own = self._model, rows[:, : self._width]
        if hasattr(model, "draft_id_to_target_id"):
            return model.logits_processor(model.lm_head, own)
        return model.compute_logits(own)
