"""Sets self-drafting up where it gives the same bits, pays and fits, and logs what it has found."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn
from vllm.config import VllmConfig

from vllm_piton.devices.interface.device import Device
from vllm_piton.devices.interface.drafting import DeviceDrafting, DraftedWeight
from vllm_piton.graph.replay import gemm_weight_of
from vllm_piton.kv_cache.budget import format_bytes
from vllm_piton.ops.weight import PackedPart
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.config.parallel import layout_of
from vllm_piton.plugin.config.rope import rope_scalings_of
from vllm_piton.plugin.forward.forward import Forward
from vllm_piton.plugin.forward.model_call import is_pooling, max_num_logits
from vllm_piton.plugin.kv_connector.config import is_kv_producer
from vllm_piton.plugin.layers.basic import PackedLinearMethod
from vllm_piton.plugin.loader.weight_cache.cache import WeightCache, WeightSource
from vllm_piton.quant.online import WeightSite
from vllm_piton.sampling.arguments import SamplingTensors
from vllm_piton.settings import parse_settings
from vllm_piton.spec_decode.draft_passes import DraftPasses
from vllm_piton.spec_decode.self_draft import MAX_NUM_REQS, DraftCounts, SelfDrafter

# With less, a step is mostly Python and reads its weights from the CPU's caches.
_MIN_WEIGHT_BYTES = 64 << 20
# Draft passes that read more than this share of the exact weights' bytes would gain little.
_MAX_SHARE_READ = 0.6


class DraftSetup(NamedTuple):
    """A model whose graphs have been captured, with what its low-bit copy needs."""

    config: VllmConfig
    device: Device
    model: nn.Module
    forward: Forward
    has_logits_processors: bool
    # What the largest step may still take of the available memory.
    step_bytes: int
    # The cache of the exact weights, and what those are made from.
    cache: WeightCache | None
    source: WeightSource | None
    counts: DraftCounts


class _CopyPlan(NamedTuple):
    """The weights that would get a copy, and its size."""

    weights: Sequence[DraftedWeight]
    nbytes: int
    # The bytes that a draft pass would read, as a share of those that a step reads.
    share_read: float


def self_drafter_for(setup: DraftSetup) -> SelfDrafter | None:
    """Return the model's `SelfDrafter`, or None if it is to have none."""
    config, drafting = setup.config, setup.device.drafting
    wanted = parse_settings(config.additional_config).self_drafting
    if is_pooling(config) or wanted is False or not (drafting or wanted):
        return None
    # By the address of its data, the name of each linear layer's packed weight, and that weight.
    linears = {
        weight.data.data_ptr(): (name, weight)
        for name, module in setup.model.named_modules()
        if isinstance(method := getattr(module, "quant_method", None), PackedLinearMethod)
        for weight in method.weights
    }
    is_small = sum(weight.data.nbytes for _, weight in linears.values()) < _MIN_WEIGHT_BYTES
    if reason := _why_no_drafts(setup, is_small and not wanted):
        (logger.warning if wanted else logger.info)("Piton does not self-draft, since %s.", reason)
        return None
    assert drafting
    passes = None
    copy = _plan_copy(setup, drafting, {address: name for address, (name, _) in linears.items()})
    if reason := _why_no_copy(setup, copy):
        sources = f"only by lookups in the context, since {reason}"
    else:
        passes = _passes(setup, drafting, copy)
        sources = f"by lookups in the context, and from a 4-bit copy of {format_bytes(copy.nbytes)}"
    logger.info(
        'Piton self-drafts %s. "self_drafting": false in --additional-config turns that off.',
        sources,
    )
    return SelfDrafter(max_num_logits(config), passes, setup.counts)


