"""The model runner. `ModelRunner.step` takes the scheduler's output to sampled tokens."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from blake3 import blake3
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton import ops
from vllm_piton.batch.request import Failure
from vllm_piton.batch.step import HiddenStates, Span, Step
from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import Device
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.pipeline import TokenRelay
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.attention.context_parallel import allocate_ring_caches
from vllm_piton.plugin.engine.aux_output import AddAuxOutput, AuxOutputDriver
from vllm_piton.plugin.engine.in_flight import InFlightTokens
from vllm_piton.plugin.engine.invalid_blocks import InvalidBlocks
from vllm_piton.plugin.engine.load_models import LoadedModels
from vllm_piton.plugin.engine.logits_processors import CustomLogitsProcessors
from vllm_piton.plugin.engine.outputs import (
    add_adapter_digests,
    add_sampled,
    add_self_drafting,
    add_spec_decode,
    step_output,
)
from vllm_piton.plugin.forward.forward import Forward, buffer_limits_of
from vllm_piton.plugin.forward.model_call import is_pooling, max_num_logits
from vllm_piton.plugin.forward.pooling import PoolingRunner
from vllm_piton.plugin.forward.request_table import RequestTable
from vllm_piton.plugin.kv_connector.config import is_kv_producer, uses_kv_transfer
from vllm_piton.plugin.kv_connector.driver import KVConnectorDriver
from vllm_piton.plugin.layers.moe import NO_EP
from vllm_piton.plugin.layers.step_context import step_context
from vllm_piton.plugin.lora.manager import LoRAManager
from vllm_piton.plugin.monitoring.step_clock import StepClock
from vllm_piton.plugin.multimodal.cross_attention import CrossAttentionWriter
from vllm_piton.plugin.scheduling.step_messages import StepNotes, StepOutput
from vllm_piton.plugin.spec_decode.driver import SpecDecodeDriver
from vllm_piton.sampling.arguments import SamplingTensors
from vllm_piton.sampling.logprobs import prompt_logprobs_chunks, record_prompt_logprobs
from vllm_piton.sampling.sampler import PendingSample, Sampler, SamplerOutput
from vllm_piton.sampling.thinking import ThinkingMarkers
from vllm_piton.spec_decode.self_draft import SelfDrafter, new_draft_counts

# With a KV connector, one request's blocks get their pages at start-up, up to this size. In a
# virtual machine, the page faults would take several times as long as the first load.
_MAX_TOUCHED_BYTES = 1 << 30

# Returns a step's output. With a step in flight it first waits for the device, on any thread.
OutputFn = Callable[[], StepOutput]
# The end of a step: takes the structured-output bitmasks, and samples.
SampleFn = Callable[[GrammarOutput | None], OutputFn]


class ModelRunner:
    """Runs the steps of one rank. Owns the KV cache, the request table and the captured graphs."""

    def __init__(
        self,
        config: VllmConfig,
        device: Device,
        models: LoadedModels,
        kv_cache_config: KVCacheConfig,
        lora_manager: LoRAManager | None,
    ) -> None:
        parallel, ranks = models.target.parallel, models.target.parallel.ranks
        self._config, self.device, self._lora_manager = config, device, lora_manager
        self.kv_cache_config = kv_cache_config
        self._relay = TokenRelay(ranks)
        self.clock = StepClock(1 + config.num_speculative_tokens)
        # It outlives the self-drafter, which new weights replace.
        self.draft_counts = new_draft_counts()
        self.aux_output = None
        # Before the KV cache, since vLLM's connector holds device memory while it is created.
        if models.routed_experts and self._relay.is_sampler:
            layer_ids = models.routed_experts.layer_ids
            self.aux_output = AuxOutputDriver(config, kv_cache_config, layer_ids, device.copies)
        self.kv_cache = kv_cache.allocate(config, kv_cache_config, device)
        limits = buffer_limits_of(config, device, parallel)
        self._ring_caches = allocate_ring_caches(config, device, parallel.context_parallel, limits)
        self.requests = RequestTable(config.model_config, _free_host_bytes(ranks.engine_peers))
        self.logits_processors = CustomLogitsProcessors(config, device.torch_device)
        self.sampler = _make_sampler(config, device, self.logits_processors)
        # Each of these needs a step's tokens on the host before the next step can be prepared.
        needs_tokens = (
            config.speculative_config or self.logits_processors or ranks.pp_group.size > 1
        )
        self.in_flight = None
        if device.copies.is_asynchronous and not (needs_tokens or is_pooling(config)):
            sizes = config.model_config.get_vocab_size(), max_num_logits(config)
            self.in_flight = InFlightTokens(device, ranks, *sizes)
        self._invalid_blocks = InvalidBlocks(
            [group.block_size for group in kv_cache_config.kv_cache_groups]
        )
        # How many times the weights have been reloaded.
        self.weights_version = 0
        # While there are no weights, every request fails with this.
        self.refusal: Failure | None = None
        self.bind_models(models)
        self.kv_transfer = None
        if uses_kv_transfer(config):
            assert models.fingerprint, "a KV connector has the models hashed"
            self.kv_transfer = KVConnectorDriver(
                config, device, kv_cache_config, models.target, models.fingerprint
            )
            one_request = kv_cache.min_kv_cache_bytes(config, device)
            self.kv_cache.touch_first_blocks(min(one_request, _MAX_TOUCHED_BYTES))

    def bind_models(self, models: LoadedModels) -> None:
        """Switch to `models`, with no graphs captured. The KV cache and the requests stay."""
        config, device, target = self._config, self.device, models.target
        kv_cache.bind(config, self.kv_cache, self._ring_caches, is_kv_producer(config))
        self.forward = Forward(config, device, target.call, self.kv_cache_config, target.parallel)
        self.eplb, self._routed_experts = target.parallel.eplb, models.routed_experts
        self._weight_cache = models.weight_cache
        self.encoder, self._cross_attention = models.encoder, None
        if config.model_config.is_encoder_decoder:
            self._cross_attention = CrossAttentionWriter(config, target.model, self.kv_cache_config)
            if self.encoder and models.lora_slots:
                self.encoder.adapting = models.lora_slots.adapting_encoder
        self.pooling = None
        if is_pooling(config) and target.parallel.ranks.is_last_stage:
            slots = models.lora_slots
            self.pooling = PoolingRunner(
                target.model, slots.adapting_pooler if slots else nullcontext
            )
        # It needs the captured graphs, so the worker sets it.
        self.self_drafter: SelfDrafter | None = None
        self.spec_decode = None
        if config.speculative_config:
            self.spec_decode = SpecDecodeDriver(
                config,
                device,
                target,
                models.drafter,
                self.kv_cache_config,
                self.sampler,
                self._relay,
            )

    @torch.inference_mode()
    def step(self, scheduled: SchedulerOutput) -> SampleFn:
        """Run one step: update requests, prepare inputs, forward, compute logits, sample.

        Every rank of every engine runs this. vLLM sends the grammar bitmasks in a later call, so
        sampling is returned as a function. Call that function once, before the next step.
        """
        clock = self.clock
        max_query_len = _max_query_len(scheduled)
        clock.start(max_query_len)
        adapter_digests = self._update_requests(scheduled)
        if (
            self.self_drafter
            and max_query_len == 1
            and (slots := self.requests.draft_slots(scheduled))
        ):
            clock.lap("prepare")
            self.self_drafter.draft(len(scheduled.num_scheduled_tokens), slots)
            clock.lap("draft")
        started, step = time.perf_counter(), self.requests.make_step(scheduled)
        hidden_states = logits = None
        if scheduled.total_num_scheduled_tokens and not self.refusal:
            with self._forward_kernels():
                if self.eplb:
                    self.eplb.step()
                inputs = self.forward.prepare_inputs(step)
                if self.in_flight:
                    self.in_flight.feed(self.forward.token_ids(inputs))
                clock.lap("prepare")
                hidden_states = self.forward.run(inputs, self._wanted_tokens(step))
                clock.count(self.forward.replays(inputs))
                clock.lap("forward")
                logits = self._compute_logits(step, hidden_states)
                clock.lap("logits")
        add_aux_output = None
        if self.aux_output and (recorder := self._routed_experts):
            add_aux_output = self.aux_output.start(scheduled, step, hidden_states, recorder)
        step.advance_prefills()
        if not (self._relay.is_sampler or self.in_flight):
            self._relay.expect_tokens(step)
        forward_seconds = time.perf_counter() - started
        clock.lap("prepare")

        def sample(grammar: GrammarOutput | None) -> OutputFn:
            resumed = clock.resume()
            with torch.inference_mode(), ops.use_kernels(self.device.kernels):
                if self.in_flight:
                    self.in_flight.commit()
                pending = self._sample(step, logits, grammar)
                output = self._make_output(scheduled, step, hidden_states)
                add_adapter_digests(output, adapter_digests)
                result = None
                if self.in_flight and step.sample_points:
                    result = self.in_flight.launch(step, pending)
                else:
                    new_tokens = self._commit(step, pending, output)
                    elapsed = forward_seconds + time.perf_counter() - resumed
                    if self.self_drafter:
                        add_self_drafting(output, step, self.self_drafter)
                        self.self_drafter.observe(step, new_tokens, elapsed)
                    if self.spec_decode and hidden_states:
                        clock.lap("sample")
                        self.spec_decode.propose(
                            scheduled, step, hidden_states, new_tokens, elapsed
                        )
                        add_spec_decode(output, step)
                        clock.lap("draft")
                if self._weight_cache is not None:
                    self._weight_cache.require_intact()
                clock.lap("sample")
                if self.kv_transfer:
                    output.kv_connector_output = self.kv_transfer.end_step(scheduled)
                    clock.lap("kv_transfer")
            return partial(_complete, output, step, result, add_aux_output)

        return sample

    @torch.inference_mode()
    def dummy_step(self) -> None:
        """Run a step without requests, so that busy DP ranks find this one in their collectives."""
        if self.refusal:
            return
        step = Step(())
        with self._forward_kernels():
            if self.eplb:
                self.eplb.step()
            hidden_states = self.forward.run(self.forward.prepare_inputs(step))
            self._compute_logits(step, hidden_states)
        if self.spec_decode:
            with ops.use_kernels(self.device.kernels):
                self.spec_decode.dummy_step(hidden_states)

    @torch.inference_mode()
    def probe(self) -> None:
        """Compute one dummy token and its logits, with no KV write: the warm-up or health check."""
        with ops.use_kernels(self.device.kernels):
            hidden_states = self.forward.run(self.forward.prepare_inputs(Step(())))
            if lm_head := self.forward.lm_head:
                lm_head.final_logits(hidden_states.select([0]))

    def _update_requests(self, scheduled: SchedulerOutput) -> dict[str, str | Failure]:
        """Bring the requests and the KV cache up to date with the scheduler.

        Returns the LoRA adapter digests that the scheduler has asked for, by request id.
        """
        self._relay.commit_received(scheduled.num_scheduled_tokens)
        if (ssm := self.forward.layer_metadata.ssm) and ssm.pending_request_ids:
            self._relay.commit_received(ssm.pending_request_ids)
            self.kv_cache.copy_blocks(ssm.take_block_copies())
        notes = StepNotes.of(scheduled)
        digests = self._lora_manager.digests(notes.adapter_queries) if self._lora_manager else {}

        finished = self.requests.update(scheduled)
        if self.spec_decode:
            self.spec_decode.add_finished(finished)
        self._admit_new_requests(scheduled, notes)
        # The output tells the scheduler, which then restarts its requests and drops its caches.
        if is_outdated := notes.weights_version != self.weights_version or bool(self.refusal):
            for request in map(self.requests.__getitem__, scheduled.num_scheduled_tokens):
                request.is_skipped, request.failure = True, self.refusal
        if self.pooling:
            self.pooling.late_interaction.on_requests_finished(scheduled.finished_req_ids)
        if self.encoder and not is_outdated:
            self.clock.lap("prepare")
            with ops.use_kernels(self.device.kernels), step_context(self._config, None, NO_EP):
                self.encoder.update(scheduled, self.requests, self.device.run_encoder)
            self.clock.lap("encoder")
        if self.logits_processors:
            if self._relay.is_sampler:
                self.logits_processors.update(scheduled, self.requests)
            self._relay.share_failures(
                [self.requests[new.req_id] for new in scheduled.scheduled_new_reqs]
            )

        invalid_blocks = self._invalid_blocks.skip_readers(scheduled, self.requests)
        self.kv_cache.zero_blocks(scheduled.new_block_ids_to_zero or ())
        self.kv_cache.copy_blocks(scheduled.kv_cache_block_copies or ())
        if not is_outdated:
            self._write_cross_attention(scheduled)
        if self.kv_transfer:
            self.clock.lap("prepare")
            self.kv_transfer.begin_step(scheduled, self.requests, invalid_blocks)
            self.clock.lap("kv_transfer")
        return digests

    def _write_cross_attention(self, scheduled: SchedulerOutput) -> None:
        if not (self._cross_attention and self.encoder):
            return
        for request in map(self.requests.__getitem__, scheduled.num_scheduled_tokens):
            if request.mm_features and not (request.num_computed_tokens or request.failure):
                with ops.use_kernels(self.device.kernels), self.encoder.adapted_for(request):
                    self._cross_attention.write(request, self.encoder.output_of(request))

    def _admit_new_requests(self, scheduled: SchedulerOutput, notes: StepNotes) -> None:
        for request in (self.requests[new.req_id] for new in scheduled.scheduled_new_reqs):
            digest = request.lora_request and request.lora_request.digest
            salt = notes.cache_salts.get(request.id)
            request.draft_scope = _hash64(salt, digest, self.weights_version)
            for feature in filter(None, (self._lora_manager, self.encoder, self.pooling)):
                feature.admit(request)  # type: ignore[attr-defined]

    def _wanted_tokens(self, step: Step) -> list[int] | None:
        """Return the tokens of a prefill whose hidden states anything reads, or None for all."""
        if step.is_decode or self.pooling or self.spec_decode:
            return None
        if any(span.request.options.prompt_logprobs for span in step.spans):
            return None
        return step.sampled_token_indices()

    def _forward_kernels(self) -> AbstractContextManager[Any]:
        """Use the device's kernels, and let any KV connector hear of each layer's KV write."""
        kernels = self.kv_transfer.kernels if self.kv_transfer else self.device.kernels
        return ops.use_kernels(kernels)

    def _compute_logits(self, step: Step, hidden_states: HiddenStates) -> torch.Tensor | None:
        """Record prompt logprobs, and return the logits [num_sample_points, vocab_size].

        Returns None if the step samples nothing, or if this rank has no `lm_head`.
        """
        if not (lm_head := self.forward.lm_head):
            return None
        for span in step.spans:
            for chunk in prompt_logprobs_chunks(span):
                logits = lm_head.logits(hidden_states.select(chunk))
                if self._relay.is_sampler:
                    self.device.on_all_cores(partial(self._record_logprobs, span, chunk, logits))
        indices = [point.token_index for point in step.sample_points]
        return lm_head.final_logits(hidden_states.select(indices))

    def _record_logprobs(self, span: Span, chunk: range, logits: torch.Tensor) -> None:
        record_prompt_logprobs(span, chunk, self.sampler.to_logprobs(logits), self.device.copies)

    def _sample(
        self, step: Step, logits: torch.Tensor | None, grammar: GrammarOutput | None
    ) -> PendingSample | None:
        """Launch the sampler, if the step samples anything. Only one rank of the engine does."""
        if logits is None or not self._relay.is_sampler:
            return None
        return self.sampler.sample(logits, step, _bitmasks_by_request(grammar))

    def _commit(
        self, step: Step, pending: PendingSample | None, output: StepOutput
    ) -> dict[str, list[int]]:
        """Wait for the sampled tokens, and give them to the requests, the other ranks and `output`.

        Returns each request's new tokens. The other ranks return none, and commit in a later step.
        """
        sampled, new_tokens = SamplerOutput([], None, {}), {}
        if pending:
            sampled = pending.result()
            for request_id, failure in sampled.failures.items():
                self.requests[request_id].failure = self.requests[request_id].failure or failure
            self._relay.send_tokens(step, sampled.tokens)
            new_tokens = step.commit(sampled.tokens)
        add_sampled(output, step, sampled, new_tokens)
        return new_tokens

    def _make_output(
        self, scheduled: SchedulerOutput, step: Step, hidden_states: HiddenStates | None
    ) -> StepOutput:
        """Run the pooler, if the model has one, and collect the results for the scheduler."""
        request_ids = scheduled.num_scheduled_tokens if self._relay.is_sampler else ()
        requests = [self.requests[request_id] for request_id in request_ids]
        pooled = self.pooling.pool(step, hidden_states) if self.pooling and hidden_states else {}
        output = step_output(requests, step, pooled)
        output.weights_version = self.weights_version
        return output


def _max_query_len(scheduled: SchedulerOutput) -> int:
    """Return the most tokens that one request has in a step, without its draft slots."""
    counts, slots = scheduled.num_scheduled_tokens, scheduled.scheduled_spec_decode_tokens
    if not slots:
        return max(counts.values(), default=0)
    return max(count - len(slots.get(request_id, ())) for request_id, count in counts.items())


def _complete(
    output: StepOutput,
    step: Step,
    result: Callable[[], SamplerOutput] | None,
    add_aux_output: AddAuxOutput | None,
) -> StepOutput:
    """Add to `output` what waits for the device: a sampler's `result`, and the routed experts."""
    if result:
        sampled = result()
        points = zip(step.sample_points, sampled.tokens, strict=True)
        add_sampled(output, step, sampled, {point.request.id: [token] for point, token in points})
    if add_aux_output:
        add_aux_output(output)
    return output


