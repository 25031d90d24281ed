"""Graph passes for Ascend: put the vendor's fused operators, from `fused_ops.py`, into a graph.

A pass is called with one node, and returns the nodes that take the place of some, or None. Unlike
those of `graph/fusion.py`, a fused operator may round differently from the nodes that it replaces.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import torch

from vllm_piton import ops
from vllm_piton.devices.ascend import fused_ops
from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.ascend.gemm import W8A8_FORMATS
from vllm_piton.devices.ascend.kv_sizes import MLA_HEAD_SIZES
from vllm_piton.devices.ascend.mla import MLACall
from vllm_piton.devices.ascend.weight_formats import AscendFormat
from vllm_piton.graph.ir import Buffer, Graph, Node, NumTokens, Size, View, map_leaves, resolve
from vllm_piton.graph.patterns import Matcher

aten = torch.ops.aten
Changes = Mapping[Node, list[Node]]
_QKV_HEAD_SIZE = 128
_SWIGLU_WIDTHS = range(64, 10496 + 1, 64)


def _new(dtype: torch.dtype, num_tokens: Size, *sizes: Any) -> View:
    """Return a contiguous view [num_tokens, *sizes] of a new temporary."""
    strides = (prod(sizes[index + 1 :]) * (size > 1) for index, size in enumerate(sizes))
    nbytes = resolve(num_tokens, 1) * prod(sizes) * dtype.itemsize
    buffer = Buffer(NumTokens(nbytes) if isinstance(num_tokens, NumTokens) else nbytes)
    return View(buffer, dtype, 0, (num_tokens, *sizes), (prod(sizes) * bool(nbytes), *strides))


def _is_whole(view: View) -> bool:
    """Whether the view is contiguous, has tokens first, and covers a temporary."""
    if not isinstance(view.shape[0], NumTokens) or view.buffer.storage is not None:
        return False
    if not all(isinstance(size, int) for size in view.shape[1:]):
        return False
    dense = _new(view.dtype, *view.shape)
    return replace(dense, buffer=view.buffer) == view and dense.buffer.nbytes == view.buffer.nbytes


def _quantized(x: View, weight: Any) -> tuple[View, View]:
    """Return views for the results of `quantize_input`."""
    is_dynamic = weight.format == AscendFormat.W8A8_DYNAMIC
    return _new(torch.int8, *x.shape), _new(torch.float32, x.shape[0] if is_dynamic else 0)


class _Fuser(Matcher):
    """The passes, each a method that takes a node."""

    def __init__(self, graph: Graph, chip: Chip, on_host: Container[Node]) -> None:
        super().__init__(graph)
        self._chip, self._on_host = chip, on_host
        self._shared: dict[tuple[Any, ...], Any] = {}

    def _once(self, op: Any, args: tuple[View, ...], result: Any, nodes: list[Node]) -> Any:
        """Return the result of a node that all layers share. The first call adds it to `nodes`."""
        if (op, args) not in self._shared:
            nodes.append(Node(op.overload, args, result))
            self._shared[op, args] = result
        return self._shared[op, args]

    def _rope_factors(self, positions: View, cos_sin: View, nodes: list[Node]) -> Any:
        shape = cos_sin.dtype, positions.shape[0], cos_sin.shape[1]
        factors = _new(*shape), _new(*shape)
        return self._once(fused_ops.rope_factors, (positions, cos_sin), factors, nodes)

    def _are_unchanged(self, *views: View) -> bool:
        return self.graph.mutated.isdisjoint(view.buffer for view in views)

    def _norm_of(self, view: View, reader: Node) -> Node | None:
        """Return the RMSNorm with a weight whose whole result only `reader` reads, as `view`."""
        norm = self.creator(view, ops.rms_norm.overload, only_for=reader)
        if not norm or not _is_whole(view) or norm.args[1] is None:
            return None
        return (
            norm if norm.args[1].dtype == view.dtype and self._are_unchanged(*norm.reads) else None
        )

    def quantize_apart(self, node: Node) -> Changes | None:
        """Split a W8A8 GEMM from the quantization of its input, which other passes then fuse."""
        if node.op not in (ops.linear.overload, ops.gated_linear.overload):
            return None
        x, weight, bias, out_features, last = node.args
        is_gated = node.op is ops.gated_linear.overload
        if weight.format not in W8A8_FORMATS or not (is_gated or last == x.dtype):
            return None
        if not isinstance(x.shape[0], NumTokens):
            return None
        quantized = _quantized(x, weight)
        product = _new(x.dtype, x.shape[0], out_features) if is_gated else node.result
        nodes = [
            Node(fused_ops.quantize_input.overload, (x, weight), quantized),
            Node(fused_ops.int8_linear.overload, (*quantized, weight, bias, x.dtype), product),
        ]
        if is_gated:
            nodes.append(Node(ops.gated_activation.overload, (product, last), node.result))
        return {node: nodes}

    def norm_and_quantize(self, node: Node) -> Changes | None:
        if node.op is not fused_ops.quantize_input.overload:
            return None
        x, weight = node.args
        norm = self.creator(x, ops.add_rms_norm.overload, only_for=node)
        if not norm or norm.result[0] != x or not self._chip.has("npu_add_rms_norm_quant"):
            return None
        if norm.args[2] is None or norm.args[2].dtype != x.dtype:
            return None
        results = *node.result, norm.result[1]
        fused = Node(fused_ops.add_rms_norm_quantize.overload, (*norm.args, weight), results)
        return {norm: [fused], node: []}

    def swiglu_and_quantize(self, node: Node) -> Changes | None:
        if node.op is not fused_ops.quantize_input.overload:
            return None
        gate = self.creator(node.args[0], ops.gated_activation.overload, only_for=node)
        if not gate or (gate.result, gate.args[1]) != (node.args[0], "silu"):
            return None
        linear = self.creator(gate.args[0], fused_ops.int8_linear.overload, only_for=gate)
        if not linear or linear.result != gate.args[0] or linear.args[3] is not None:
            return None
        if {linear.args[2].format, node.args[1].format} != {AscendFormat.W8A8_DYNAMIC}:
            return None
        if linear.result.shape[1] not in _SWIGLU_WIDTHS or not self._chip.has(
            "npu_dequant_swiglu_quant"
        ):
            return None
        fused = Node(fused_ops.int8_swiglu_quantize.overload, linear.args[:3], node.result)
        return {linear: [fused], gate: [], node: []}

    def qkv_norm_and_rope(self, node: Node) -> Changes | None:
        if node.op is not ops.rope_write_kv_cache.overload:
            return None
        query, key, positions, cos_sin, interleaved, value, *cache = node.args
        query_norm, key_norm = self._norm_of(query, node), self._norm_of(key, node)
        if not (query_norm and key_norm) or query_norm.args[2] != key_norm.args[2]:
            return None
        if interleaved or (cos_sin.shape[1], cos_sin.dtype) != (_QKV_HEAD_SIZE, query.dtype):
            return None
        if not self._chip.has("npu_qkv_rms_norm_rope_cache") or not self._are_unchanged(
            positions, cos_sin
        ):
            return None
        num_tokens, num_heads, num_kv_heads = query.shape[0], query.shape[1], key.shape[1]
        all_heads = _new(query.dtype, num_tokens, num_heads + 2 * num_kv_heads, _QKV_HEAD_SIZE)
        qkv = replace(all_heads, buffer=value.buffer)
        parts = query_norm.args[0], key_norm.args[0], value
        heads = (0, num_heads), (num_heads, num_kv_heads), (num_heads + num_kv_heads, num_kv_heads)
        if not _is_whole(qkv) or parts != tuple(_heads_of(qkv, *which) for which in heads):
            return None
        nodes: list[Node] = []
        factors = self._rope_factors(positions, cos_sin, nodes)
        slots = self._once(fused_ops.no_slots, (positions,), _new(torch.int64, num_tokens), nodes)
        new_kv = _new(key.dtype, *key.shape), _new(key.dtype, *key.shape)
        norms = query_norm.args[1], *key_norm.args[1:]
        arguments = qkv, *norms, *factors, slots, num_kv_heads
        nodes.append(Node(fused_ops.qkv_norm_rope.overload, arguments, (node.result, *new_kv)))
        nodes.append(Node(ops.write_kv_cache.overload, (*new_kv, *cache)))
        return {query_norm: [], key_norm: [], node: nodes}

    def mla_prologue(self, node: Node) -> Changes | None:
        """Fuse what vLLM's MLA layer does between its projections and its attention."""
        if node.op is not ops.mla_attention.overload or node in self._on_host:
            return None
        call: Any = MLACall(*node.args)
        readers = self.graph.readers[call.query_rope.buffer]
        if call.log_sum_exp or len(readers) != 3 or not _is_whole(call.out):
            return None
        rotary, copy, _ = readers
        if (rotary.op, copy.op) != (ops.rotary.overload, aten.copy_.default):
            return None
        query_rope, key_rope, positions, cos_sin, interleaved = rotary.args
        writes = self.graph.readers[rotary.result[1].buffer]
        if (query_rope, copy.args[:2]) != (call.query_rope, (query_rope, rotary.result[0])):
            return None
        if len(writes) != 1 or writes[0].op is not ops.write_kv_cache.overload:
            return None
        latent, rotated_key, *cache, _, _, slot_mapping = (write := writes[0]).args
        if not (norm := self._norm_of(latent, write)) or rotated_key != rotary.result[1]:
            return None
        if not interleaved or (cos_sin.shape[1], cos_sin.dtype) != (
            MLA_HEAD_SIZES[1],
            latent.dtype,
        ):
            return None
        kv = replace(norm.args[0], shape=(latent.shape[0], sum(MLA_HEAD_SIZES)))
        tail = replace(
            kv,
            offset=resolve(kv.offset, 0) + MLA_HEAD_SIZES[0],
            shape=(kv.shape[0], MLA_HEAD_SIZES[1]),
        )
        if key_rope != tail.permuted(0, None, 1) or cache != [call.key_cache, call.value_cache]:
            return None
        if (
            not self._are_unchanged(positions, cos_sin)
            or self.graph.readers[call.out.buffer][0] is not node
        ):
            return None
        nodes: list[Node] = []
        factors = self._rope_factors(positions, cos_sin, nodes)
        rotated = _new(query_rope.dtype, *query_rope.shape)
        arguments = query_rope, kv, *norm.args[1:], *factors, *cache, slot_mapping
        nodes.append(Node(fused_ops.mla_prologue.overload, arguments, rotated))
        weights = call.absorb, call.key_up, call.value_up
        inputs = call.query, rotated, *cache, *call.requests, *weights, call.scale, call.causal
        attention = Node(fused_ops.mla_after_prologue.overload, inputs, call.out)
        return {norm: [], rotary: [], copy: [], write: nodes, node: [attention]}

    def scaled_sum(self, node: Node) -> Changes | None:
        """Fold the factor of an MoE layer's routed experts into their sum with the shared ones."""
        if node.op is not aten.add.Tensor or node.kwargs or not isinstance(node.args[1], View):
            return None
        term = node.args[1]
        scaling, *others = self.graph.readers[term.buffer]
        if scaling.op is not aten.mul_.Tensor or others != [node] or not _is_whole(term):
            return None
        if (
            scaling.args[0] != term
            or not isinstance(scaling.args[1], float)
            or node.reads.count(term) != 1
        ):
            return None
        if term.buffer is self.graph.output.buffer or len({x.buffer for x in node.reads}) != 2:
            return None
        return {
            scaling: [],
            node: [Node(node.op, node.args, node.result, {"alpha": scaling.args[1]})],
        }


