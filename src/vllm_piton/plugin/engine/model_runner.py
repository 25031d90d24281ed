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
from vllm_piton.batch.step import HiddenStates, Step
from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import Device
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.pipeline import TokenRelay
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.attention.context_parallel import allocate_ring_caches
from vllm_piton.plugin.engine.invalid_blocks import InvalidBlocks
from vllm_piton.plugin.engine.load_models import LoadedModels
from vllm_piton.plugin.engine.logits_processors import CustomLogitsProcessors
from vllm_piton.plugin.engine.outputs import add_adapter_digests, add_spec_decode, step_output
from vllm_piton.plugin.forward.forward import Forward, buffer_limits_of
from vllm_piton.plugin.forward.model_call import max_num_logits
from vllm_piton.plugin.forward.pooling import PoolingRunner
from vllm_piton.plugin.forward.request_table import RequestTable
from vllm_piton.plugin.kv_connector.config import is_kv_producer, uses_kv_transfer
from vllm_piton.plugin.kv_connector.driver import KVConnectorDriver
from vllm_piton.plugin.layers.moe import NO_EP
from vllm_piton.plugin.layers.step_context import step_context
from vllm_piton.plugin.lora.manager import LoRAManager
from vllm_piton.plugin.scheduling.step_messages import StepNotes, StepOutput
from vllm_piton.plugin.spec_decode.driver import SpecDecodeDriver
from vllm_piton.sampling.arguments import SamplingTensors
from vllm_piton.sampling.constraints import ThinkingMarkers
from vllm_piton.sampling.logprobs import prompt_logprobs_chunks, record_prompt_logprobs
from vllm_piton.sampling.sampler import Sampler, SamplerOutput


class Computed(NamedTuple):
    """A step that has its logits, and waits for its grammars."""

    scheduled: SchedulerOutput
    step: Step
    # None if the scheduler has sent no tokens.
    states: HiddenStates | None
    logits: torch.Tensor | None
    seconds: float
    adapter_digests: dict[str, str | Failure]


