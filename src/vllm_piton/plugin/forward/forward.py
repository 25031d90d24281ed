"""Runs vLLM's model code on a step, or replays it."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton import ops
from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.batch.inputs import BufferLimits, InputBuffers
from vllm_piton.batch.step import HiddenStates, Step
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.graph.capture import MAX_TRACE_TOKENS
from vllm_piton.graph.replay import GraphedPass, Positions
from vllm_piton.parallel.context.inputs import ContextParallelBuffers
from vllm_piton.parallel.modes import StepMode
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.pipeline import PipelineLink
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.attention.context_parallel import ring_attention_bytes
from vllm_piton.plugin.attention.metadata import LayerMetadataBuilders
from vllm_piton.plugin.forward.lm_head import LmHead
from vllm_piton.plugin.forward.model_call import ModelCall
from vllm_piton.plugin.forward.parallel_setup import ParallelSetup, max_num_decode_tokens
from vllm_piton.plugin.layers.moe import EPMetadata
from vllm_piton.plugin.layers.step_context import step_context


def buffer_limits_of(config: VllmConfig, device: Device, partition: ParallelSetup) -> BufferLimits:
    unit = max(mode.token_multiple for mode in partition.modes)
    rows = max(partition.modes[-1].max_num_tokens, MAX_TRACE_TOKENS * unit)
    requests = config.scheduler_config.max_num_seqs
    return BufferLimits(
        rows, requests, device.torch_device, has_routing_positions=partition.has_expert_exchange
    )


@torch.no_grad()
def worst_step_bytes(
    config: VllmConfig, device: Device, stage: ModelCall, partition: ParallelSetup
) -> int:
    capacity = partition.modes[-1].max_num_tokens
    zeros = torch.zeros(capacity, dtype=torch.int64, device=device.torch_device)
    padding = zeros - 1

    def run(mode: StepMode, units: int) -> None:
        rows = units * mode.token_multiple
        with step_context(config, None, EPMetadata(padding[:rows, None], mode.all_to_all)):
            stage(zeros[:rows], zeros[:rows])

    with ops.use_kernels(ops.with_dummy_collectives(device.kernels)):
        temporaries = sum(
            device.memory.measure_peak_bytes(
                partial(run, mode), mode.max_num_tokens // mode.token_multiple
            )
            for mode in partition.modes
        )
    logits = stage.max_num_logits * config.model_config.get_vocab_size() * 4
    # Cosines and sines for every position, apart and joined. A latent head's width covers those,
    # and one head's expanded keys and values too.
    model_config = config.model_config
    widths = model_config.get_head_size() * (1 if model_config.use_mla else 4)
    tables = model_config.max_model_len * widths * 4 * len(partition.modes)
    # What the stage receives, and what is on its way to the next.
    passed = (
        2 * capacity * model_config.get_hidden_size() * 4 * (partition.ranks.layout.pp_size - 1)
    )
    if partition.context_parallel.has_ring:
        passed += ring_attention_bytes(
            config, device, partition.context_parallel, buffer_limits_of(config, device, partition)
        )
    # The temporaries count twice, for an arena and for a step that has to run outside it. The head,
    # the sampler and users' processors hold up to five copies of the logits between them.
    return 2 * temporaries + 5 * logits + tables + passed


class Forward:
    """The model's body, from tokens to hidden states, on this rank's stage."""

    def __init__(
        self,
        config: VllmConfig,
        device: Device,
        stage: ModelCall,
        plan: KVCacheConfig,
        partition: ParallelSetup,
    ) -> None:
        self._config, self._device, self._partition = config, device, partition
        groups = kv_cache.layer_group_ids(config, plan)
        self._groups = {name: groups[name] for name in kv_cache.paged_attention_layers(config)}
        ranks, spread = partition.ranks, partition.context_parallel
        usual = (
            max_num_decode_tokens(config)
            if stage.max_num_logits
            else partition.modes[-1].max_num_tokens
        )
        sizes = device.graph_sizes(spread.num_local_tokens(usual))
        # Attention may count a block for each row of padding, and want no more than there are.
        most = plan.num_blocks // spread.num_query_ranks if self._groups else math.inf
        self._graph_sizes = ranks.stage_peers.intersection(n for n in sizes if n <= most)
        largest, unit = (
            max(self._graph_sizes, default=0),
            max(m.token_multiple for m in partition.modes),
        )
        room = buffer_limits_of(config, device, partition)._replace(
            max_num_decode_tokens=largest + -largest % unit
        )
        shapes = kv_cache.group_shapes(config, plan, device)
        # By whether a mode has the ring.
        self.inputs: dict[bool, InputBuffers | ContextParallelBuffers] = {
            ring: ContextParallelBuffers(spread, shapes, room, ring)
            if spread.is_on
            else InputBuffers(shapes, room)
            for ring in {mode.ring for mode in partition.modes}
        }
        self._stage, self.layer_metadata = (
            stage,
            LayerMetadataBuilders(config, plan, spread, room, stage.is_drafter),
        )
        self._feeds = [*stage.metadata_builders, *self.layer_metadata.builders]
        self._pipe = PipelineLink(ranks.pp_group)
        self._peers = Peers() if partition.num_tokens_may_differ else partition.forward_peers
        self.lm_head = None
        if ranks.is_last_stage and ranks.pcp_group.rank == 0 and stage.max_num_logits:
            self.lm_head = LmHead(
                stage.compute_logits, device, stage.max_num_logits, partition.lm_head_peers
            )
        self.graphs: dict[str, GraphedPass] = {}

    @torch.no_grad()
    def capture(self) -> None:
        modes, fewest = self._partition.modes, 1
        for mode in modes:
            sizes = [n for n in self._graph_sizes if fewest <= n <= mode.max_num_tokens]
            self._capture(mode, [] if mode.ring else sizes)
            fewest = mode.max_num_tokens + 1
        # The head reads the hidden states where the replay of the largest steps leaves them.
        largest, most_rows = self.graphs[modes[-1].name], modes[-1].max_num_tokens
        if self.lm_head and largest.covers(most_rows):
            with ops.use_kernels(ops.with_dummy_collectives(self._device.kernels)):
                self.graphs["head"] = self.lm_head.capture(largest.result(most_rows))
        # If all steps are padded to one size, there is nothing to agree on.
        if self.padded(1) == self.padded(most_rows, modes[-1].ring):
            self._peers = Peers()

    def run(self, step: Step, given: HiddenStates | None = None) -> HiddenStates:
        """A step without rows computes one that leaves no trace, and no other stage hears of it.

        A drafter is `given` a state for each row. The result is valid until the next call.
        """
        spread = self._partition.context_parallel
        own_rows = spread.num_local_tokens(step.num_tokens)
        mode, rows = self.padded(*self._peers.all_reduce_max(own_rows or 1, spread.uses_ring(step)))
        body = self.graphs.get(mode.name)
        if body and rows in body.buckets and self._replays_only_by_row(body, step):
            step = step.split_by_token()
        places = self.fill(mode, step, rows)
        if own_rows and (received := self._stage.input_hidden_states) is not None:
            if given:
                self._feed(received, given, places)
            else:
                self._pipe.receive(received[:own_rows])
        if replays := body and body.covers(rows):
            # One of vLLM's own operators may look for its layer there.
            with self.context(mode, rows) if body.host_nodes else nullcontext():
                hidden = body(rows)
        else:
            hidden = self._eager(mode, rows)

        if self.lm_head:
            self.lm_head.places = places
            if not self.lm_head.graph:
                self.lm_head.hidden = hidden
            elif not replays or mode is not self._partition.modes[-1]:
                self.lm_head.hidden[: len(hidden)] = hidden
        elif own_rows and not self._partition.ranks.is_last_stage:
            self._pipe.send(hidden[:own_rows])
        return HiddenStates(hidden, places)

    def fill(self, mode: StepMode, step: Step, rows: int) -> Sequence[int]:
        """Returns where each row of the step lies in the result."""
        places = self.inputs[mode.ring].fill(step, rows)
        for feed in self._feeds:
            feed.fill(TokenLayout(step, rows, places, self._partition.context_parallel.pcp_group))
        return places

    @property
    def syncs_num_tokens(self) -> bool:
        return bool(self._peers)

    def padded(self, rows: int, ring: int = False) -> tuple[StepMode, int]:
        """How a step runs, and on how many rows."""
        mode = next(m for m in self._partition.modes if rows <= m.max_num_tokens and m.ring >= ring)
        body = self.graphs.get(mode.name)
        return mode, body.padded_num_tokens(rows) if body else rows + -rows % mode.token_multiple

    def context(self, mode: StepMode, rows: int) -> AbstractContextManager[Any]:
        inputs = self.inputs[mode.ring].view(rows)
        layers = {name: inputs.groups[group] for name, group in self._groups.items()}
        return step_context(
            self._config,
            layers | self.layer_metadata.view(rows),
            EPMetadata(inputs.routing_positions, mode.all_to_all),
        )

    def _replays_only_by_row(self, body: GraphedPass, step: Step) -> bool:
        """A device's graph may hold for drafts only if each looks like a request that decodes."""
        spread = self._partition.context_parallel
        longest = max((len(s.tokens) for s in step.spans), default=0)
        return (
            spread.causal
            and not self.layer_metadata.builders
            and body.replay.max_query_len < longest <= spread.max_decode_len
        )

    def _feed(self, received: Tensor, given: HiddenStates, places: Sequence[int]) -> None:
        """With the last columns of the states of this rank's rows."""
        ranks, pairs = (
            self._partition.context_parallel.pcp_group,
            sorted(zip(places, given.token_indices, strict=False)),
        )
        if own := [source for place, source in pairs if place % ranks.size == ranks.rank]:
            rows = torch.embedding(given.tensor, torch.tensor(own, device=received.device))
            received[: len(own)] = rows[:, -received.shape[1] :]

    def _capture(self, mode: StepMode, sizes: list[int]) -> None:
        buffers, peers = self.inputs[mode.ring], self._partition.ranks.stage_peers
        fed = (tensor for feed in self._feeds for tensor in feed.tensors())
        inputs = [
            x for x in (*buffers.tensors(), *fed, self._stage.input_hidden_states) if x is not None
        ]

        def idle(rows: int) -> None:
            self.fill(mode, Step(()), rows)
            buffers.fill_dummy(rows)

        positions = Positions(buffers.view(1).positions, kv_cache.max_seq_len(self._config))
        with ops.use_kernels(ops.with_dummy_collectives(self._device.kernels)):
            body = self.graphs[mode.name] = GraphedPass(
                partial(self._eager, mode),
                inputs,
                mode.max_num_tokens,
                self._device,
                positions,
                idle,
                mode.token_multiple,
                self._partition.rewrite_graph,
            )
        if len(set(peers.all_gather_object((body.replayable.tobytes(), body.collectives)))) > 1:
            raise StartupError(
                "The ranks' plans of this model differ in their collectives or in the steps that "
                "they hold for. Pass --enforce-eager."
            )
        body.specialize(sizes, partial(self.fill, mode, Step(())))
        body.buckets = peers.intersection(body.buckets)

    def _eager(self, mode: StepMode, rows: int) -> Tensor:
        inputs = self.inputs[mode.ring].view(rows)
        with self.context(mode, rows):
            return self._stage(inputs.token_ids, inputs.positions)
