"""Hands each step's routed experts to vLLM's auxiliary output connector.

The connector keeps them by block hash, so that a prefix cache hit finds them, and returns them in
the step's output or writes them to an object store.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed.aux_output_connector.connector import AuxOutputConnectorMetadata
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton.batch.step import HiddenStates, Span, Step
from vllm_piton.devices.interface.copies import DeviceCopies
from vllm_piton.plugin.forward.routed_experts import RoutedExpertsRecorder
from vllm_piton.plugin.scheduling.step_messages import StepNotes, StepOutput

# Completes a step's output, which already has its sampled tokens.
AddAuxOutput = Callable[[StepOutput], None]


class _RoutingLayer(nn.Module):
    """Tells the connector that a layer routes tokens: vLLM's `RoutedExpertsCaptureSource`."""

    def __init__(self, layer_id: int) -> None:
        super().__init__()
        self.layer_id, self.capture_fn = layer_id, None


class AuxOutputDriver:
    """The sampling rank's use of the connector.

    The connector hears of a step only when that step's output is read. It therefore sees whole
    steps in order, and a request or the prefix cache can be restarted with a step in flight.
    """

    def __init__(
        self,
        config: VllmConfig,
        kv_cache_config: KVCacheConfig,
        layer_ids: list[int],
        copies: DeviceCopies,
    ) -> None:
        """`layer_ids` are the indices of the decoder layers that have routed experts."""
        self._copies = copies
        self._connector = get_aux_output_connector(
            nn.ModuleList(map(_RoutingLayer, layer_ids)), config
        )
        self._connector.initialize_output_storage(kv_cache_config)
        # Its buffer is replaced by each step's rows on the host, so it never touches the device.
        self._stock_capturer = self._connector._capturer
        self._stock_capturer.device_buffer = torch.empty(0)
        # A dense layer has a row of zeros, unless `compact_layers` leaves it out.
        is_compact = self._stock_capturer.shape_per_token[0] == len(layer_ids)
        self._layer_rows = slice(None) if is_compact else layer_ids

    def start(
        self,
        scheduled: SchedulerOutput,
        step: Step,
        hidden_states: HiddenStates | None,
        recorder: RoutedExpertsRecorder,
    ) -> AddAuxOutput:
        """Start copying the routed experts of the forward pass that gave `hidden_states`.

        Call the result once, on any thread, and before that of the next step.
        """
        updates = [
            *StepNotes.of(scheduled).aux_output_updates,
            scheduled.aux_output_connector_metadata,
        ]
        # The first rows that are stored under a block hash stay, so they must be right.
        spans = [span for span in step.spans if not span.request.has_invalid_blocks]
        if not (hidden_states and spans):
            return partial(self._finish, updates, None)
        indices = [
            index
            for span in spans
            for index in hidden_states.token_indices[
                span.first_index : span.first_index + len(span.tokens)
            ]
        ]
        download = self._copies.download(recorder.snapshot(max(indices) + 1))
        return partial(self._finish, updates, partial(self._add_rows, spans, indices, download))

    def update(self, *updates: AuxOutputConnectorMetadata | None) -> None:
        """Apply the scheduler's news of requests, block hashes and objects to write, in order."""
        for metadata in updates:
            self._connector.begin_step(metadata)

    def close(self) -> None:
        """Finish the pending writes, and free the stored rows."""
        self._connector.close()

    def _finish(
        self,
        updates: Sequence[AuxOutputConnectorMetadata | None],
        add_rows: AddAuxOutput | None,
        output: StepOutput,
    ) -> None:
        self.update(*updates)
        if add_rows:
            add_rows(output)
        # vLLM 0.35 has no object store.
        if hasattr(self._connector, "take_dropped_objects"):
            output.aux_dropped_objects = self._connector.take_dropped_objects()

    def _add_rows(
        self,
        spans: Sequence[Span],
        indices: list[int],
        download: Callable[[], Sequence[Tensor]],
        output: StepOutput,
    ) -> None:
        capturer = self._stock_capturer
        rows = np.zeros((len(indices), *capturer.shape_per_token), capturer.output_dtype_name)
        # LongCat's identity experts are -1 here, and 0 in vLLM.
        rows[:, self._layer_rows] = download()[0].numpy()[indices].clip(min=0)
        capturer.device_buffer = torch.from_numpy(rows)
        batch: Any = SimpleNamespace(
            req_ids=[span.request.id for span in spans],
            num_computed_tokens_np=np.array([span.first_position for span in spans]),
            query_start_loc_np=np.cumsum([0, *(len(span.tokens) for span in spans)]),
        )
        pending = self._connector.prepare_output(batch)
        assert pending, "the sampling rank is the first of its TP group"
        new_tokens = dict(zip(output.req_ids, output.sampled_token_ids, strict=True))
        num_sampled = np.array([len(new_tokens[request_id]) for request_id in batch.req_ids])
        num_points = np.array([len(span.sample_indices) for span in spans])
        # Each sample point but the first follows a draft, and each new token but the first too.
        pending.enqueue_cpu_copy(num_sampled, num_points.clip(min=1) - num_sampled.clip(min=1))
        output.aux_output_connector_output = pending.process_output()
