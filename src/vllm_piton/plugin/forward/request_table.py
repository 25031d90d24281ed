"""The request table: the model runner's state of each request, kept up with the scheduler.

This is also where vLLM's `SamplingParams` are validated and turned into `SamplingOptions`.
"""

import random
from array import array
from collections.abc import Callable, Sequence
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
from vllm_piton.batch.request import PROMPT_EMBEDS, Failure, PromptEmbeds, Request
from vllm_piton.batch.step import Step
from vllm_piton.kv_cache.budget import format_bytes
from vllm_piton.plugin.forward.pooling import PoolingRequest
from vllm_piton.sampling.token_lists import ConstraintCompiler, TokenLists

# Prompt logprobs up to this size are served without a look at the free memory.
_SMALL_LOGPROBS_BYTES = 16 << 20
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
    """Raise VLLMValidationError for values that vLLM accepts, but cannot serialize or use."""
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
        for id_type in set(map(type, ids or ())):
            if id_type is bool or not issubclass(id_type, Integral):
                raise VLLMValidationError(
                    f"The token ids in {name} must be integers, not {id_type.__name__}.",
                    parameter=name,
                )
    biases = (getattr(params, "logit_bias", None) or {}).values()
    try:
        array("d", biases)
    except (TypeError, OverflowError) as error:
        raise VLLMValidationError(
            f"The values of logit_bias must be floats ({error}).", parameter="logit_bias"
        ) from None


def _has_token_id(new: NewRequestData) -> np.ndarray:
    """Return, for each position of a prompt, whether it has a real token id."""
    has_id = np.full(new.prompt_len, new.prompt_token_ids is not None)
    if new.prompt_is_token_ids is not None:
        has_id[:] = new.prompt_is_token_ids
    for part in (x.mm_position for x in new.mm_features or () if x.modality == PROMPT_EMBEDS):
        has_id[part.offset : part.offset + part.length] = False
    return has_id


