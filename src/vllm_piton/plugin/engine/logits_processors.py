"""Runs users' custom logits processors (`--logits-processors`) on vLLM's batch interface.

A processor knows a request by its slot in a set of per-request tables, which this module keeps.
"""

from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, build_custom_logits_processors

from vllm_piton.batch.request import Failure, Request
from vllm_piton.batch.step import Span, Step
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.forward.request_table import RequestTable


class _StateTensor:
    """One int32 table, under the three names that vLLM's tables have: `np`, `cpu` and `gpu`."""

    def __init__(self, device: torch.device, *shape: int) -> None:
        self.np = np.zeros(shape, np.int32)
        self.cpu = torch.from_numpy(self.np)
        self._device = device

    @cached_property
    def gpu(self) -> torch.Tensor:
        return self.cpu.to(self._device)

    def __setitem__(self, index: Any, values: Any) -> None:
        self.np[index] = values
        if self.gpu is not self.cpu:
            self.gpu[index].copy_(self.cpu[index])


def _fail(request: Request, error: Exception) -> None:
    logger.error("A logits processor failed request %r.", request.id, exc_info=error)
    request.failure = Failure(f"A logits processor raised {type(error).__name__}: {error}")


class CustomLogitsProcessors:
    """The engine's custom logits processors. An exception in one fails only its request.

    The object is false if there are no processors.
    """

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        num_slots, model = config.scheduler_config.max_num_seqs, config.model_config
        self._state = SimpleNamespace(
            device=device,
            max_num_reqs=num_slots,
            vocab_size=model.get_vocab_size(),
            all_token_ids=_StateTensor(device, num_slots, model.max_model_len),
            prompt_len=_StateTensor(device, num_slots),
            prefill_len=_StateTensor(device, num_slots),
            total_len=_StateTensor(device, num_slots),
        )
        self._processors = build_custom_logits_processors(
            config, cast(Any, self._state), False, model.logits_processors or ()
        )
        self._free_slots = list(range(num_slots))
        self._slots: dict[str, int] = {}
        # By slot: whether any processor applies to the request.
        self._is_active = np.zeros(num_slots, bool)

    def __bool__(self) -> bool:
        return bool(self._processors)

    def update(self, scheduled: SchedulerOutput, requests: RequestTable) -> None:
        """Free the slots of finished and preempted requests, and add the step's new requests."""
        arriving = {new.req_id for new in scheduled.scheduled_new_reqs}
        leaving = scheduled.finished_req_ids.union(scheduled.preempted_req_ids or (), arriving)
        self._free_slots += (self._slots.pop(req_id) for req_id in leaving if req_id in self._slots)
        for new in scheduled.scheduled_new_reqs:
            request = requests[new.req_id]
            assert new.sampling_params is not None
            slot = self._slots[request.id] = self._free_slots.pop()
            self._state.prompt_len[slot] = request.num_prompt_tokens
            self._state.prefill_len[slot] = len(request.tokens)
            self._state.total_len[slot] = 0
            self._record_tokens(request)
            try:
                applies = [
                    processor.add_request(slot, new.sampling_params)
                    for processor in self._processors
                ]
                self._is_active[slot] = any(applies)
            except Exception as error:
                _fail(request, error)
        try:
            for processor in self._processors if arriving else ():
                processor.apply_staged_writes()
        except Exception as error:
            for request_id in arriving:
                _fail(requests[request_id], error)

    def __call__(self, logits: torch.Tensor, step: Step) -> None:
        """Apply the processors to `logits` [num_sample_points, vocab_size], in place."""
        spans = [span for span in step.spans if span.sample_indices]
        if not any(self._is_active[self._slots[span.request.id]] for span in spans):
            return
        for span in spans:
            self._record_tokens(span.request)
        try:
            self._apply(logits, spans)
        except Exception:
            # Fail only the requests that also raise when they are processed alone.
            for span in spans:
                self._apply_one(logits[span.sample_indices.start : span.sample_indices.stop], span)

    def _apply_one(self, logits: torch.Tensor, span: Span) -> None:
        """Process one request without its drafts, which may never become part of its output."""
        logits[1:] = -torch.inf
        tokens = span.tokens[: len(span.tokens) + 1 - len(span.sample_indices)]
        try:
            self._apply(
                logits[:1], [span._replace(tokens=tokens, sample_indices=span.sample_indices[:1])]
            )
        except Exception as error:
            _fail(span.request, error)

    def _record_tokens(self, request: Request) -> None:
        slot = self._slots[request.id]
        num_recorded, total = self._state.total_len.np[slot], len(request.tokens)
        self._state.all_token_ids[slot, num_recorded:total] = request.tokens[num_recorded:]
        self._state.total_len[slot] = total

    def _apply(self, logits: torch.Tensor, spans: Sequence[Span]) -> None:
        """Run all processors. If one raises, `logits` stays unchanged."""
        slots = np.array([self._slots[span.request.id] for span in spans], np.int32)
        counts = [len(span.sample_indices) for span in spans]
        seq_lens = [span.first_position + len(span.tokens) for span in spans]
        records = [
            (i, span.tokens[i - count], seq_len + i - count)
            for span, count, seq_len in zip(spans, counts, seq_lens, strict=True)
            for i in range(count)
        ]
        local_positions, tokens, positions = logits.new_tensor(records, dtype=torch.int64).T
        context = LogitsContext(
            expanded_idx_mapping=logits.new_tensor(slots.repeat(counts), dtype=torch.int32),
            idx_mapping=logits.new_tensor(slots, dtype=torch.int32),
            idx_mapping_np=slots,
            expanded_local_pos=local_positions.int(),
            input_ids=tokens.int(),
            pos=positions.contiguous(),
            seq_lens_upper_bound_np=np.array(seq_lens, np.int32),
        )
        processed = logits.clone()
        for processor in self._processors:
            processed = processor.apply(processed, context)
        logits.copy_(processed)
