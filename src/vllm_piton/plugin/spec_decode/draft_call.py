"""Calls a learned drafter, with one tensor in and one out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import single_pp_stage

from vllm_piton.attention_metadata.builder import Feed
from vllm_piton.batch.inputs import Room
from vllm_piton.parallel.context.rank import Spread
from vllm_piton.parallel.group import Group
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.config.spec_methods import Kind, kind_of
from vllm_piton.plugin.forward.parallel_plan import decoding_rows
from vllm_piton.plugin.layers.dynamic_rope import adopt_scaled_rope
from vllm_piton.plugin.layers.rope_tables import extend_tables


def spread_for_drafter(config: VllmConfig, drafter: Any, targets: Spread) -> Spread:
    """A block has too few rows to share out, unless the cache that they read is sharded."""
    if kind_of(config) is not Kind.BLOCK:
        return targets
    own = targets if targets.cache.size > 1 else Spread(short=targets.short)
    return own._replace(has_ring=False, causal=all(drafter.get_draft_attn_causal()))


def _last_token_id(drafter: Any, vocab_size: int) -> int | None:
    """The last id in the drafter's embedding, if the target has more. It stands for those."""
    tables = (x for name, x in drafter.named_modules() if name.endswith("embed_tokens"))
    size = min((getattr(x, "org_vocab_size", vocab_size) for x in tables), default=vocab_size)
    return size - 1 if size < vocab_size else None


class DraftStage:
    """The first columns of its result are for the head, and the last for its own next pass."""

    drafts = True

    def __init__(self, config: VllmConfig, model: Any, ranks: Group, room: Room) -> None:
        assert config.speculative_config
        self._model, self._ranks, self._kind = model, ranks, kind_of(config)
        draft = config.speculative_config.draft_model_config
        max_len, dtype = config.model_config.max_model_len, dtype_of(config)
        self.feeds: Sequence[Feed] = ()
        # A block drafter's RoPE also runs in the target's pass, where no feed of its own is filled.
        if self._kind is not Kind.BLOCK:
            self.feeds = adopt_scaled_rope(model, draft, max_len, dtype, room)
        extend_tables(model, max_len)
        self._last_token_id = _last_token_id(model, config.model_config.get_vocab_size())
        requests = config.scheduler_config.max_num_seqs
        self.most_draws = decoding_rows(config) if self._kind is Kind.BLOCK else requests
        self._width: int | None = None
        self.received: Tensor | None = None
        if self._kind is Kind.FROM_STATES:
            width = getattr(model, "state_width", draft.get_hidden_size())
            self.received = torch.zeros(room.rows, width, dtype=dtype, device=room.device)

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        if self._last_token_id is not None:
            token_ids = token_ids.clamp(max=self._last_token_id)
        given: dict[str, Any] = {"input_ids": token_ids, "positions": positions}
        if self.received is not None:
            given["hidden_states"] = self.received[: token_ids.shape[0]].clone()
        elif self._kind is Kind.FROM_TOKENS:
            given |= {"intermediate_tensors": None, "inputs_embeds": None}
        with single_pp_stage():
            result = self._model(**given)
        if isinstance(result, tuple):
            self._width = result[0].shape[1]
            result = result[0] if result[0] is result[1] else torch.cat(result, dim=1)
        return self._ranks.gather_rows(result)

    def logits(self, rows: Tensor) -> Tensor:
        """Over the drafter's own vocabulary."""
        model, own = self._model, rows[:, : self._width]
        if hasattr(model, "draft_id_to_target_id"):
            return model.logits_processor(model.lm_head, own)
        return model.compute_logits(own)
