"""The forward pass from tokens to hidden states: input preparation, graph replay or eager mode."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton import ops
from vllm_piton.attention_metadata.builder import TokenLayout
from vllm_piton.attention_metadata.per_token import MRopePositionsBuilder
from vllm_piton.batch.inputs import BufferLimits, InputBuffers
from vllm_piton.batch.staging_buffer import StagingBuffer, StagingGroup
from vllm_piton.batch.step import HiddenStates, Step
from vllm_piton.devices.interface.device import MIN_THREADED_TOKENS, Device
from vllm_piton.devices.interface.drafting import DecodeInputs
from vllm_piton.errors import StartupError
from vllm_piton.graph.capture import MAX_TRACE_TOKENS
from vllm_piton.graph.replay import GraphedPass, Positions
from vllm_piton.parallel.context.inputs import ContextParallelBuffers
from vllm_piton.parallel.modes import StepMode
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.pipeline import PipelineLink
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.attention.metadata import LayerMetadataBuilders
from vllm_piton.plugin.config.mindspore_registry import is_mindspore
from vllm_piton.plugin.forward.lm_head import LmHead
from vllm_piton.plugin.forward.model_call import ModelCall, is_pooling
from vllm_piton.plugin.forward.parallel_setup import ParallelSetup, max_num_decode_tokens
from vllm_piton.plugin.layers.moe import EPMetadata
from vllm_piton.plugin.layers.step_context import step_context
from vllm_piton.settings import parse_settings


def buffer_limits_of(config: VllmConfig, device: Device, parallel: ParallelSetup) -> BufferLimits:
    """Return input buffer sizes for this rank's largest step and for graph capture's dummy runs."""
    token_multiple = max(mode.token_multiple for mode in parallel.modes)
    max_num_tokens = max(parallel.modes[-1].max_num_tokens, MAX_TRACE_TOKENS * token_multiple)
    max_num_reqs = config.scheduler_config.max_num_seqs
    return BufferLimits(
        max_num_tokens,
        max_num_reqs,
        device.torch_device,
        has_routing_positions=parallel.has_expert_exchange,
    )


def graph_sizes(config: VllmConfig, device: Device, parallel: ParallelSetup) -> list[int]:
    """Return the token counts for which the device would prepare fixed-shape graphs."""
    largest = (
        parallel.modes[-1].max_num_tokens if is_pooling(config) else max_num_decode_tokens(config)
    )
    return device.graph_sizes(parallel.context_parallel.num_local_tokens(largest))


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


class PreparedInputs(NamedTuple):
    """A step whose tensors are in the input buffers, until the next `Forward.prepare_inputs`."""

    mode: StepMode
    # This rank's share of the step's tokens, without and with padding.
    num_tokens: int
    num_padded_tokens: int
    # Where each token of the step will be in the output.
    token_indices: Sequence[int]
    # Whether the step is padded for a device's fixed-shape graph, and may replay it.
    is_bucket: bool


class Forward:
    """Runs this rank's layers of one model, the target or a drafter, on a step.

    Owns the input buffers and the captured graphs. `lm_head` is None on a rank that computes no
    logits, and for a pooling model.
    """

    def __init__(
        self,
        config: VllmConfig,
        device: Device,
        call: ModelCall,
        kv_cache_config: KVCacheConfig,
        parallel: ParallelSetup,
    ) -> None:
        self._config, self._device, self._call, self._parallel = config, device, call, parallel
        group_ids = kv_cache.layer_group_ids(config, kv_cache_config)
        ranks, context_parallel, modes = parallel.ranks, parallel.context_parallel, parallel.modes
        sizes = graph_sizes(config, device, parallel)
        # An attention kernel may count a block for each padding token, and refuse more than exist.
        max_size = (
            kv_cache_config.num_blocks // context_parallel.num_query_ranks
            if kv_cache.paged_attention_layers(config)
            else math.inf
        )
        self._graph_sizes = ranks.stage_peers.intersection(n for n in sizes if n <= max_size)
        largest = max(self._graph_sizes, default=0)
        token_multiple = max(mode.token_multiple for mode in modes)
        limits = buffer_limits_of(config, device, parallel)._replace(
            max_num_decode_tokens=_rounded_up(largest, token_multiple)
        )
        shapes = kv_cache.group_shapes(config, kv_cache_config, device)
        # A step writes no KV for cross-attention.
        cross = {group_ids[name] for name in kv_cache.cross_attention_layers(config)}
        written = {group_id: shape for group_id, shape in shapes.items() if group_id not in cross}
        # Keyed by whether the mode uses ring attention.
        self.inputs: dict[bool, InputBuffers | ContextParallelBuffers] = {
            ring: ContextParallelBuffers(context_parallel, written, limits, ring)
            if context_parallel.is_on
            else InputBuffers(written, limits)
            for ring in {mode.ring for mode in modes}
        }
        self.layer_metadata = LayerMetadataBuilders(
            config, kv_cache_config, shapes, context_parallel, limits, call.is_drafter
        )
        self._builders = [*call.metadata_builders, *self.layer_metadata.builders]
        # The most tokens that a rank brings to an MoE layer, or 0 if all bring equally many.
        self._dp_num_tokens = StagingBuffer("i", 1)
        owners = *self.inputs.values(), *self._builders
        self._step_inputs = [x for owner in owners for x in owner.inputs()]
        self._staging = StagingGroup(self._step_inputs, device.copies)
        # A step is padded to a bucket only if no request has more tokens in it.
        self._max_bucket_query_len, self._pads_all_steps = 0, False
        self._pipeline = PipelineLink(ranks.pp_group)
        self._peers = Peers() if parallel.num_tokens_may_differ else parallel.forward_peers
        self.lm_head = None
        if ranks.is_last_stage and ranks.pcp_group.rank == 0 and not is_pooling(config):
            self.lm_head = LmHead(
                call.compute_logits,
                device,
                call.max_num_logits,
                parallel.lm_head_peers,
                call.logit_input,
            )
        self.graphs: dict[str, GraphedPass] = {}

    @torch.no_grad()
    def capture(self) -> None:
        """Capture a graph for each step mode, and one for the `lm_head`, into `graphs`."""
        modes, min_size = self._parallel.modes, 1
        for mode in modes:
            sizes = [n for n in self._graph_sizes if min_size <= n <= mode.max_num_tokens]
            self._capture_mode(mode, [] if mode.ring else sizes)
            min_size = mode.max_num_tokens + 1
        # The lm_head reads the output buffer of the last mode's graph, which saves a copy.
        last_graph, max_num_tokens = self.graphs[modes[-1].name], modes[-1].max_num_tokens
        if self.lm_head and last_graph.covers(max_num_tokens):
            with ops.use_kernels(ops.with_dummy_collectives(self._device.kernels)):
                self.graphs["lm_head"] = self.lm_head.capture(last_graph.result(max_num_tokens))
        self._max_bucket_query_len = self._longest_replayed_query()
        # If all steps are padded to one size, DP ranks need not exchange their token counts.
        if self._peers and self.padded(1) == self.padded(max_num_tokens, modes[-1].ring):
            self._peers, self._pads_all_steps = Peers(), True

    def prepare_inputs(
        self, step: Step, hidden_states: HiddenStates | None = None
    ) -> PreparedInputs:
        """Choose the step's mode and padding, with any DP peers, and fill the input buffers.

        A later PP stage receives its hidden states here. An EAGLE or MTP drafter takes
        `hidden_states`, one for each token of the step. An empty step becomes one dummy token, with
        no KV write and no PP receive or send.
        """
        context_parallel = self._parallel.context_parallel
        num_tokens = context_parallel.num_local_tokens(step.num_tokens)
        limit = self._max_bucket_query_len
        has_long_query = bool(limit) and step.max_query_len > limit
        max_num_tokens, ring, has_long_query = self._peers.all_reduce_max(  # type: ignore[assignment]
            num_tokens or 1, context_parallel.uses_ring(step), has_long_query
        )
        to_bucket = self._pads_all_steps or not has_long_query
        mode, num_padded_tokens = self.padded(max_num_tokens, ring, to_bucket)
        graph, dp_num_tokens = self.graphs.get(mode.name), 0
        is_bucket = False
        if graph and to_bucket and num_padded_tokens in graph.buckets:
            is_bucket = True
            step = step.split_by_token() if self._must_split_by_token(graph, step) else step
        elif mode in self._parallel.uneven_modes:
            # Each TP rank sends only its share of the tokens by all-to-all.
            dp_num_tokens = num_padded_tokens // (mode.token_multiple if mode.all_to_all else 1)
            num_padded_tokens = _rounded_up(num_tokens or 1, mode.token_multiple)
        token_indices = self.fill(mode, step, num_padded_tokens, dp_num_tokens)
        if num_tokens and (buffer := self._call.input_hidden_states) is not None:
            if hidden_states:
                self._copy_hidden_states(buffer, hidden_states, token_indices)
            else:
                self._pipeline.receive(buffer[:num_tokens])
        return PreparedInputs(mode, num_tokens, num_padded_tokens, token_indices, is_bucket)

    def token_ids(self, inputs: PreparedInputs) -> Tensor:
        """Return the buffer with this rank's token ids of a prepared step, on the device."""
        return self.inputs[inputs.mode.ring].token_ids[: inputs.num_padded_tokens]

    def replays(self, inputs: PreparedInputs) -> bool:
        """Return whether `run` replays a graph for this step, and does not run it eagerly."""
        graph = self.graphs.get(inputs.mode.name)
        return graph is not None and graph.covers(inputs.num_padded_tokens)

    def run(self, inputs: PreparedInputs, wanted: Sequence[int] | None = None) -> HiddenStates:
        """Run the model, by graph replay if possible, and return the step's hidden states.

        The result is valid until the next call. A PP stage other than the last also sends it on.
        If `wanted` lists the last tokens of some requests, other hidden states may be anything.
        """
        mode, num_tokens, num_padded_tokens, token_indices, is_bucket = inputs
        if not self._parallel.ranks.is_last_stage or self._parallel.context_parallel.is_on:
            wanted = None
        graph = self.graphs.get(mode.name)
        if graph and graph.covers(num_padded_tokens):
            # A host node may be one of vLLM's operators, which reads the forward context.
            with self.context(mode, num_padded_tokens) if graph.host_nodes else nullcontext():
                output = graph(num_padded_tokens, is_bucket or not graph.buckets, wanted)
        # MindSpore's operators have threads of their own.
        elif num_padded_tokens < MIN_THREADED_TOKENS or is_mindspore(self._config.model_config):
            output = self._run_eager(mode, num_padded_tokens)
        else:
            output = self._device.on_all_cores(partial(self._run_eager, mode, num_padded_tokens))
        if num_tokens and not self._parallel.ranks.is_last_stage:
            self._pipeline.send(output[:num_tokens])
        return HiddenStates(output, token_indices)

    def fill(
        self, mode: StepMode, step: Step, num_padded_tokens: int, dp_num_tokens: int = 0
    ) -> Sequence[int]:
        """Write and upload all of the step's inputs. Return each token's output index."""
        if self._parallel.uneven_modes:
            self._dp_num_tokens.write([dp_num_tokens])
        token_indices = self.inputs[mode.ring].fill(step, num_padded_tokens)
        pcp_group = self._parallel.context_parallel.pcp_group
        for builder in self._builders:
            builder.fill(TokenLayout(step, num_padded_tokens, token_indices, pcp_group))
        self._staging.upload()
        return token_indices

    def fill_for_drafts(self, step: Step) -> None:
        """Write the inputs of a decode step whose every token gets logits, for a `DraftLoop`."""
        assert self.lm_head
        self.fill(self._parallel.modes[-1], step, step.num_tokens)
        self.lm_head.select(range(step.num_tokens))

    def decode_inputs(self, num_reqs: int) -> DecodeInputs:
        """Return the buffers in which a `DraftLoop` advances up to `num_reqs` requests."""
        buffers = self.inputs[False]
        assert isinstance(buffers, InputBuffers)
        mrope = (x.view(num_reqs) for x in self._builders if isinstance(x, MRopePositionsBuilder))
        return buffers.for_decode(num_reqs, [axis for axes in mrope for axis in axes])

    @property
    def syncs_num_tokens(self) -> bool:
        """Whether DP ranks all-reduce their token counts before each forward pass."""
        return bool(self._peers)

    def padded(
        self, num_tokens: int, ring: int = False, to_bucket: bool = True
    ) -> tuple[StepMode, int]:
        """Return the mode and the padded token count for `num_tokens`, with or without the ring."""
        mode = next(
            mode
            for mode in self._parallel.modes
            if num_tokens <= mode.max_num_tokens and mode.ring >= ring
        )
        if to_bucket and (graph := self.graphs.get(mode.name)):
            return mode, graph.padded_num_tokens(num_tokens)
        return mode, _rounded_up(num_tokens, mode.token_multiple)

    def context(self, mode: StepMode, num_padded_tokens: int) -> AbstractContextManager[Any]:
        """Return vLLM's forward context, with each layer's metadata from the input buffers."""
        inputs = self.inputs[mode.ring].view(num_padded_tokens)
        return step_context(
            self._config,
            self.layer_metadata.view(num_padded_tokens, inputs.groups),
            EPMetadata(inputs.routing_positions, mode.all_to_all, self._dp_num_tokens.tensor),
        )

    def _longest_replayed_query(self) -> int:
        """Return the most tokens of one request in a step that a bucket serves, or 0 without any.

        By default that is a decode with its drafts. A prefill keeps the device busy without a
        fixed-shape graph, and would only pay for the padding.
        """
        limits = [graph.replay.max_query_len for graph in self.graphs.values() if graph.buckets]
        if not limits:
            return 0
        max_decode_len = self._parallel.context_parallel.max_decode_len
        longest = max(min(limits), max_decode_len if self._can_split_by_token else 1)
        settings = parse_settings(self._config.additional_config)
        replays_prefills = is_pooling(self._config) or settings.npu_graph_prefills
        return longest if replays_prefills else min(longest, max_decode_len)

    @property
    def _can_split_by_token(self) -> bool:
        return self._parallel.context_parallel.causal and not self.layer_metadata.builders

    def _must_split_by_token(self, graph: GraphedPass, step: Step) -> bool:
        """Whether the device's graph can verify drafts only if each looks like a decode request."""
        max_decode_len = self._parallel.context_parallel.max_decode_len
        if graph.replay.max_query_len >= max_decode_len or not self._can_split_by_token:
            return False
        return graph.replay.max_query_len < step.max_query_len <= max_decode_len

    def _copy_hidden_states(
        self, buffer: Tensor, hidden_states: HiddenStates, token_indices: Sequence[int]
    ) -> None:
        """Copy the last columns of `hidden_states` into `buffer`, for this PCP rank's tokens."""
        group = self._parallel.context_parallel.pcp_group
        pairs = sorted(zip(token_indices, hidden_states.token_indices, strict=False))
        if sources := [source for index, source in pairs if index % group.size == group.rank]:
            (indices,) = self._device.copies.upload(torch.tensor(sources))
            local = torch.embedding(hidden_states.tensor, indices)
            buffer[: len(sources)] = local[:, -buffer.shape[1] :]

    def _capture_mode(self, mode: StepMode, sizes: list[int]) -> None:
        buffers, peers = self.inputs[mode.ring], self._parallel.ranks.stage_peers
        changing = *self._step_inputs, self._dp_num_tokens, self._call.input_hidden_states
        inputs = [x if isinstance(x, Tensor) else x.tensor for x in changing if x is not None]

        def fill_dummy(num_tokens: int) -> None:
            self.fill(mode, Step(()), num_tokens)
            buffers.fill_dummy(num_tokens)
            self._staging.upload()

        positions = Positions(buffers.view(1).positions, kv_cache.max_seq_len(self._config))
        with ops.use_kernels(ops.with_dummy_collectives(self._device.kernels)):
            graph = self.graphs[mode.name] = GraphedPass(
                partial(self._run_eager, mode),
                inputs,
                mode.max_num_tokens,
                self._device,
                positions,
                fill_dummy,
                mode.token_multiple,
                self._parallel.rewrite_graph,
            )
        if len(set(peers.all_gather_object((graph.replayable.tobytes(), graph.collectives)))) > 1:
            raise StartupError(
                "The ranks' captured graphs of this model differ in their collectives, or in the "
                "token counts that they can replay. Pass --enforce-eager."
            )
        graph.specialize(sizes, partial(self.fill, mode, Step(())))
        graph.buckets = peers.intersection(graph.buckets)

    def _run_eager(self, mode: StepMode, num_padded_tokens: int) -> Tensor:
        inputs = self.inputs[mode.ring].view(num_padded_tokens)
        with self.context(mode, num_padded_tokens):
            return self._call(inputs.token_ids, inputs.positions)
