"""Keeps a record of each request, from what the scheduler says about it."""

import random
from array import array
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.pool.metadata import PoolingStates

from vllm_piton.batch.options import (
    Penalties,
    PromptLogprobsOptions,
    SamplingOptions,
    ThinkingBudget,
)
from vllm_piton.batch.request import Failure, Request
from vllm_piton.batch.step import Step
from vllm_piton.kv_cache.budget import format_bytes
from vllm_piton.plugin.forward.pooling import PoolingRequest
from vllm_piton.sampling.token_lists import ConstraintCompiler, TokenLists

_FEW_SCORES_BYTES = 16 << 20
_FLOAT32 = torch.finfo(torch.float32)
_INTEGERS = (
    "seed",
    "top_k",
    "thinking_token_budget",
    "logprobs",
    "prompt_logprobs",
    "prompt_logprob_start",
)
_TOKEN_LISTS = (
    "allowed_token_ids",
    "logit_bias",
    "stop_token_ids",
    "logprob_token_ids",
    "trace_decode_token_ids",
)


def validate_sampling_params(params: Any) -> None:
    """Refuses values that vLLM accepts, but that its engine cannot be sent or cannot use."""
    for name in _INTEGERS:
        if (value := getattr(params, name, None)) is None:
            continue
        if not isinstance(value, Integral):
            raise VLLMValidationError(f"{name} must be an integer.", parameter=name, value=value)
        if not -(2**63) <= int(value) < 2**64:
            raise VLLMValidationError(f"{name} must fit in 64 bits.", parameter=name, value=value)
    # vLLM checks only the range of token ids.
    for name in _TOKEN_LISTS:
        if isinstance(ids := getattr(params, name, None), np.ndarray | torch.Tensor):
            raise VLLMValidationError(f"{name} must be a list: use .tolist().", parameter=name)
        for kind in set(map(type, ids or ())):
            if kind is bool or not issubclass(kind, Integral):
                raise VLLMValidationError(
                    f"The token ids in {name} must be integers, not {kind.__name__}.",
                    parameter=name,
                )
    biases = (getattr(params, "logit_bias", None) or {}).values()
    try:
        array("d", biases)
    except (TypeError, OverflowError) as error:
        raise VLLMValidationError(
            f"The values of logit_bias must be floats ({error}).", parameter="logit_bias"
        ) from None