def _free_host_bytes(engine_peers: Peers) -> Callable[[], int]:
    """Return a function that gives the host's available memory.

    All ranks must refuse the same requests, so several ranks agree on one figure at start-up.
    """
    if not engine_peers:
        return lambda: Host().memory().available
    min_available = min(engine_peers.all_gather_object(Host().memory().available))
    return lambda: min_available


def _hash64(*parts: object) -> int:
    """Return a cryptographic 64-bit hash, so that a client cannot find a colliding salt."""
    return int.from_bytes(blake3(ascii(parts).encode()).digest(8), signed=True)


def _bitmasks_by_request(grammar: GrammarOutput | None) -> dict[str, np.ndarray]:
    if grammar is None:
        return {}
    request_ids = grammar.structured_output_request_ids
    # vLLM gives every request the same number of rows.
    return dict(zip(request_ids, np.split(grammar.grammar_bitmask, len(request_ids)), strict=True))


def _make_sampler(
    config: VllmConfig, device: Device, processors: CustomLogitsProcessors
) -> Sampler:
    thinking = None
    if (reasoning := config.reasoning_config) and reasoning.enabled:
        thinking = ThinkingMarkers(
            reasoning.reasoning_start_token_ids or (),
            reasoning.natural_reasoning_end_token_ids or (),
            reasoning.reasoning_end_token_ids or (),
        )
    return Sampler(
        SamplingTensors(max_num_logits(config)),
        device.copies,
        returns_processed=config.model_config.logprobs_mode.startswith("processed"),
        returns_logits=config.model_config.logprobs_mode.endswith("logits"),
        masked_tokens=config.model_config.masked_token_ids or [],
        thinking=thinking,
        custom_processors=processors or None,
    )
