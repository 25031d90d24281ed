"""Operator fusion: replaces patterns of nodes with single operators that give the same bits.

A fusion is called with one node. It returns a map from nodes to their replacements (None deletes
the node), or None unless its whole pattern matches.
"""

from collections import Counter
from collections.abc import Callable, Mapping

import torch

from vllm_piton import ops
from vllm_piton.graph.folding import drop_unused
from vllm_piton.graph.ir import Graph, Node, View
from vllm_piton.graph.patterns import Matcher, same_elements
from vllm_piton.graph.rope_fusion import rotary_from_parts

aten = torch.ops.aten
Changes = Mapping[Node, Node | None]


def _residual_and_norm(match: Matcher, norm: Node) -> Changes | None:
    if norm.op is not ops.rms_norm.overload:
        return None
    total, *rest = norm.args
    add = match.creator(total, aten.add.Tensor)
    if not add or add.kwargs or len(total.shape) != 2 or not same_elements(add.result, total):
        return None
    terms = [term for term in add.args if isinstance(term, View)]
    if len(terms) != 2 or not all(map(match.graph.is_constant, norm.reads[1:])):
        return None
    if not all(same_elements(term, total) and term.shape == add.result.shape for term in terms):
        return None
    # The fused node takes the addition's place, so that neither term is read later than before.
    terms = [View(t.buffer, t.dtype, t.offset, total.shape, total.strides) for t in terms]
    return {add: Node(ops.add_rms_norm.overload, (*terms, *rest), (norm.result, total)), norm: None}


def _gate_into_linear(match: Matcher, gate: Node) -> Changes | None:
    if gate.op is not ops.gated_activation.overload:
        return None
    product, act_fn = gate.args
    linear = match.creator(product, ops.linear.overload, only_for=gate)
    if not linear or linear.result != product:
        return None
    x, weight, bias, out_features, dtype = linear.args
    if dtype != x.dtype or out_features % (2 * ops.GATE_MULTIPLE):
        return None
    fused = Node(ops.gated_linear.overload, (x, weight, bias, out_features, act_fn), gate.result)
    return {linear: fused, gate: None}


def _rope_and_kv_cache_write(match: Matcher, write: Node) -> Changes | None:
    if write.op is not ops.write_kv_cache.overload:
        return None
    key, *rest = write.args
    rotary = match.creator(key, ops.rotary.overload, only_for=write)
    if not rotary or rotary.result[1] != key or rest[0].buffer is key.buffer:
        return None
    query = rotary.result[0]
    if not match.can_wait(rotary.reads, query, until=write):
        return None
    return {
        rotary: None,
        write: Node(ops.rope_write_kv_cache.overload, (*rotary.args, *rest), query),
    }


_FUSIONS: tuple[tuple[str, Callable[[Matcher, Node], Changes | None]], ...] = (
    ("residual + norm", _residual_and_norm),
    ("GEMM + gated activation", _gate_into_linear),
    ("RoPE from aten operators", rotary_from_parts),
    ("RoPE + KV cache write", _rope_and_kv_cache_write),
)


def fuse(graph: Graph) -> tuple[Graph, Counter[str]]:
    """Apply all fusions. Return the new graph, and how often each fusion applied."""
    counts: Counter[str] = Counter()
    for name, fusion in _FUSIONS:
        match = Matcher(graph)
        changes: dict[Node, Node | None] = {}
        for node in graph.nodes:
            if (replacements := fusion(match, node)) and changes.keys().isdisjoint(replacements):
                changes |= replacements
                counts[name] += 1
        graph = drop_unused(graph.replaced(changes))
    return graph, counts
