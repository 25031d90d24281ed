"""Sizes a step: draft slots for decoding requests, and short prefill chunks beside them."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_piton.plugin.scheduling.dynamic_rope import RopeScheduler
from vllm_piton.settings import parse_settings

# Draft slots may take a request into its next block early. So many blocks for each request must be
# free, so that this preempts nobody.
_SPARE_BLOCKS = 4
# After a context of so many times the hidden size, a token's attention takes about as long as its
# GEMMs. A chunk shrinks to match, but only so far, since a sliding window or an SSM would not grow.
_CONTEXT_PER_HIDDEN_SIZE, _MAX_SHRINKING = 6, 3


class StepSizeScheduler(RopeScheduler):
    """Gives each decoding request `num_draft_slots`, and keeps long prompts from stalling it.

    The runner fills the slots with its own drafts, or leaves them empty.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.num_draft_slots = 0
        self._has_offered_slots = False
        self._full_budget = self.max_num_scheduled_tokens
        settings = parse_settings(self.vllm_config.additional_config)
        self._chunk = settings.prefill_tokens_beside_decode or 0
        # A chunk must be able to reach the end of a block, where an SSM state is kept.
        self._min_chunk = self.block_size if self.need_mamba_block_aligned_split else 1
        hidden_size = self.vllm_config.model_config.get_hidden_size()
        self._doubling_context = _CONTEXT_PER_HIDDEN_SIZE * max(hidden_size, 1)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        """Schedule a step as vLLM does, within this step's token budget."""
        decoding = [x for x in self.running if not x.is_prefill_chunk and x.max_tokens > 1]
        if self.num_draft_slots or self._has_offered_slots:
            self._offer_draft_slots(decoding)
        if self._chunk:
            self.max_num_scheduled_tokens = self._budget_beside(decoding)
        return super().schedule(*args, **kwargs)

    def _budget_beside(self, decoding: list[Request]) -> int:
        # vLLM spends the budget in the order of `running`, so a prefill that stands before a
        # decoding request would take that request's share.
        if not decoding or any(
            x.is_prefill_chunk for x in self.running[: self.running.index(decoding[-1])]
        ):
            return self._full_budget
        context = max(
            (x.num_computed_tokens for x in self.running if x.is_prefill_chunk), default=0
        )
        slowdown = min(1 + context / self._doubling_context, _MAX_SHRINKING)
        chunk = max(round(self._chunk / slowdown), self._min_chunk)
        needed = chunk + sum(1 + len(request.spec_token_ids) for request in decoding)
        return min(needed, self._full_budget)

    def _offer_draft_slots(self, decoding: list[Request]) -> None:
        num_blocks = _SPARE_BLOCKS * len(self.running) * len(self.kv_cache_config.kv_cache_groups)
        has_blocks = self.kv_cache_manager.block_pool.get_num_free_blocks() >= num_blocks
        # The runner leaves the slots empty beside a prefill, whose budget they would only use up.
        has_prefill = any(x.is_prefill_chunk for x in self.running) or (
            self.waiting and len(self.running) < self.scheduler_config.max_num_seqs
        )
        most = min(self.num_draft_slots, self._full_budget // (len(decoding) + 1) - 1)
        count = most if has_blocks and not has_prefill else 0
        self._has_offered_slots = count > 0
        for request in decoding:
            room = self.max_model_len - request.num_tokens - request.num_output_placeholders - 1
            # A grammar's bitmasks are made before the drafts, and a session's turn may end early.
            is_excluded = request.use_structured_output or request.resumable
            request.spec_token_ids = [] if is_excluded else [-1] * min(count, room)