class ModelRunner:
    def __init__(
        self,
        config: VllmConfig,
        device: Device,
        models: LoadedModels,
        plan: KVCacheConfig,
        adapters: LoRAManager | None,
    ) -> None:
        partition, engine = models.target.parallel, models.target.parallel.ranks.engine_peers
        self._config, self.device, self.kv_cache_config, self._adapters = (
            config,
            device,
            plan,
            adapters,
        )
        self.kv_cache = kv_cache.allocate(config, plan, device)
        limits = buffer_limits_of(config, device, partition)
        self._ring_caches = allocate_ring_caches(config, device, partition.context_parallel, limits)
        self.requests = RequestTable(config.model_config, _spare_bytes(engine))
        self.logits_processors = CustomLogitsProcessors(config, device.torch_device)
        self.sampler = _sampler(config, self.logits_processors)
        self._relay = TokenRelay(partition.ranks)
        self._void_blocks = InvalidBlocks([group.block_size for group in plan.kv_cache_groups])
        # How many reloads there have been.
        self.weights_version = 0
        # While there are no weights, every request fails with this.
        self.refusal: Failure | None = None
        self.bind_models(models)
        self.kv_transfer = None
        if uses_kv_transfer(config):
            assert models.fingerprint, "a KV connector has the models hashed"
            self.kv_transfer = KVConnectorDriver(
                config, device, plan, models.target, models.fingerprint
            )

    def bind_models(self, models: LoadedModels) -> None:
        """Starts on these models, without plans. The cache and the requests stay."""
        config, device, plan, target = (
            self._config,
            self.device,
            self.kv_cache_config,
            models.target,
        )
        kv_cache.bind(config, self.kv_cache, self._ring_caches, is_kv_producer(config))
        self.forward = Forward(config, device, target.call, plan, target.parallel)
        self.eplb = target.parallel.eplb
        self.encoder = models.encoder
        ranks = target.parallel.ranks
        self.pooling = (
            None
            if target.call.max_num_logits or not ranks.is_last_stage
            else PoolingRunner(target.model)
        )
        self.spec_decode = None
        if config.speculative_config:
            self.spec_decode = SpecDecodeDriver(
                config, device, target, models.drafter, plan, self.sampler, self._relay
            )

    def step(self, scheduled: SchedulerOutput, grammar: GrammarOutput | None) -> StepOutput:
        return self.sample(self.compute(scheduled), grammar)

    @torch.inference_mode()
    def compute(self, scheduled: SchedulerOutput) -> Computed:
        self._relay.commit_received(scheduled.num_scheduled_tokens)
        if (states_feed := self.forward.layer_metadata.ssm) and states_feed.pending_request_ids:
            self._relay.commit_received(states_feed.pending_request_ids)
            self.kv_cache.copy_blocks(states_feed.take_block_copies())
        notes = StepNotes.of(scheduled)
        digests = self._adapters.digests(notes.adapters_to_name) if self._adapters else {}
        self._update(scheduled, notes)
        if self.kv_transfer:
            self.kv_transfer.begin_step(scheduled, self.requests)
        began, step = time.perf_counter(), self.requests.make_step(scheduled)
        runs = scheduled.total_num_scheduled_tokens and not self.refusal
        states, logits = self._run(step) if runs else (None, None)
        step.advance_prefills()
        if not self._relay.is_sampler:
            self._relay.expect_tokens(step)
        return Computed(scheduled, step, states, logits, time.perf_counter() - began, digests)

    @torch.inference_mode()
    def sample(self, computed: Computed, grammar: GrammarOutput | None) -> StepOutput:
        (scheduled, step, states, logits, seconds, digests), began = computed, time.perf_counter()
        requests, drawn, new_tokens = [], SamplerOutput([], {}), {}
        with ops.use_kernels(self.device.kernels):
            if self._relay.is_sampler:
                if logits is not None:
                    drawn = self.sampler.sample(logits, step, _masks(grammar))
                self._relay.send_tokens(step, drawn.tokens)
                requests = [self.requests[each] for each in scheduled.num_scheduled_tokens]
                new_tokens = step.commit(drawn.tokens)
            pooled = self.pooling.pool(step, states) if self.pooling and states else {}
            output = step_output(requests, new_tokens, drawn.logprobs, pooled)
            output.weights_version = self.weights_version
            add_adapter_digests(output, digests)
            if self.spec_decode and states:
                seconds += time.perf_counter() - began
                self.spec_decode.propose(scheduled, step, states, new_tokens, seconds)
                add_spec_decode(output, step)
        if self.kv_transfer:
            output.kv_connector_output = self.kv_transfer.end_step(scheduled)
        return output

    @torch.inference_mode()
    def dummy_step(self) -> None:
        """Makes the collectives of a step, for the data-parallel ranks that have one."""
        if self.refusal:
            return
        states, _ = self._run(Step(()))
        if self.spec_decode:
            with ops.use_kernels(self.device.kernels):
                self.spec_decode.dummy_step(states)

    @torch.inference_mode()
    def probe(self) -> None:
        """Computes one row that leaves no trace."""
        with ops.use_kernels(self.device.kernels):
            self.forward.run(Step(()))
            if head := self.forward.lm_head:
                head.last_logits([0])

    def _update(self, scheduled: SchedulerOutput, notes: StepNotes) -> None:
        finished = self.requests.update(scheduled)
        if self.spec_decode:
            self.spec_decode.remember(finished)
        self._admit(scheduled, notes)
        # The scheduler then starts afresh, with all its requests and caches.
        if is_outdated := notes.weights_version != self.weights_version or bool(self.refusal):
            for request in map(self.requests.__getitem__, scheduled.num_scheduled_tokens):
                request.is_skipped, request.failure = True, self.refusal
        if self.pooling:
            self.pooling.late_interaction.on_requests_finished(scheduled.finished_req_ids)
        if self.encoder and not is_outdated:
            with ops.use_kernels(self.device.kernels), step_context(self._config, None, NO_EP):
                self.encoder.update(scheduled, self.requests)
        if self.logits_processors:
            if self._relay.is_sampler:
                self.logits_processors.update(scheduled, self.requests)
            self._relay.share_failures(
                [self.requests[r.req_id] for r in scheduled.scheduled_new_reqs]
            )
        self._void_blocks.skip_readers(scheduled, self.requests)
        self.kv_cache.zero_blocks(scheduled.new_block_ids_to_zero or ())
        self.kv_cache.copy_blocks(scheduled.kv_cache_block_copies or ())

    def _admit(self, scheduled: SchedulerOutput, notes: StepNotes) -> None:
        for request in (self.requests[new.req_id] for new in scheduled.scheduled_new_reqs):
            digest = request.lora_request and request.lora_request.digest
            request.draft_scope = _scope(
                notes.cache_salts.get(request.id), digest, self.weights_version
            )
            for part in filter(None, (self._adapters, self.encoder, self.pooling)):
                part.admit(request)  # type: ignore[attr-defined]

    def _run(self, step: Step) -> tuple[HiddenStates, torch.Tensor | None]:
        """Also returns the logits of its draws."""
        with ops.use_kernels(self.kv_transfer.kernels if self.kv_transfer else self.device.kernels):
            if self.eplb:
                self.eplb.step()
            states = self.forward.run(step)
            if not (head := self.forward.lm_head):
                return states, None
            for span in step.spans:
                for rows in prompt_logprobs_chunks(span):
                    logits = head.logits(rows)
                    if self._relay.is_sampler:
                        record_prompt_logprobs(span, rows, self.sampler.to_logprobs(logits))
            return states, head.last_logits([draw.token_index for draw in step.sample_points])


def _spare_bytes(engine: Peers) -> Callable[[], int]:
    """Of the host's memory. Ranks must refuse the same requests, so they keep one figure."""
    if not engine:
        return lambda: Host().memory().available
    least = min(engine.all_gather_object(Host().memory().available))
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


def _sampler(config: VllmConfig, processors: CustomLogitsProcessors) -> Sampler:
    thinking = None
    if (reasoning := config.reasoning_config) and reasoning.enabled:
        thinking = ThinkingMarkers(
            reasoning.reasoning_start_token_ids or (),
            reasoning.natural_reasoning_end_token_ids or (),
            reasoning.reasoning_end_token_ids or (),
        )
    return Sampler(
        SamplingTensors(max(1, max_num_logits(config))),
        returns_processed=config.model_config.logprobs_mode.startswith("processed"),
        returns_logits=config.model_config.logprobs_mode.endswith("logits"),
        masked_tokens=config.model_config.masked_token_ids or [],
        thinking=thinking,
        custom_processors=processors or None,
    )
