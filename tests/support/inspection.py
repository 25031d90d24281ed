"""Runs in each rank of a test's cluster, and tells what it holds and does."""

import gc
import os
import pickle
import re
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.faults import spoil  # noqa: F401
from vllm_piton import ops
from vllm_piton.batch.step import Step
from vllm_piton.devices.cpu.quantized import is_quantized
from vllm_piton.graph.ir import resolve
from vllm_piton.plugin.config import features
from vllm_piton.plugin.layers.basic import PackedLinearMethod
from vllm_piton.plugin.layers.moe import PackedMoEMethod
from vllm_piton.plugin.loader import load_model
from vllm_piton.plugin.loader.load_model import weight_bytes
from vllm_piton.settings import ENGINES_ON_HOST, parse_settings


class Answering:
    def answer(self, method, folder, arguments):
        name = self.parallel_config.data_parallel_index * 1000 + self.rank
        Path(folder, f"{name:06}").write_bytes(pickle.dumps(globals()[method](self, *arguments)))


def _methods(worker, kind):
    modules = worker.model.named_modules()
    methods = ((name, getattr(each, "quant_method", None)) for name, each in modules)
    return {name: each for name, each in methods if isinstance(each, kind)}


def _collectives(worker, graphed):
    return Counter(
        f"{node.name.removeprefix('piton::')} {worker.ranks.purposes[node.args[-1]]}"
        for node in graphed.plan.graph.nodes
        if node.is_collective
    )


def _broadcast_leads(graphed):
    """For each broadcast, how many other broadcast matrices of its size are used first."""
    nodes = graphed.plan.graph.nodes
    sent = {
        node.args[0].buffer: node.args[0].shape
        for node in nodes
        if node.op is ops.broadcast.overload
    }
    for start, node in enumerate(nodes):
        if node.op is ops.broadcast.overload:
            used = (
                each.args[1][0].buffer for each in nodes[start:] if each.op is ops.linear.overload
            )
            alike = [each for each in used if sent.get(each) == node.args[0].shape]
            yield alike.index(node.args[0].buffer)


def facts(worker):
    graphs = worker.runner.forward.graphs
    linears, experts = _methods(worker, PackedLinearMethod), _methods(worker, PackedMoEMethod)
    return SimpleNamespace(
        shapes={name: (sum(m._widths), m.in_features) for name, m in linears.items()},
        # A slot is all of its storage, and other matrices are cut from larger ones.
        in_slots={
            name
            for name, m in linears.items()
            if m.weights[0][0].untyped_storage().nbytes() < m.weights[0][0].nbytes + 512
        },
        broadcast_leads=[lead for graphed in graphs.values() for lead in _broadcast_leads(graphed)],
        experts={name: (m._count, m._inner) for name, m in experts.items()},
        quantized_layers={
            name for name, m in (linears | experts).items() if is_quantized(m.weights[0])
        },
        weight_bytes=weight_bytes(worker.model),
        cache_bytes=sum(each.nbytes for each in worker.runner.kv_cache.allocations),
        cache_tokens=worker.cache_config.num_gpu_blocks * worker.cache_config.block_size,
        collectives={name: _collectives(worker, graphed) for name, graphed in graphs.items()},
        # For each norm of the body, the share of a step's rows that it computes.
        norm_shares={
            name: [
                resolve(node.reads[0].shape[0], 1) / graphed.token_multiple
                for node in graphed.plan.graph.nodes
                if node.op is ops.add_rms_norm.overload
            ]
            for name, graphed in graphs.items()
        },
        on_host={
            f"{stage.name}: {stage.why_on_host}"
            for graphed in graphs.values()
            for stage in graphed.host_nodes
        }
        | {graphed.why_eager for graphed in graphs.values() if graphed.why_eager},
        syncs_num_tokens=bool(worker.runner.forward._peers),
        cpus=os.sched_getaffinity(0),
        threads=getattr(worker.hardware, "threads", None),
    )


def record(worker):
    """From now on, each step's way, its own rows and its padded rows."""
    forward, worker.steps, worker.spans = worker.runner.forward, [], []

    def recording(ring, buffers, step, rows):
        worker.steps.append((forward.padded(rows, ring)[0].name, step.num_tokens, rows))
        worker.spans.append([len(span.tokens) for span in step.spans])
        return type(buffers).fill(buffers, step, rows)

    for ring, buffers in forward.inputs.items():
        buffers.fill = partial(recording, ring, buffers)
    if "tests.support.ascend.state" in sys.modules:
        sys.modules["tests.support.ascend.state"].npu_state.reset_counters()


def steps(worker):
    return worker.steps


def spans(worker):
    return worker.spans


def cached_tokens(worker):
    """How many keys the first layer has ever been given, in the CPU's panels."""
    keys = next(iter(worker.runner.kv_cache.layers.values())).keys
    return int(keys[:, 0].any(dim=-2).sum())


def break_the_last_rank(worker):
    """vLLM never asks that one for an output."""
    if worker.ranks.coords == (1, 0, 0, 1):
        worker.runner.forward.inputs[False].fill = lambda *_: 1 / 0


def expert_maps(worker):
    maps = (each.exchange.expert_map for each in _methods(worker, PackedMoEMethod).values())
    return [each.physical_to_logical for each in maps]


