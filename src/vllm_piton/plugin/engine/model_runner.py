"""From the scheduler's output to sampled tokens."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from blake3 import blake3
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton import ops
from vllm_piton.batch.request import Failure
from vllm_piton.batch.step import States, Step
from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import Device
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.pipeline import TokenRelay
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.engine.invalid_blocks import VoidBlocks
from vllm_piton.plugin.engine.load_models import Models
from vllm_piton.plugin.engine.logits_processors import CustomProcessors
from vllm_piton.plugin.engine.outputs import add_adapter_digests, add_speculation, step_output
from vllm_piton.plugin.forward.forward import Forward
from vllm_piton.plugin.forward.model_call import most_draws
from vllm_piton.plugin.forward.pooling import Pooling
from vllm_piton.plugin.forward.request_table import Requests
from vllm_piton.plugin.kv_connector.config import moves_cache
from vllm_piton.plugin.kv_connector.driver import TransferDriver
from vllm_piton.plugin.layers.moe import NO_EXPERTS
from vllm_piton.plugin.layers.step_context import step_context
from vllm_piton.plugin.lora.manager import Library
from vllm_piton.plugin.scheduling.step_messages import StepNotes, StepOutput
from vllm_piton.plugin.spec_decode.driver import Speculation
from vllm_piton.sampling.arguments import DrawArguments
from vllm_piton.sampling.constraints import ThinkingMarkers
from vllm_piton.sampling.logprobs import score_prompt, scored_rows
from vllm_piton.sampling.sampler import Drawn, Sampler


class Computed(NamedTuple):
    """A step that has its logits, and waits for its grammars."""

    scheduled: SchedulerOutput
    step: Step
    # None if the scheduler has sent no tokens.
    states: States | None
    logits: torch.Tensor | None
    seconds: float
    adapter_digests: dict[str, str | Failure]


class Runner:
    def __init__(
        self,
        config: VllmConfig,
        device: Device,
        models: Models,
        plan: KVCacheConfig,
        adapters: Library | None,
    ) -> None:
        partition, engine = models.target.partition, models.target.partition.ranks.engine_peers
        self._config, self.device, self.plan, self._adapters = config, device, plan, adapters
        self.cache = kv_cache.allocate(config, plan, device)
        self.requests = Requests(config.model_config, _spare_bytes(engine))
        self.processors = CustomProcessors(config, device.torch_device)
        self.sampler = _sampler(config, self.processors)
        self._relay = TokenRelay(partition.ranks)
        self._void_blocks = VoidBlocks([group.block_size for group in plan.kv_cache_groups])
        # How many reloads there have been.
        self.weights_version = 0
        # While there are no weights, every request fails with this.
        self.refusal: Failure | None = None
        self.adopt(models)
        self.transfer = None
        if moves_cache(config):
            assert models.name, "a KV connector has the models hashed"
            self.transfer = TransferDriver(config, device, plan, models.target, models.name)

    def adopt(self, models: Models) -> None:
        """Starts on these models, without plans. The cache and the requests stay."""
        config, device, plan, target = self._config, self.device, self.plan, models.target
        kv_cache.hand_out(config, self.cache)
        self.forward = Forward(config, device, target.stage, plan, target.partition)
        self.balancer = target.partition.balancer
        self.encoder = models.encoder
        ranks = target.partition.ranks
        self.pooling = (
            None if target.stage.most_draws or not ranks.is_last_stage else Pooling(target.model)
        )
        self.speculation = None
        if config.speculative_config:
            self.speculation = Speculation(
                config, device, target, models.drafter, plan, self.sampler, self._relay
            )

    def step(self, scheduled: SchedulerOutput, grammar: GrammarOutput | None) -> StepOutput:
        return self.sample(self.compute(scheduled), grammar)

    @torch.inference_mode()
    def compute(self, scheduled: SchedulerOutput) -> Computed:
        self._relay.settle(scheduled.num_scheduled_tokens)
        if (states_feed := self.forward.layers.states) and states_feed.unsettled:
            self._relay.settle(states_feed.unsettled)
            self.cache.copy(states_feed.settle())
        notes = StepNotes.of(scheduled)
        digests = self._adapters.digests(notes.adapters_to_name) if self._adapters else {}
        self._update(scheduled, notes)
        if self.transfer:
            self.transfer.begin_step(scheduled, self.requests)
        began, step = time.perf_counter(), self.requests.step(scheduled)
        runs = scheduled.total_num_scheduled_tokens and not self.refusal
        states, logits = self._run(step) if runs else (None, None)
        step.advance()
        if not self._relay.samples:
            self._relay.expect(step)
        return Computed(scheduled, step, states, logits, time.perf_counter() - began, digests)

    @torch.inference_mode()
    def sample(self, computed: Computed, grammar: GrammarOutput | None) -> StepOutput:
        (scheduled, step, states, logits, seconds, digests), began = computed, time.perf_counter()
        requests, drawn, new_tokens = [], Drawn([], {}), {}
        with ops.use_kernels(self.device.kernels):
            if self._relay.samples:
                if logits is not None:
                    drawn = self.sampler.sample(logits, step, _masks(grammar))
                self._relay.tell(step, drawn.tokens)
                requests = [self.requests[each] for each in scheduled.num_scheduled_tokens]
                new_tokens = step.commit(drawn.tokens)
            pooled = self.pooling.pool(step, states) if self.pooling and states else {}
            output = step_output(requests, new_tokens, drawn.scores, pooled)
            output.weights_version = self.weights_version
            add_adapter_digests(output, digests)
            if self.speculation and states:
                seconds += time.perf_counter() - began
                self.speculation.after(scheduled, step, states, new_tokens, seconds)
                add_speculation(output, step)
        if self.transfer:
            output.kv_connector_output = self.transfer.end_step(scheduled)
        return output

    @torch.inference_mode()
    def idle(self) -> None:
        """Makes the collectives of a step, for the data-parallel ranks that have one."""
        if self.refusal:
            return
        states, _ = self._run(Step(()))
        if self.speculation:
            with ops.use_kernels(self.device.kernels):
                self.speculation.idle(states)

    @torch.inference_mode()
    def probe(self) -> None:
        """Computes one row that leaves no trace."""
        with ops.use_kernels(self.device.kernels):
            self.forward.run(Step(()))
            if head := self.forward.head:
                head.last_logits([0])

    def _update(self, scheduled: SchedulerOutput, notes: StepNotes) -> None:
        finished = self.requests.update(scheduled)
        if self.speculation:
            self.speculation.remember(finished)
        self._admit(scheduled, notes)
        # The scheduler then starts afresh, with all its requests and caches.
        if is_outdated := notes.weights_version != self.weights_version or bool(self.refusal):
            for request in map(self.requests.__getitem__, scheduled.num_scheduled_tokens):
                request.is_skipped, request.failure = True, self.refusal
        if self.pooling:
            self.pooling.late.on_requests_finished(scheduled.finished_req_ids)
        if self.encoder and not is_outdated:
            with ops.use_kernels(self.device.kernels), step_context(self._config, None, NO_EXPERTS):
                self.encoder.update(scheduled, self.requests)
        if self.processors:
            if self._relay.samples:
                self.processors.update(scheduled, self.requests)
            self._relay.share_failures(
                [self.requests[r.req_id] for r in scheduled.scheduled_new_reqs]
            )
        self._void_blocks.skip_their_readers(scheduled, self.requests)
        self.cache.zero(scheduled.new_block_ids_to_zero or ())
        self.cache.copy(scheduled.kv_cache_block_copies or ())

    def _admit(self, scheduled: SchedulerOutput, notes: StepNotes) -> None:
        for request in (self.requests[new.req_id] for new in scheduled.scheduled_new_reqs):
            digest = request.adapter and request.adapter.digest
            request.scope = _scope(notes.salts.get(request.id), digest, self.weights_version)
            for part in filter(None, (self._adapters, self.encoder, self.pooling)):
                part.admit(request)  # type: ignore[attr-defined]

    def _run(self, step: Step) -> tuple[States, torch.Tensor | None]:
        """Also returns the logits of its draws."""
        with ops.use_kernels(self.transfer.kernels if self.transfer else self.device.kernels):
            if self.balancer:
                self.balancer.step()
            states = self.forward.run(step)
            if not (head := self.forward.head):
                return states, None
            for span in step.spans:
                for rows in scored_rows(span):
                    logits = head.logits(rows)
                    if self._relay.samples:
                        score_prompt(span, rows, self.sampler.to_scores(logits))
            return states, head.last_logits([draw.row for draw in step.draws])


def _spare_bytes(engine: Peers) -> Callable[[], int]:
    """Of the host's memory. Ranks must refuse the same requests, so they keep one figure."""
    if not engine:
        return lambda: Host().memory().available
    least = min(engine.gathered(Host().memory().available))
    return lambda: least


def _scope(*parts: object) -> int:
    """A 64-bit hash, for which a client cannot find another salt."""
    return int.from_bytes(blake3(ascii(parts).encode()).digest(8), signed=True)


def _masks(grammar: GrammarOutput | None) -> dict[str, np.ndarray]:
    """vLLM gives every request the same number of rows."""
    if grammar is None:
        return {}
    ids = grammar.structured_output_request_ids
    return dict(zip(ids, np.split(grammar.grammar_bitmask, len(ids)), strict=True))


def _sampler(config: VllmConfig, processors: CustomProcessors) -> Sampler:
    thinking = None
    if (reasoning := config.reasoning_config) and reasoning.enabled:
        thinking = ThinkingMarkers(
            reasoning.reasoning_start_token_ids or (),
            reasoning.natural_reasoning_end_token_ids or (),
            reasoning.reasoning_end_token_ids or (),
        )
    return Sampler(
        DrawArguments(max(1, most_draws(config))),
        scores_processed=config.model_config.logprobs_mode.startswith("processed"),
        scores_are_logits=config.model_config.logprobs_mode.endswith("logits"),
        masked_tokens=config.model_config.masked_token_ids or [],
        thinking=thinking,
        process=processors or None,
    )
