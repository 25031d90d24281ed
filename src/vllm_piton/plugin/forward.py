"""Runs vLLM's model code on a step, or replays it."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton import ops
from vllm_piton.batch.inputs import InputBuffers
from vllm_piton.batch.step import Step
from vllm_piton.devices.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.graph.capture import TRACE_ROWS
from vllm_piton.graph.replay import GraphedPass, Positions
from vllm_piton.parallel.modes import Mode
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.relay import Pipe
from vllm_piton.plugin import cache
from vllm_piton.plugin.experts import ExpertInputs
from vllm_piton.plugin.head import Head
from vllm_piton.plugin.partition import Partition
from vllm_piton.plugin.stage import Stage, step_context
from vllm_piton.sampling.scores import PROMPT_ROWS


def most_draws(config: VllmConfig) -> int:
    """The most rows that have logits at one time."""
    draws = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
    return min(max(draws, PROMPT_ROWS), config.scheduler_config.max_num_batched_tokens)


@torch.no_grad()
def worst_step_bytes(
    config: VllmConfig, device: Device, model: nn.Module, partition: Partition
) -> int:
    capacity = partition.modes[-1].most_rows
    zeros = torch.zeros(capacity, dtype=torch.int64, device=device.torch_device)
    stage, padding = Stage(config, model, partition.ranks, capacity, zeros.device), zeros - 1

    def run(mode: Mode, units: int) -> None:
        rows = units * mode.unit
        with step_context(config, None, ExpertInputs(padding[:rows, None], mode.all_to_all)):
            stage(zeros[:rows], zeros[:rows])

    with ops.use_kernels(ops.alone(device.kernels)):
        temporaries = sum(
            device.peak_bytes(partial(run, mode), mode.most_rows // mode.unit)
            for mode in partition.modes
        )
    logits = most_draws(config) * config.model_config.get_vocab_size() * 4
    # Cosines and sines for every position, apart and joined. A latent head's width covers those,
    # and one head's expanded keys and values too.
    model_config = config.model_config
    widths = model_config.get_head_size() * (1 if model_config.use_mla else 4)
    tables = model_config.max_model_len * widths * 4 * len(partition.modes)
    # What the stage receives, and what is on its way to the next.
    passed = (
        2 * capacity * model_config.get_hidden_size() * 4 * (partition.ranks.layout.pipeline - 1)
    )
    # The temporaries count twice, for an arena and for a step that has to run outside it. The head,
    # the sampler and users' processors hold up to five copies of the logits between them.
    return 2 * temporaries + 5 * logits + tables + passed + device.scratch_bytes


class Forward:
    """The model's body, from tokens to hidden states, on this rank's stage."""

    def __init__(
        self,
        config: VllmConfig,
        device: Device,
        model: nn.Module,
        plan: KVCacheConfig,
        partition: Partition,
    ) -> None:
        self._config, self._device, self._partition = config, device, partition
        self._groups = cache.layer_groups(config, plan)
        ranks, scheduling = partition.ranks, config.scheduler_config
        decoding = scheduling.max_num_seqs * (1 + config.num_speculative_tokens)
        sizes = device.graph_sizes(min(decoding, scheduling.max_num_batched_tokens))
        # Attention may count a block for each row of padding, and want no more than there are.
        self._graph_sizes = ranks.stage_peers.common(n for n in sizes if n <= plan.num_blocks)
        unit = max(mode.unit for mode in partition.modes)
        capacity = max(partition.modes[-1].most_rows, TRACE_ROWS * unit)
        largest = max(self._graph_sizes, default=0)
        self.inputs = InputBuffers(
            capacity,
            scheduling.max_num_seqs,
            cache.group_shapes(config, plan),
            device.torch_device,
            largest + -largest % unit,
            partition.exchanges_experts,
        )
        self._stage = Stage(config, model, ranks, capacity, device.torch_device)
        self._pipe, self._peers = Pipe(ranks.pipeline), partition.body_peers
        self.head = None
        if ranks.is_last_stage:
            self.head = Head(model, device, most_draws(config), partition.head_peers)
        self.graphs: dict[str, GraphedPass] = {}

    @torch.no_grad()
    def capture(self) -> None:
        modes, fewest = self._partition.modes, 1
        for mode in modes:
            self._capture(mode, [n for n in self._graph_sizes if fewest <= n <= mode.most_rows])
            fewest = mode.most_rows + 1
        # The head reads the hidden states where the replay of the largest steps leaves them.
        largest, most_rows = self.graphs[modes[-1].name], modes[-1].most_rows
        if self.head and largest.covers(most_rows):
            with ops.use_kernels(ops.alone(self._device.kernels)):
                self.graphs["head"] = self.head.capture(largest.result(most_rows))
        # If all steps are padded to one size, there is nothing to agree on.
        if self.padded(1) == self.padded(most_rows):
            self._peers = Peers()

    def run(self, step: Step) -> None:
        """A step without rows computes one that leaves no trace, and no other stage hears of it."""
        mode, rows = self.padded(*self._peers.most(step.rows or 1))
        self.inputs.fill(step, rows)
        if step.rows and (received := self._stage.received) is not None:
            self._pipe.receive(received[: step.rows])
        body = self.graphs.get(mode.name)
        if replays := body and body.covers(rows):
            # One of vLLM's own operators may look for its layer there.
            with self.context(mode, rows) if body.host_stages else nullcontext():
                hidden = body(rows)
        else:
            hidden = self._eager(mode, rows)

        if not self.head:
            if step.rows:
                self._pipe.send(hidden[: step.rows])
        elif not self.head.graph:
            self.head.hidden = hidden
        elif not replays or mode is not self._partition.modes[-1]:
            self.head.hidden[:rows] = hidden

    def padded(self, rows: int) -> tuple[Mode, int]:
        """How a step runs, and on how many rows."""
        mode = next(each for each in self._partition.modes if rows <= each.most_rows)
        body = self.graphs.get(mode.name)
        return mode, body.padded(rows) if body else rows + -rows % mode.unit

    def context(self, mode: Mode, rows: int) -> AbstractContextManager[Any]:
        inputs = self.inputs.view(rows)
        layers = {name: inputs.groups[group] for name, group in self._groups.items()}
        return step_context(self._config, layers, ExpertInputs(inputs.keys, mode.all_to_all))

    def _capture(self, mode: Mode, sizes: list[int]) -> None:
        buffers, peers = self.inputs, self._partition.ranks.stage_peers
        inputs = [each for each in (*buffers.tensors(), self._stage.received) if each is not None]
        positions = Positions(buffers.view(1).positions, cache.longest_sequence(self._config))
        with ops.use_kernels(ops.alone(self._device.kernels)):
            body = self.graphs[mode.name] = GraphedPass(
                partial(self._eager, mode),
                inputs,
                mode.most_rows,
                self._device,
                positions,
                buffers.fill_idle,
                mode.unit,
                self._partition.rewrite,
            )
        if len(set(peers.gathered((body.holds.tobytes(), body.collectives)))) > 1:
            raise StartupError(
                "The ranks' plans of this model differ in their collectives or in the steps that "
                "they hold for. Pass --enforce-eager."
            )
        body.specialize(sizes, partial(buffers.fill, Step(())))
        body.buckets = peers.common(body.buckets)

    def _eager(self, mode: Mode, rows: int) -> Tensor:
        inputs = self.inputs.view(rows)
        with self.context(mode, rows):
            return self._stage(inputs.token_ids, inputs.positions)
