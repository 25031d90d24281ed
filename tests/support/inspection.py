"""Functions that `Cluster.ask` runs inside each rank, to inspect or instrument its worker."""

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
from tests.support.null_cann import log
from tests.support.packed import is_quantized
from vllm_piton import ops
from vllm_piton.batch.step import Step
from vllm_piton.graph.ir import resolve
from vllm_piton.plugin.config import features
from vllm_piton.plugin.layers.basic import PackedLinearMethod
from vllm_piton.plugin.layers.moe import PackedMoEMethod
from vllm_piton.plugin.loader import load_model
from vllm_piton.plugin.loader.weight_cache.location import cache_folder
from vllm_piton.plugin.loader.weight_memory import weight_bytes
from vllm_piton.settings import ENGINES_ON_HOST, parse_settings


class Answering:
    """The worker extension that runs a function of this module and pickles its result."""

    def answer(self, method, folder, arguments):
        name = self.parallel_config.data_parallel_index * 1000 + self.rank
        Path(folder, f"{name:06}").write_bytes(pickle.dumps(globals()[method](self, *arguments)))


def _methods(worker, kind):
    modules = worker.model.named_modules()
    methods = ((name, getattr(module, "quant_method", None)) for name, module in modules)
    return {name: method for name, method in methods if isinstance(method, kind)}


def draft_counts(worker):
    return worker.runner.draft_counts


def _collectives(worker, graphed):
    return Counter(
        f"{node.name.removeprefix('piton::')} {worker.ranks.purposes[node.args[-1]]}"
        for node in graphed.plan.graph.nodes
        if node.is_collective
    )


def _broadcast_leads(graphed):
    """Yield, for each broadcast, how many same-sized broadcast weights are used before its own."""
    nodes = graphed.plan.graph.nodes
    sent = {
        node.args[0].buffer: node.args[0].shape
        for node in nodes
        if node.op is ops.broadcast.overload
    }
    for start, node in enumerate(nodes):
        if node.op is ops.broadcast.overload:
            used = (
                item.args[1].data.buffer for item in nodes[start:] if item.op is ops.linear.overload
            )
            alike = [item for item in used if sent.get(item) == node.args[0].shape]
            yield alike.index(node.args[0].buffer)


def facts(worker):
    """Return this rank's weight shapes, KV cache size, collectives per graph and CPU placement."""
    graphs = worker.runner.forward.graphs
    linears, experts = _methods(worker, PackedLinearMethod), _methods(worker, PackedMoEMethod)
    return SimpleNamespace(
        shapes={name: (m.out_features, m.in_features) for name, m in linears.items()},
        # A layer-sharding buffer is a whole storage. Other weights are views of larger ones.
        in_slots={
            name
            for name, m in linears.items()
            if m.weights[0].data.untyped_storage().nbytes() < m.weights[0].data.nbytes + 512
        },
        broadcast_leads=[lead for graphed in graphs.values() for lead in _broadcast_leads(graphed)],
        experts={name: (m.num_experts, m.intermediate_size) for name, m in experts.items()},
        quantized_layers={
            name for name, m in (linears | experts).items() if is_quantized(m.weights[0])
        },
        weight_bytes=weight_bytes(worker.model),
        cache_bytes=sum(item.nbytes for item in worker.runner.kv_cache.allocations),
        cache_tokens=worker.cache_config.num_gpu_blocks * worker.cache_config.block_size,
        collectives={name: _collectives(worker, graphed) for name, graphed in graphs.items()},
        # For each norm in the model's backbone, the fraction of a step's tokens that it computes.
        norm_shares={
            name: [
                resolve(node.reads[0].shape[0], 1) / graphed.token_multiple
                for node in graphed.plan.graph.nodes
                if node.op is ops.add_rms_norm.overload
            ]
            for name, graphed in graphs.items()
        },
        on_host={
            f"{node.name}: {node.why_on_host}"
            for graphed in graphs.values()
            for node in graphed.host_nodes
        }
        | {graphed.why_eager for graphed in graphs.values() if graphed.why_eager},
        syncs_num_tokens=worker.runner.forward.syncs_num_tokens,
        cpus=os.sched_getaffinity(0),
        threads=getattr(worker.hardware, "threads", None),
    )