def _heads_of(x: View, first: int, count: int) -> View:
    strides = x.strides[0], x.strides[1] if count > 1 else 0, x.strides[2]
    shape = x.shape[0], count, x.shape[2]
    return replace(x, offset=first * _QKV_HEAD_SIZE, shape=shape, strides=strides)


_PASSES: tuple[Callable[[_Fuser, Node], Changes | None], ...] = (
    _Fuser.quantize_apart,
    _Fuser.norm_and_quantize,
    _Fuser.swiglu_and_quantize,
    _Fuser.qkv_norm_and_rope,
    _Fuser.mla_prologue,
    _Fuser.scaled_sum,
)


def _reduced_in_place(graph: Graph) -> tuple[Changes, View]:
    """Let each all-reduce overwrite an input that nothing reads later. Also return the output."""
    moved: dict[Buffer, Buffer] = {}

    def relocated(leaf: Any) -> Any:
        return (
            replace(leaf, buffer=moved.get(leaf.buffer, leaf.buffer))
            if isinstance(leaf, View)
            else leaf
        )

    changes = {}
    for node in graph.nodes:
        x = node.args[0] if node.op is ops.all_reduce.overload else None
        is_last_use = (
            x and graph.readers[x.buffer] == [node] and x.buffer is not graph.output.buffer
        )
        if x and is_last_use and _is_whole(x):
            moved[node.result.buffer] = relocated(x).buffer
            arguments = map_leaves(relocated, node.args)
            changes[node] = [Node(fused_ops.all_reduce_in_place.overload, arguments)]
        elif any(view.buffer in moved for view in node.reads):
            args, result, kwargs = map_leaves(
                relocated, (node.args, node.result, dict(node.kwargs))
            )
            changes[node] = [Node(node.op, args, result, kwargs)]
    return changes, relocated(graph.output)


def fuse(graph: Graph, chip: Chip, on_host: Container[Node]) -> tuple[Graph, dict[Node, Node]]:
    """Apply all passes. Also return, for each new graph's node, the node whose place it has."""
    origins = {node: node for node in graph.nodes}

    def changed(changes: Changes, output: View) -> Graph:
        origins.update({new: origins[old] for old, nodes in changes.items() for new in nodes})
        return Graph([new for old in graph.nodes for new in changes.get(old, [old])], output)

    for fusion in _PASSES:
        fuser, changes = _Fuser(graph, chip, on_host), dict[Node, list[Node]]()
        for node in graph.nodes:
            changes |= fusion(fuser, node) or {}
        graph = changed(changes, graph.output)
    return changed(*_reduced_in_place(graph)), origins
