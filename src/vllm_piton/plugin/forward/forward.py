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
from vllm_piton.attention_metadata.builder import Deal
from vllm_piton.batch.inputs import InputBuffers, Room
from vllm_piton.batch.step import States, Step
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.graph.capture import TRACE_ROWS
from vllm_piton.graph.replay import GraphedPass, Positions
from vllm_piton.parallel.context.inputs import SplitBuffers
from vllm_piton.parallel.modes import Mode
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.pipeline import Pipe
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.attention.context_parallel import allocate_ring_cache, ring_bytes
from vllm_piton.plugin.attention.metadata import LayerFeeds
from vllm_piton.plugin.forward.lm_head import Head
from vllm_piton.plugin.forward.model_call import Stage
from vllm_piton.plugin.forward.parallel_plan import Partition, decoding_rows
from vllm_piton.plugin.layers.moe import ExpertInputs
from vllm_piton.plugin.layers.step_context import step_context


def room_of(config: VllmConfig, device: Device, partition: Partition) -> Room:
    unit = max(mode.unit for mode in partition.modes)
    rows = max(partition.modes[-1].most_rows, TRACE_ROWS * unit)
    requests = config.scheduler_config.max_num_seqs
    return Room(rows, requests, device.torch_device, keyed=partition.exchanges_experts)