def record(worker):
    """Start recording each step's mode, its token count and its padded token count."""
    forward, worker.steps, worker.spans = worker.runner.forward, [], []

    def recording(ring, buffers, step, num_tokens):
        worker.steps.append((forward.padded(num_tokens, ring)[0].name, step.num_tokens, num_tokens))
        worker.spans.append([len(span.tokens) for span in step.spans])
        return type(buffers).fill(buffers, step, num_tokens)

    for ring, buffers in forward.inputs.items():
        buffers.fill = partial(recording, ring, buffers)
    if "tests.support.ascend.state" in sys.modules:
        sys.modules["tests.support.ascend.state"].npu_state.reset_counters()


def steps(worker):
    """Return the (mode name, num_tokens, padded num_tokens) of each step since `record`."""
    return worker.steps


def spans(worker):
    """Return the query lengths of each step since `record`."""
    return worker.spans


def cached_tokens(worker):
    """Return how many slots of the first layer's K cache were ever written, in the CPU layout."""
    keys = next(iter(worker.runner.kv_cache.layers.values())).keys
    return int(keys[:, 0].any(dim=-2).sum())


def break_the_last_rank(worker):
    """Make the next step fail on a rank that vLLM never asks for an output."""
    if worker.ranks.coords == (1, 0, 0, 1):
        worker.runner.forward.inputs[False].fill = lambda *_: 1 / 0


def expert_maps(worker):
    """Return each MoE layer's physical-to-logical expert map."""
    maps = (x.exchange.expert_map for x in _methods(worker, PackedMoEMethod).values())
    return [x.physical_to_logical for x in maps]


def count_expert_tokens(worker):
    """Start counting the tokens that this rank's experts compute. Eager mode only."""
    worker.expert_tokens, kernels = 0, worker.hardware.kernels
    experts = kernels["moe_experts"]

    def counting(x, topk_weights, topk_ids, *rest):
        worker.expert_tokens += int((topk_ids >= 0).sum())
        return experts(x, topk_weights, topk_ids, *rest)

    kernels["moe_experts"] = counting


def take_expert_tokens(worker):
    """Return and reset the count that `count_expert_tokens` started."""
    count, worker.expert_tokens = worker.expert_tokens, 0
    return count


def emulated_npu(worker):
    """Return the emulated NPU's index and counters, and each group's HCCL buffer size."""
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
    """A `prepare` hook that records how much resident memory loading the model takes."""

    def measured(hooks, *rest):
        # The first load also imports and compiles.
        load(hooks, *rest)
        hooks.config.compilation_config.static_forward_context.clear()
        # A first start, which packs the weights and caches them, takes the most.
        cache_folder().clear()
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS")
        loaded = load(hooks, *rest)
        loaded.model.growth = _resident("VmRSS") - before, _resident("VmHWM") - before
        return loaded

    load, load_model.load_model = load_model.load_model, measured


def loading_memory(worker):
    """Return the weights' bytes, and the final and peak growth that `measure_loading` saw."""
    return weight_bytes(worker.model), *worker.model.growth


def fetch_engine_token(worker):
    """Return the engine token that this rank's KV connector advertises."""
    return worker.kv_engine_token()


def pause_around_layers(worker, seconds):
    """Make each step sleep before and after it notifies the KV connector of a layer."""
    driver = worker.runner.kv_transfer

    def notify(*arguments):
        time.sleep(seconds / 3)
        driver._layer_written(*arguments)
        time.sleep(seconds)

    driver.kernels[ops.layer_written.name] = notify


def registered(worker):
    """Return the address ranges registered with Mooncake, and those of the KV cache."""
    caches = worker.runner.kv_cache.allocations
    ranges = sys.modules["vllm_piton.kv_transfer.mooncake"].TransferEngine.ranges
    return ranges, [
        (allocation.data_ptr(), allocation.data_ptr() + allocation.nbytes) for allocation in caches
    ]


def slow_down(worker, seconds):
    """Add `seconds` to every forward pass of the target model."""
    run = worker.runner.forward.run
    worker.runner.forward.run = lambda *args: time.sleep(seconds) or run(*args)


