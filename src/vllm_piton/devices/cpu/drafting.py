"""The CPU's `DeviceDrafting`. All of a step's draft passes are one native call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from vllm_piton.devices.cpu import _native, draft_weights
from vllm_piton.devices.cpu.lowering import record
from vllm_piton.devices.cpu.quantized import Allocate
from vllm_piton.devices.cpu.weights import CompressedPanels, FloatPanels
from vllm_piton.devices.interface.drafting import DecodeInputs, DraftedWeight, StopRule
from vllm_piton.graph.ir import View
from vllm_piton.graph.replay import GraphedPass, gemm_weight_of
from vllm_piton.ops import PackedWeight, layer_written


class CpuDraftLoop:
    """Replays a model's graphs with other weights, in the arenas of the exact ones."""

    def __init__(
        self,
        runtime: _native.Runtime,
        graphs: Sequence[GraphedPass],
        copies: Mapping[int, PackedWeight],
        inputs: DecodeInputs,
        sample_positions: Tensor,
    ) -> None:
        self._runtime, self._lm_head = runtime, graphs[-1]
        # The native objects point into these.
        self._alive = graphs, copies, inputs, sample_positions
        self._programs = [self._record(graph, copies) for graph in graphs]
        positions, size = [*inputs.positions, sample_positions], len(inputs.token_ids)
        self._inputs = _native.DecodeInputs(
            inputs.token_ids, inputs.seq_lens, [x[:size] for x in positions]
        )
        for group in inputs.groups:
            self._inputs.add_group(*group)
        # The sampled tokens and their margins, for each number of requests.
        self._results = [
            (torch.empty(n, dtype=torch.int64), torch.empty(n, dtype=torch.float32))
            for n in range(size + 1)
        ]

    def run(
        self, sampling: Sequence[Tensor], penalties: Sequence[Tensor], rule: StopRule
    ) -> list[list[tuple[int, int]]]:
        num_reqs = len(rule.max_lengths)
        logits, results = self._lm_head.result(num_reqs), self._results[num_reqs]
        sampler = _native.Program(self._runtime, num_reqs)
        if penalties:
            sampler.penalize(*map(to_dlpack, (logits, *penalties)))
        sampler.sample_with_margins(*map(to_dlpack, (*results, logits, *sampling)))
        sampled, margins = map(to_dlpack, results)
        return _native.draft([*self._programs, sampler], self._inputs, sampled, margins, *rule)

    def _record(self, graph: GraphedPass, copies: Mapping[int, PackedWeight]) -> _native.Program:
        program = _native.Program(self._runtime, graph.plan.capacity)
        for node in graph.plan.graph.nodes:
            # The KV connector must not hear of a KV cache write that the exact weights will redo.
            if node.op is layer_written.overload:
                continue
            weight = gemm_weight_of(node, graph.plan)
            if copy := weight and copies.get(weight.data.data_ptr()):
                x, _, *rest = node.args
                node = replace(node, args=(x, copy.map_tensors(View.of_constant), *rest))
            record(node, graph.plan, program, {})
        return program


class CpuDrafting:
    """Copies float weights into memory from `allocate`."""

    def __init__(self, runtime: _native.Runtime, allocate: Allocate) -> None:
        self._runtime, self._allocate = runtime, allocate

    def copy_bytes(self, weight: DraftedWeight) -> int | None:
        is_float = isinstance(weight.weight, FloatPanels | CompressedPanels)
        return draft_weights.copy_bytes(weight) if is_float else None

    def copy(self, weight: DraftedWeight) -> PackedWeight:
        return draft_weights.requantize(self._runtime, self._allocate, weight)

    def build_loop(
        self,
        model: GraphedPass,
        lm_head: GraphedPass,
        copies: Mapping[int, PackedWeight],
        inputs: DecodeInputs,
        sample_positions: Tensor,
    ) -> CpuDraftLoop:
        return CpuDraftLoop(self._runtime, (model, lm_head), copies, inputs, sample_positions)