@torch.no_grad()
def worst_step_bytes(config: VllmConfig, device: Device, stage: Stage, partition: Partition) -> int:
    capacity = partition.modes[-1].most_rows
    zeros = torch.zeros(capacity, dtype=torch.int64, device=device.torch_device)
    padding = zeros - 1

    def run(mode: Mode, units: int) -> None:
        rows = units * mode.unit
        with step_context(config, None, ExpertInputs(padding[:rows, None], mode.all_to_all)):
            stage(zeros[:rows], zeros[:rows])

    with ops.use_kernels(ops.alone(device.kernels)):
        temporaries = sum(
            device.memory.measure_peak_bytes(partial(run, mode), mode.most_rows // mode.unit)
            for mode in partition.modes
        )
    logits = stage.most_draws * config.model_config.get_vocab_size() * 4
    # Cosines and sines for every position, apart and joined. A latent head's width covers those,
    # and one head's expanded keys and values too.
    model_config = config.model_config
    widths = model_config.get_head_size() * (1 if model_config.use_mla else 4)
    tables = model_config.max_model_len * widths * 4 * len(partition.modes)
    # What the stage receives, and what is on its way to the next.
    passed = (
        2 * capacity * model_config.get_hidden_size() * 4 * (partition.ranks.layout.pipeline - 1)
    )
    if partition.spread.has_ring:
        passed += ring_bytes(config, device, partition.spread, room_of(config, device, partition))
    # The temporaries count twice, for an arena and for a step that has to run outside it. The head,
    # the sampler and users' processors hold up to five copies of the logits between them.
    return 2 * temporaries + 5 * logits + tables + passed


class Forward:
    """The model's body, from tokens to hidden states, on this rank's stage."""

    def __init__(
        self,
        config: VllmConfig,
        device: Device,
        stage: Stage,
        plan: KVCacheConfig,
        partition: Partition,
    ) -> None:
        self._config, self._device, self._partition = config, device, partition
        groups = kv_cache.layer_groups(config, plan)
        self._groups = {name: groups[name] for name in kv_cache.paged_layers(config)}
        ranks, spread = partition.ranks, partition.spread
        usual = decoding_rows(config) if stage.most_draws else partition.modes[-1].most_rows
        sizes = device.graph_sizes(spread.own_rows(usual))
        # Attention may count a block for each row of padding, and want no more than there are.
        most = plan.num_blocks // spread.row_senders if self._groups else math.inf
        self._graph_sizes = ranks.stage_peers.common(n for n in sizes if n <= most)
        largest, unit = max(self._graph_sizes, default=0), max(m.unit for m in partition.modes)
        room = room_of(config, device, partition)._replace(decoding_rows=largest + -largest % unit)
        shapes = kv_cache.group_shapes(config, plan, device)
        # By whether a mode has the ring.
        self.inputs: dict[bool, InputBuffers | SplitBuffers] = {
            ring: SplitBuffers(spread, shapes, room, ring)
            if spread.is_on
            else InputBuffers(shapes, room)
            for ring in {mode.ring for mode in partition.modes}
        }
        if spread.has_ring:
            allocate_ring_cache(config, device, room)
        self._stage, self.layers = stage, LayerFeeds(config, plan, spread, room, stage.drafts)
        self._feeds = [*stage.feeds, *self.layers.feeds]
        self._pipe = Pipe(ranks.pipeline)
        self._peers = Peers() if partition.rows_may_differ else partition.body_peers
        self.head = None
        if ranks.is_last_stage and ranks.context.rank == 0 and stage.most_draws:
            self.head = Head(stage.logits, device, stage.most_draws, partition.head_peers)
        self.graphs: dict[str, GraphedPass] = {}

    @torch.no_grad()
    def capture(self) -> None:
        modes, fewest = self._partition.modes, 1
        for mode in modes:
            sizes = [n for n in self._graph_sizes if fewest <= n <= mode.most_rows]
            self._capture(mode, [] if mode.ring else sizes)
            fewest = mode.most_rows + 1
        # The head reads the hidden states where the replay of the largest steps leaves them.
        largest, most_rows = self.graphs[modes[-1].name], modes[-1].most_rows
        if self.head and largest.covers(most_rows):
            with ops.use_kernels(ops.alone(self._device.kernels)):
                self.graphs["head"] = self.head.capture(largest.result(most_rows))
        # If all steps are padded to one size, there is nothing to agree on.
        if self.padded(1) == self.padded(most_rows, modes[-1].ring):
            self._peers = Peers()

    def run(self, step: Step, given: States | None = None) -> States:
        """A step without rows computes one that leaves no trace, and no other stage hears of it.

        A drafter is `given` a state for each row. The result is valid until the next call.
        """
        spread = self._partition.spread
        own_rows = spread.own_rows(step.rows)
        mode, rows = self.padded(*self._peers.most(own_rows or 1, spread.takes_ring(step)))
        body = self.graphs.get(mode.name)
        if body and rows in body.buckets and self._replays_only_by_row(body, step):
            step = step.by_row()
        places = self.fill(mode, step, rows)
        if own_rows and (received := self._stage.received) is not None:
            if given:
                self._feed(received, given, places)
            else:
                self._pipe.receive(received[:own_rows])
        if replays := body and body.covers(rows):
            # One of vLLM's own operators may look for its layer there.
            with self.context(mode, rows) if body.host_stages else nullcontext():
                hidden = body(rows)
        else:
            hidden = self._eager(mode, rows)

        if self.head:
            self.head.places = places
            if not self.head.graph:
                self.head.hidden = hidden
            elif not replays or mode is not self._partition.modes[-1]:
                self.head.hidden[: len(hidden)] = hidden
        elif own_rows and not self._partition.ranks.is_last_stage:
            self._pipe.send(hidden[:own_rows])
        return States(hidden, places)

    def fill(self, mode: Mode, step: Step, rows: int) -> Sequence[int]:
        """Returns where each row of the step lies in the result."""
        places = self.inputs[mode.ring].fill(step, rows)
        for feed in self._feeds:
            feed.fill(Deal(step, rows, places, self._partition.spread.rows))
        return places

    @property
    def agrees_on_rows(self) -> bool:
        return bool(self._peers)

    def padded(self, rows: int, ring: int = False) -> tuple[Mode, int]:
        """How a step runs, and on how many rows."""
        mode = next(m for m in self._partition.modes if rows <= m.most_rows and m.ring >= ring)
        body = self.graphs.get(mode.name)
        return mode, body.padded(rows) if body else rows + -rows % mode.unit

    def context(self, mode: Mode, rows: int) -> AbstractContextManager[Any]:
        inputs = self.inputs[mode.ring].view(rows)
        layers = {name: inputs.groups[group] for name, group in self._groups.items()}
        return step_context(
            self._config,
            layers | self.layers.view(rows),
            ExpertInputs(inputs.keys, mode.all_to_all),
        )

    def _replays_only_by_row(self, body: GraphedPass, step: Step) -> bool:
        """A device's graph may hold for drafts only if each looks like a request that decodes."""
        spread = self._partition.spread
        longest = max((len(s.tokens) for s in step.spans), default=0)
        return (
            spread.causal
            and not self.layers.feeds
            and body.replay.short_rows < longest <= spread.short
        )

    def _feed(self, received: Tensor, given: States, places: Sequence[int]) -> None:
        """With the last columns of the states of this rank's rows."""
        ranks, pairs = self._partition.spread.rows, sorted(zip(places, given.places, strict=False))
        if own := [source for place, source in pairs if place % ranks.size == ranks.rank]:
            rows = torch.embedding(given.tensor, torch.tensor(own, device=received.device))
            received[: len(own)] = rows[:, -received.shape[1] :]

    def _capture(self, mode: Mode, sizes: list[int]) -> None:
        buffers, peers = self.inputs[mode.ring], self._partition.ranks.stage_peers
        fed = (tensor for feed in self._feeds for tensor in feed.tensors())
        inputs = [x for x in (*buffers.tensors(), *fed, self._stage.received) if x is not None]

        def idle(rows: int) -> None:
            self.fill(mode, Step(()), rows)
            buffers.fill_idle(rows)

        positions = Positions(buffers.view(1).positions, kv_cache.longest_sequence(self._config))
        with ops.use_kernels(ops.alone(self._device.kernels)):
            body = self.graphs[mode.name] = GraphedPass(
                partial(self._eager, mode),
                inputs,
                mode.most_rows,
                self._device,
                positions,
                idle,
                mode.unit,
                self._partition.rewrite,
            )
        if len(set(peers.gathered((body.holds.tobytes(), body.collectives)))) > 1:
            raise StartupError(
                "The ranks' plans of this model differ in their collectives or in the steps that "
                "they hold for. Pass --enforce-eager."
            )
        body.specialize(sizes, partial(self.fill, mode, Step(())))
        body.buckets = peers.common(body.buckets)

    def _eager(self, mode: Mode, rows: int) -> Tensor:
        inputs = self.inputs[mode.ring].view(rows)
        with self.context(mode, rows):
            return self._stage(inputs.token_ids, inputs.positions)