def _why_no_drafts(setup: DraftSetup, is_too_small: bool) -> str | None:
    config, forward = setup.config, setup.forward
    graphs, transfer = forward.graphs.values(), config.kv_transfer_config
    obstacles = (
        (not setup.device.drafting, "this device rounds a step with drafts differently"),
        (config.speculative_config, "--speculative-config replaces that"),
        (
            transfer and is_kv_producer(config) and not transfer.is_kv_consumer,
            "the server's kv_role is kv_producer",
        ),
        (layout_of(config).world_size > 1, "the model runs on several ranks"),
        (config.model_config.enforce_eager, "that needs graph mode"),
        (
            "lm_head" not in forward.graphs or any(x.computes_in_torch for x in graphs),
            "torch computes a part of each step, and may round one with drafts differently",
        ),
        (
            forward.layer_metadata.builders or rope_scalings_of(config.model_config),
            "the model has SSM layers, a RoPE that changes with the length, or an attention other "
            "than full or sliding",
        ),
        (
            config.model_config.use_mla and not setup.device.batch_invariant,
            "MLA rounds by the size of a step, unless VLLM_BATCH_INVARIANT is 1",
        ),
        (setup.has_logits_processors, "a custom logits processor would see the drafts"),
        (config.aux_output_config.enabled, "the routed experts are returned"),
        (is_too_small, "the model is too small to gain"),
    )
    return next((reason for applies, reason in obstacles if applies), None)


def _why_no_copy(setup: DraftSetup, copy: _CopyPlan) -> str | None:
    config = setup.config
    if config.model_config.is_moe:
        return "checking drafts reads more experts"
    if config.model_config.enable_sleep_mode:
        return "each waking from sleep would have to make a 4-bit copy again"
    if copy.share_read >= _MAX_SHARE_READ:
        return "the weights are quantized already"
    cache, needed = config.cache_config, copy.nbytes
    if cache.gpu_memory_utilization is not None and cache.kv_cache_memory_bytes is None:
        return "the KV cache takes all that --gpu-memory-utilization allows"
    # The KV cache has been reserved by now. As much again as the copy takes is left to others.
    if 2 * needed > setup.device.memory.info().available - setup.step_bytes:
        return f"there is no memory to spare for a 4-bit copy of {format_bytes(needed)}"
    return None


def _plan_copy(setup: DraftSetup, drafting: DeviceDrafting, names: Mapping[int, str]) -> _CopyPlan:
    """Plan a copy of each linear layer that the graphs run, if its format can have one."""
    num_layers, weights = setup.config.model_config.get_total_num_hidden_layers(), {}
    for graph_name, graph in setup.forward.graphs.items():
        for node in graph.plan.graph.nodes:
            if weight := gemm_weight_of(node, graph.plan):
                x, _, _, out_features, _ = node.args
                address = weight.data.data_ptr()
                site = WeightSite(names.get(address, ""), num_layers, graph_name == "lm_head")
                weights[address] = DraftedWeight(weight, out_features, x.shape[1], site)
    copied = {x: size for x in weights.values() if (size := drafting.copy_bytes(x))}
    exact = {x: x.weight.data.nbytes for x in weights.values()}
    share_read = sum((exact | copied).values()) / sum(exact.values())
    return _CopyPlan(list(copied), sum(copied.values()), share_read)


def _passes(setup: DraftSetup, drafting: DeviceDrafting, copy: _CopyPlan) -> DraftPasses:
    weights = copy.weights

    def copy_all() -> list[list[PackedPart]]:
        return [[PackedPart(drafting.copy(x), x.out_features)] for x in weights]

    if setup.cache and (exact := setup.source):
        source = exact._replace(
            recipe=(exact.recipe, [x[1:] for x in weights]),
            min_bytes=exact.min_bytes + copy.nbytes,
            variant=f"{exact.variant}, copy for drafts",
        )
        parts = setup.cache.get_or_pack(source, copy_all)
    else:
        parts = copy_all()
    pairs = zip(weights, parts, strict=True)
    copies = {x.weight.data.data_ptr(): part.weight for x, (part,) in pairs}
    num_reqs = min(MAX_NUM_REQS, setup.config.scheduler_config.max_num_seqs)
    forward, tensors = setup.forward, SamplingTensors(num_reqs)
    model, lm_head = forward.graphs.values()
    inputs = forward.decode_inputs(num_reqs)
    loop = drafting.build_loop(model, lm_head, copies, inputs, tensors.positions)
    return DraftPasses(loop, forward.fill_for_drafts, tensors, copy.nbytes)