def slow_down_store(worker, seconds):
    """Add `seconds` to every read from this host's KV stores."""
    store = worker.runner.kv_transfer.connector._worker._transport.store
    store.get = lambda names: time.sleep(seconds) or type(store).get(store, names)


def slow_down_drafter(worker, seconds):
    """Add `seconds` to every forward pass of the drafter."""
    forward = worker.runner.spec_decode.drafter.forward
    forward.run = lambda *args: time.sleep(seconds) or type(forward).run(forward, *args)


def record_draft_logits(worker):
    """Start recording a learned drafter's logits, with the tokens and drafts that precede them."""
    speculator, worker.draft_logits = worker.runner.spec_decode.speculator, []

    def recording(logits, sample_points):
        for row, point in zip(logits.to("cpu", copy=True), sample_points, strict=True):
            worker.draft_logits.append(
                (list(point.request.tokens), list(point.drafts), row.clone())
            )
        return sample(logits, sample_points)

    if worker.runner.spec_decode.drafter:
        sample, speculator.proposer.sample = speculator.proposer.sample, recording


def take_draft_logits(worker):
    """Return and reset what `record_draft_logits` has collected."""
    draft_logits, worker.draft_logits = worker.draft_logits, []
    return draft_logits


def host_work(worker):
    """Return, per graph, why it runs eagerly, or else the nodes that it cannot replay natively."""
    return {
        name: graphed.why_eager or [node.name for node in graphed.host_nodes]
        for name, graphed in worker.graphs.items()
    }


def are_quantized(worker):
    """Return whether the target's attention weights are quantized, and then the drafter's."""

    def has_quantized_weights(model):
        layers = (item for name, item in model.named_modules() if "self_attn" in name)
        methods = (getattr(item, "quant_method", None) for item in layers)
        return any(is_quantized(w) for item in methods for w in getattr(item, "weights", ()))

    return [has_quantized_weights(part.model) for part in worker.models.parts]


def block_size(worker):
    return worker.cache_config.block_size


def page_bytes(worker):
    """Return the bytes of one block, summed over all layers."""
    layers = worker.runner.kv_cache.layers.values()
    return sum(view[0].nbytes for layer in layers for view in layer.views)


def mark_steps(worker):
    """Start marking the null CANN's log at each step, and before its sampling. Return the log."""
    runner = worker.runner

    def marking(name, method, *arguments):
        log.mark(name)
        return method(*arguments)

    runner.step = partial(marking, "step", runner.step)
    runner.dummy_step = partial(marking, "step", runner.dummy_step)
    runner.sampler.sample = partial(marking, "sample", runner.sampler.sample)
    log.mark("start")
    return log.own_file()


def chip(worker):
    return worker.hardware.chip.name


def allocated(worker):
    """Return the bytes allocated on the emulated NPU."""
    return sys.modules["torch_npu"].npu.memory_allocated()


def demand(worker):
    """Return the worker's memory demand, from which it sized the KV cache."""
    return worker.demand


def class_of_model(worker):
    """Return the name of the loaded model's class."""
    return type(worker.model).__name__


def announces_each_layer(worker):
    """Whether a step notifies the KV connector of every layer, in order."""
    transfer, notified = worker.runner.kv_transfer, []
    with torch.inference_mode():
        noting = {ops.layer_written.name: lambda keys, name: notified.append(name)}
        with ops.use_kernels({**ops.with_dummy_collectives(transfer.kernels), **noting}):
            worker.runner.forward.run(worker.runner.forward.prepare_inputs(Step(())))
    return notified == list(worker.runner.kv_cache.layers)


def features_on(worker, names):
    """Whether all features in `names` are on, and graphs replay unless eager mode is named."""
    config, settings = worker.vllm_config, parse_settings(worker.vllm_config.additional_config)
    known = (item for item in vars(features).values() if isinstance(item, features.Feature))
    on = {item.name for item in known if item.is_on(config, settings)}
    # vLLM reports a DP size of 1 to each replica of a dense model.
    if ENGINES_ON_HOST in config.additional_config:
        on.add(features.DP.name)
    replays = bool(worker.graphs) and not any(item.why_eager for item in worker.graphs.values())
    return on >= set(names) and replays != (features.EAGER.name in names)