class RequestTable:
    def __init__(self, model: ModelConfig, spare_bytes: Callable[[], int]) -> None:
        self._vocabulary, self._longest = model.get_vocab_size(), model.max_model_len
        self._seeds, self._spare_bytes = random.Random(model.seed), spare_bytes
        self._unsampled = SamplingParams(seed=0)
        self._compiler = ConstraintCompiler(self._vocabulary)
        self._records: dict[str, Request] = {}

    def __getitem__(self, request_id: str) -> Request:
        return self._records[request_id]

    def __len__(self) -> int:
        return len(self._records)

    def drafts_of(self, request_id: str) -> list[int]:
        return own.draft_state.drafts if (own := self._records.get(request_id)) else []

    def update(self, scheduled: SchedulerOutput) -> list[Request]:
        """Returns those that have finished."""
        ended = [self._records.pop(r) for r in scheduled.finished_req_ids if r in self._records]
        # A preempted request comes back as a new one, which replaces its record.
        for new in scheduled.scheduled_new_reqs:
            self._records[new.req_id] = self._record(new)
        running = scheduled.scheduled_cached_reqs
        for request_id, new_blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            if new_blocks:
                for blocks, added in zip(self[request_id].block_ids, new_blocks, strict=True):
                    blocks += added
        return ended

    def make_step(self, scheduled: SchedulerOutput) -> Step:
        """The scheduler only makes room for drafts. What a request does not fill is left out."""
        rooms, parts = scheduled.scheduled_spec_decode_tokens, []
        for request_id, count in scheduled.num_scheduled_tokens.items():
            request, room = self[request_id], len(rooms.get(request_id, ()))
            if not request.is_skipped:
                parts.append((request, count - room, request.draft_state.drafts[:room]))
        return Step(parts)

    def _record(self, new: NewRequestData) -> Request:
        params = new.sampling_params or self._unsampled
        if (seed := params.seed) is None:
            earlier = self._records.get(new.req_id)
            seed = earlier.options.seed if earlier else self._seeds.getrandbits(64)
        given = np.array(new.prefill_token_ids, np.int64)
        tokens = (given % self._vocabulary).astype(np.int32)
        request = Request(
            id=new.req_id,
            tokens=array("i", tokens.tobytes()),
            num_prompt_tokens=new.prompt_len,
            num_computed_tokens=new.num_computed_tokens,
            block_ids=[list(blocks) for blocks in new.block_ids],
            options=self._options(params, seed, tokens[: new.prompt_len]),
            max_seq_len=min(new.prompt_len + (params.max_tokens or self._longest), self._longest),
        )
        request.lora_request, request.mm_features = new.lora_request, list(new.mm_features or ())
        if pooling := new.pooling_params:
            request.pooling = PoolingRequest(pooling, PoolingStates())
            if second := (pooling.extra_kwargs or {}).get("compressed_token_type_ids"):
                request.second_segment = range(*second)
        # vLLM checks some ids only against the tokenizer, which may know more than the model.
        if (tokens != given).any():
            message = f"The prompt has a token id beyond the model's {self._vocabulary} tokens."
            request.failure = Failure(message, is_client_error=True)
        self._limit_prompt_scores(request)
        return request

    def _limit_prompt_scores(self, request: Request) -> None:
        scoring = request.options.prompt_logprobs
        if not scoring or not scoring.num_logprobs:
            return
        # An id and a value each, in the chunks, joined, and on their way out.
        size = 3 * 8 * (request.num_prompt_tokens - scoring.start) * scoring.num_logprobs
        if size > _FEW_SCORES_BYTES and size > self._spare_bytes() // 2:
            request.failure = Failure(
                f"These prompt logprobs would take {format_bytes(size)} of memory, more than the "
                "server can spare. Ask for fewer.",
                is_client_error=True,
            )

    def _token_set(self, tokens: np.ndarray) -> "array[int]":
        is_present = np.zeros(self._vocabulary, bool)
        is_present[tokens] = True
        return array("i", np.flatnonzero(is_present).astype(np.int32).tobytes())

    def _count(self, asked: int | None) -> int | None:
        if asked is None:
            return None
        return self._vocabulary if asked == -1 else min(asked, self._vocabulary)

    def _options(self, params: SamplingParams, seed: int, prompt: np.ndarray) -> SamplingOptions:
        penalties = Penalties(
            min(max(params.repetition_penalty, _FLOAT32.tiny), _FLOAT32.max),
            params.frequency_penalty,
            params.presence_penalty,
        )
        lists = TokenLists(
            bias=params.logit_bias or {},
            allowed=params.allowed_token_ids or [],
            bad_words=params.bad_words_token_ids or [],
            stops=params.all_stop_token_ids if params.min_tokens else set(),
        )
        budget, listed = params.thinking_token_budget, params.logprob_token_ids
        return SamplingOptions(
            seed=(int(seed) + 2**63) % 2**64 - 2**63,
            temperature=params.temperature,
            top_k=min(params.top_k, self._vocabulary),
            top_p=params.top_p,
            min_p=params.min_p,
            penalties=None if penalties == Penalties() else penalties,
            prompt_token_set=array("i") if penalties.repetition == 1 else self._token_set(prompt),
            constraints=self._compiler.compile(lists),
            min_tokens=params.min_tokens,
            thinking_budget=None if budget is None else ThinkingBudget(budget),
            forced_tokens=tuple(params.trace_decode_token_ids or ()),
            logprob_token_ids=torch.tensor(listed, dtype=torch.int64) if listed else None,
            num_logprobs=self._count(params.num_logprobs),
            prompt_logprobs=self._prompt_scoring(params),
        )

    def _prompt_scoring(self, params: SamplingParams) -> PromptLogprobsOptions | None:
        candidates = params.prompt_logprob_token_ids
        if params.prompt_logprobs is None and candidates is None:
            return None
        return PromptLogprobsOptions(
            start=params.prompt_logprob_start or 0,
            num_logprobs=self._count(params.prompt_logprobs),
            token_ids=None if candidates is None else torch.tensor(candidates, dtype=torch.int64),
        )