def count_expert_tokens(worker):
    """From now on, in eager mode, how many rows this rank's experts compute."""
    worker.expert_rows, kernels = 0, worker.hardware.kernels
    experts = kernels["moe_experts"]

    def counting(x, shares, chosen, *rest):
        worker.expert_rows += int((chosen >= 0).sum())
        return experts(x, shares, chosen, *rest)

    kernels["moe_experts"] = counting


def take_expert_tokens(worker):
    rows, worker.expert_rows = worker.expert_rows, 0
    return rows


def emulated_npu(worker):
    from tests.support.ascend.state import npu_state

    groups = worker.ranks.purposes.items()
    return SimpleNamespace(
        index=npu_state.opened,
        calls=+npu_state.calls,
        aside=+npu_state.aside,
        replays=npu_state.replays,
        sent=npu_state.sent,
        megabytes={purpose: ops.process_group(name).megabytes for name, purpose in groups},
    )


def _resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure_loading():
    """For `prepare`."""

    def measured(recipe, *rest):
        # The first load also imports and compiles.
        load(recipe, *rest)
        recipe.config.compilation_config.static_forward_context.clear()
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS")
        model = load(recipe, *rest)
        model.growth = _resident("VmRSS") - before, _resident("VmHWM") - before
        return model

    load, load_model.load_model = load_model.load_model, measured


def loading_memory(worker):
    return weight_bytes(worker.model), *worker.model.growth


def fetch_engine_token(worker):
    return worker.kv_engine_token()


def pause_around_layers(worker, seconds):
    """From now on, a step stands still before and after it tells of a layer."""
    driver = worker.runner.kv_transfer

    def telling(*arguments):
        time.sleep(seconds / 3)
        driver._layer_written(*arguments)
        time.sleep(seconds)

    driver.kernels[ops.layer_written.name] = telling


def registered(worker):
    """The ranges that Mooncake's engine has been given, and those of the cache."""
    caches = worker.runner.kv_cache.allocations
    ranges = sys.modules["vllm_piton.kv_transfer.mooncake"].TransferEngine.ranges
    return ranges, [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in caches]


def slow_down(worker, seconds):
    """From now on, each step takes so much longer."""
    run = worker.runner.forward.run
    worker.runner.forward.run = lambda step: time.sleep(seconds) or run(step)


def slow_down_drafter(worker, seconds):
    forward = worker.runner.spec_decode.drafter.forward
    forward.run = lambda *given: time.sleep(seconds) or type(forward).run(forward, *given)


def record_draft_logits(worker):
    """From now on, a learned drafter's logits, with the tokens and drafts that they follow."""
    speculator, worker.draft_logits = worker.runner.spec_decode.speculator, []

    def recording(logits, draws):
        for row, draw in zip(logits.to("cpu", copy=True), draws, strict=True):
            worker.draft_logits.append((list(draw.request.tokens), list(draw.drafts), row.clone()))
        return guess(logits, draws)

    if worker.runner.spec_decode.drafter:
        guess, speculator.proposer.sample = speculator.proposer.sample, recording


def take_draft_logits(worker):
    guesses, worker.draft_logits = worker.draft_logits, []
    return guesses


def host_work(worker):
    """By graph, what it does not replay natively."""
    return {
        name: each.why_eager or [stage.name for stage in each.host_nodes]
        for name, each in worker.graphs.items()
    }


def are_quantized(worker):
    """Whether the layers of the target, and of the drafter, hold codes."""

    def holds_codes(model):
        layers = (each for name, each in model.named_modules() if "self_attn" in name)
        methods = (getattr(each, "quant_method", None) for each in layers)
        return any(is_quantized(w) for each in methods for w in getattr(each, "weights", ()))

    return [holds_codes(part.model) for part in worker.models.parts]


def page_bytes(worker):
    """Of one block of each layer."""
    layers = worker.runner.kv_cache.layers.values()
    return sum(view[0].nbytes for layer in layers for view in layer.views)


def allocated(worker):
    return sys.modules["torch_npu"].npu.memory_allocated()


def demand(worker):
    return worker.demand


def shape_of(worker, parameter):
    return tuple(dict(worker.model.named_parameters())[parameter].shape)


def class_of_model(worker):
    return type(worker.model).__name__


def announces_each_layer(worker):
    """Whether a step tells the connector of every layer as soon as it is cached."""
    transfer, told = worker.runner.kv_transfer, []
    with torch.inference_mode():
        noting = {ops.layer_written.name: lambda keys, name: told.append(name)}
        with ops.use_kernels({**ops.with_dummy_collectives(transfer.kernels), **noting}):
            worker.runner.forward.run(Step(()))
    return told == list(worker.runner.kv_cache.layers)


def features_on(worker, names):
    """Whether the engine has all of these, and has a plan unless it is eager."""
    config, settings = worker.vllm_config, parse_settings(worker.vllm_config.additional_config)
    known = (each for each in vars(features).values() if isinstance(each, features.Feature))
    on = {each.name for each in known if each.is_on(config, settings)}
    # vLLM tells each engine of a dense model that it is the only one.
    if ENGINES_ON_HOST in config.additional_config:
        on.add(features.DP.name)
    replays = bool(worker.graphs) and not any(each.why_eager for each in worker.graphs.values())
    return on >= set(names) and replays != (features.EAGER.name in names)
