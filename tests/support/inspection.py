"""Runs in each rank of a test's cluster, and tells what it holds and does."""

import os
import pickle
import sys
from collections import Counter
from math import prod
from pathlib import Path
from types import SimpleNamespace

from vllm_piton import ops
from vllm_piton.graph.ir import resolve
from vllm_piton.plugin.experts import PackedExperts
from vllm_piton.plugin.layers import PackedMethod
from vllm_piton.plugin.weights import weight_bytes


class Answering:
    def answer(self, method, folder):
        name = self.parallel_config.data_parallel_index * 1000 + self.rank
        Path(folder, f"{name:06}").write_bytes(pickle.dumps(globals()[method](self)))


def _methods(worker, kind):
    modules = worker.model.named_modules()
    methods = ((name, getattr(each, "quant_method", None)) for name, each in modules)
    return {name: each for name, each in methods if isinstance(each, kind)}


def _collectives(worker, graphed):
    nodes = (node for node in graphed.plan.graph.nodes if node.is_collective)
    return [
        (node.name.removeprefix("piton::"), worker.ranks.purposes[node.args[-1]], node)
        for node in nodes
    ]


def _row_bytes(graphed, node):
    """Of the larger side of a collective, for each row of a step."""
    sides = node.reads[0], *node.makes
    sizes = (prod(resolve(n, 1) for n in each.shape) * each.dtype.itemsize for each in sides)
    return max(sizes) / graphed.unit


def facts(worker):
    graphs = worker.runner.forward.graphs
    linears, experts = _methods(worker, PackedMethod), _methods(worker, PackedExperts)
    return SimpleNamespace(
        shapes={name: (sum(m._widths), m.in_features) for name, m in linears.items()},
        addresses={name: m.weights[0][0].data_ptr() for name, m in linears.items()},
        storages={
            name: m.weights[0][0].untyped_storage().data_ptr() for name, m in linears.items()
        },
        experts={name: (m._count, m._inner) for name, m in experts.items()},
        weight_bytes=weight_bytes(worker.model),
        collectives={
            name: Counter(f"{op} {purpose}" for op, purpose, _ in _collectives(worker, graphed))
            for name, graphed in graphs.items()
        },
        traffic={
            name: [
                (op, purpose, _row_bytes(graphed, node))
                for op, purpose, node in _collectives(worker, graphed)
            ]
            for name, graphed in graphs.items()
        },
        # For each norm of the body, the share of a step's rows that it computes.
        norm_shares={
            name: [
                resolve(node.reads[0].shape[0], 1) / graphed.unit
                for node in graphed.plan.graph.nodes
                if node.op is ops.add_rms_norm.overload
            ]
            for name, graphed in graphs.items()
        },
        on_host={
            f"{stage.name}: {stage.why_on_host}"
            for graphed in graphs.values()
            for stage in graphed.host_stages
        }
        | {graphed.why_eager for graphed in graphs.values() if graphed.why_eager},
        agrees_on_rows=bool(worker.runner.forward._peers),
        cpus=os.sched_getaffinity(0),
        threads=getattr(worker.hardware, "threads", None),
    )


def record(worker):
    """From now on, each step's way, its own rows and its padded rows."""
    forward, worker.steps = worker.runner.forward, []
    fill = forward.inputs.fill

    def recording(step, rows):
        worker.steps.append((forward.padded(rows)[0].name, step.rows, rows))
        fill(step, rows)

    forward.inputs.fill = recording
    if "tests.support.ascend.card" in sys.modules:
        sys.modules["tests.support.ascend.card"].card.forget()


def steps(worker):
    return worker.steps


def expert_maps(worker):
    maps = (each.exchange.map for each in _methods(worker, PackedExperts).values())
    return [(list(each.experts), each.load.tolist()) for each in maps]


def count_rows_by_slot(worker):
    """From now on, in eager mode, how many rows this rank's experts compute."""
    worker.expert_rows, kernels = 0, worker.hardware.kernels
    experts = kernels["experts"]

    def counting(x, shares, chosen, *rest):
        worker.expert_rows += int((chosen >= 0).sum())
        return experts(x, shares, chosen, *rest)

    kernels["experts"] = counting


def take_expert_rows(worker):
    rows, worker.expert_rows = worker.expert_rows, 0
    return rows


def emulated_card(worker):
    from tests.support.ascend.card import card

    groups = worker.ranks.purposes.items()
    return SimpleNamespace(
        index=card.opened,
        calls=+card.calls,
        aside=+card.aside,
        replays=card.replays,
        megabytes={purpose: ops.process_group(name).megabytes for name, purpose in groups},
    )