class RequestTable:
    """The runner's `Request` for each request id that the scheduler has admitted."""

    def __init__(self, model: ModelConfig, free_host_bytes: Callable[[], int]) -> None:
        """`free_host_bytes` gives the host's free memory, which limits prompt logprobs."""
        self._vocab_size, self._max_model_len = model.get_vocab_size(), model.max_model_len
        self._seeds, self._free_host_bytes = random.Random(model.seed), free_host_bytes
        self._pooling_defaults = SamplingParams(seed=0)
        self._compiler = ConstraintCompiler(self._vocab_size)
        self._requests: dict[str, Request] = {}
        self._takes_embeds = model.enable_prompt_embeds

    def __getitem__(self, request_id: str) -> Request:
        return self._requests[request_id]

    def __len__(self) -> int:
        return len(self._requests)

    def drafts_of(self, request_id: str) -> list[int]:
        """Return the draft tokens for the request's next step, or none for an unknown id."""
        return request.draft_state.drafts if (request := self._requests.get(request_id)) else []

    def draft_slots(self, scheduled: SchedulerOutput) -> dict[Request, int]:
        """Return how many draft slots the step has for each request that has any."""
        pairs = ((self[key], len(x)) for key, x in scheduled.scheduled_spec_decode_tokens.items())
        return {request: count for request, count in pairs if not request.is_skipped}

    def update(self, scheduled: SchedulerOutput) -> list[Request]:
        """Add the new requests and new block ids. Remove and return the finished requests."""
        finished = [
            self._requests.pop(r) for r in scheduled.finished_req_ids if r in self._requests
        ]
        # A preempted request comes back as a new one, which replaces its entry.
        for new in scheduled.scheduled_new_reqs:
            self._requests[new.req_id] = self._make_request(new)
        running = scheduled.scheduled_cached_reqs
        for request_id, new_blocks in zip(running.req_ids, running.new_block_ids, strict=True):
            if new_blocks:
                for blocks, added in zip(self[request_id].block_ids, new_blocks, strict=True):
                    blocks += added
        if self._takes_embeds:
            for request in map(self.__getitem__, running.req_ids):
                if request.num_computed_tokens >= request.num_prompt_tokens:
                    request.prompt_embeds = None
        return finished

    def make_step(self, scheduled: SchedulerOutput) -> Step:
        """Return the batch for the scheduled tokens, without the skipped requests.

        The scheduler only reserves slots for drafts. An empty slot costs no token.
        """
        counts, draft_slots = scheduled.num_scheduled_tokens, scheduled.scheduled_spec_decode_tokens
        parts: list[tuple[Request, int, Sequence[int]]] = []
        for request_id, count in counts.items():
            if (request := self._requests[request_id]).is_skipped:
                continue
            if request_id in draft_slots:
                num_slots = len(draft_slots[request_id])
                parts.append((request, count - num_slots, request.draft_state.drafts[:num_slots]))
            else:
                parts.append((request, count, ()))
        # Requests of similar length then stand together, and can share a device's attention calls.
        if scheduled.total_num_scheduled_tokens > len(parts):
            parts.sort(key=lambda part: part[1])
        return Step(parts)

    def _make_request(self, new: NewRequestData) -> Request:
        params = new.sampling_params or self._pooling_defaults
        if (seed := params.seed) is None:
            preempted = self._requests.get(new.req_id)
            seed = preempted.options.seed if preempted else self._seeds.getrandbits(64)
        raw_tokens = np.array(new.prefill_token_ids, np.int64)
        tokens = (raw_tokens % self._vocab_size).astype(np.int32)
        prompt = tokens[: new.prompt_len]
        request = Request(
            id=new.req_id,
            tokens=array("i", tokens.tobytes()),
            num_prompt_tokens=new.prompt_len,
            num_computed_tokens=new.num_computed_tokens,
            block_ids=[list(blocks) for blocks in new.block_ids],
            options=self._options(
                params, seed, prompt[_has_token_id(new)] if self._takes_embeds else prompt
            ),
            max_seq_len=min(
                new.prompt_len + (params.max_tokens or self._max_model_len), self._max_model_len
            ),
        )
        request.lora_request = new.lora_request
        request.mm_features = list(new.mm_features or ())
        if (rows := new.prompt_embeds) is not None:
            # The scheduler may leave out the rows of a cached prefix.
            first_position = new.prompt_len - len(rows)
            request.prompt_embeds = PromptEmbeds(first_position, rows, new.prompt_is_token_ids)
        if pooling := new.pooling_params:
            request.pooling = PoolingRequest(pooling, PoolingStates())
            if second := (pooling.extra_kwargs or {}).get("compressed_token_type_ids"):
                request.second_segment = range(*second)
        # vLLM checks some ids only against the tokenizer, which may have more than the model.
        if (tokens != raw_tokens).any():
            message = f"The prompt has a token id beyond the model's {self._vocab_size} tokens."
            request.failure = Failure(message, is_client_error=True)
        self._limit_prompt_logprobs(request)
        return request

    def _limit_prompt_logprobs(self, request: Request) -> None:
        options = request.options.prompt_logprobs
        if not options or not options.num_logprobs:
            return
        # An id and a value per entry, held three times: in chunks, concatenated and serialized.
        size = 3 * 8 * (request.num_prompt_tokens - options.start) * options.num_logprobs
        if size > _SMALL_LOGPROBS_BYTES and size > self._free_host_bytes() // 2:
            request.failure = Failure(
                f"These prompt logprobs would take {format_bytes(size)} of memory, more than the "
                "server can spare. Ask for fewer.",
                is_client_error=True,
            )

    def _token_set(self, tokens: np.ndarray) -> "array[int]":
        is_present = np.zeros(self._vocab_size, bool)
        is_present[tokens] = True
        return array("i", np.flatnonzero(is_present).astype(np.int32).tobytes())

    def _num_logprobs(self, count: int | None) -> int | None:
        if count is None:
            return None
        return self._vocab_size if count == -1 else min(count, self._vocab_size)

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
        budget, token_ids = params.thinking_token_budget, params.logprob_token_ids
        return SamplingOptions(
            seed=(int(seed) + 2**63) % 2**64 - 2**63,
            temperature=params.temperature,
            top_k=min(params.top_k, self._vocab_size),
            top_p=params.top_p,
            min_p=params.min_p,
            penalties=None if penalties == Penalties() else penalties,
            prompt_token_set=array("i") if penalties.repetition == 1 else self._token_set(prompt),
            constraints=self._compiler.compile(lists),
            min_tokens=params.min_tokens,
            eos_token_id=params.eos_token_id,
            thinking_budget=None if budget is None else ThinkingBudget(budget),
            forced_tokens=tuple(params.trace_decode_token_ids or ()),
            logprob_token_ids=tuple(token_ids or ()),
            num_logprobs=self._num_logprobs(params.num_logprobs),
            prompt_logprobs=self._prompt_logprobs_options(params),
        )

    def _prompt_logprobs_options(self, params: SamplingParams) -> PromptLogprobsOptions | None:
        token_ids = params.prompt_logprob_token_ids
        if params.prompt_logprobs is None and token_ids is None:
            return None
        return PromptLogprobsOptions(
            start=params.prompt_logprob_start or 0,
            num_logprobs=self._num_logprobs(params.prompt_logprobs),
            token_ids=None if token_ids is None else torch.tensor(token_ids, dtype=torch.int64),
        )
