"""Connects a loaded model's layers to the other ranks.

It sets up expert parallelism (EP), EPLB, sequence parallelism and the fused GEMM and all-reduce,
and finds which data-parallel (DP) ranks must run their steps together.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed.eplb.policy import EPLB_POLICIES
from vllm.distributed.eplb.policy.abstract import EplbStats
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

from vllm_piton import ops
from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.collectives import MoEShape
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.graph.ir import Graph
from vllm_piton.ops import PackedWeight
from vllm_piton.parallel.context.rank import ContextParallel
from vllm_piton.parallel.eplb import EplbBalancer, EplbLayer, EplbSchedule
from vllm_piton.parallel.expert_parallel import ExpertExchange, ExpertGroups, ExpertMap
from vllm_piton.parallel.group import Group
from vllm_piton.parallel.modes import StepMode, step_modes, with_ring_modes
from vllm_piton.parallel.peers import Peers
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.parallel.sequence_parallel import sequence_parallel
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.config.parallel import layout_of
from vllm_piton.plugin.layers.basic import PackedLinearMethod
from vllm_piton.plugin.layers.layer_sharding import tp_shard_of
from vllm_piton.plugin.layers.moe import PackedMoEMethod
from vllm_piton.settings import Settings, parse_settings


class ParallelSetup(NamedTuple):
    """How one rank's model works with the other ranks, as each step needs to know it."""

    ranks: Ranks
    context_parallel: ContextParallel
    # A step runs in the first mode that holds it.
    modes: list[StepMode]
    # The DP ranks that must run the forward pass, and the lm_head, on equally many tokens.
    forward_peers: Peers
    lm_head_peers: Peers
    # Whether `forward_peers` need only run equally many passes, each on any number of tokens.
    num_tokens_may_differ: bool
    # The modes whose MoE layers can be told of the largest token count of a step. A rank then pads
    # nothing for its `forward_peers`, unless they all replay fixed-shape graphs.
    uneven_modes: list[StepMode]
    # The MoE layers that may use all-to-all.
    moe_shapes: set[MoEShape]
    # Whether MoE layers send tokens to the experts of other ranks.
    has_expert_exchange: bool
    # The last graph pass: sequence parallelism, or the identity.
    rewrite_graph: Callable[[Graph], Graph]
    eplb: EplbBalancer | None


def max_num_decode_tokens(config: VllmConfig) -> int:
    """Return the most tokens that a step without prefill can have, draft tokens included."""
    scheduling = config.scheduler_config
    num_tokens = scheduling.max_num_seqs * (1 + config.num_speculative_tokens)
    return min(num_tokens, scheduling.max_num_batched_tokens)


def may_skip_dp_token_sync(config: VllmConfig, device: Device) -> bool:
    """Return whether DP ranks may skip syncing token counts, if all steps use MoE all-to-all."""
    layout = layout_of(config)
    return layout.dp_size > 1 and layout.use_ep and device.collectives.supports_uneven_tokens


def set_up_parallelism(
    config: VllmConfig,
    device: Device,
    ranks: Ranks,
    model: nn.Module,
    context_parallel: ContextParallel,
) -> ParallelSetup:
    """Connect `model`'s layers to the other ranks, in place. All ranks call this together."""
    settings = parse_settings(config.additional_config)
    moe_layers = [module for module in model.modules() if isinstance(module, MoERunner)]
    moe_shapes = _connect_experts(moe_layers, device, ranks, settings)
    token_ranges = map(device.collectives.all_to_all_token_range, moe_shapes)
    all_to_all = min(token_ranges, key=len, default=range(0))
    if settings.enable_fused_mc2:
        _fuse_all_to_all(config, moe_layers, device, ranks)
    # LoRA adds its product between the GEMM and the all-reduce, so those cannot be fused.
    if settings.enable_matmul_allreduce and not config.lora_config:
        _fuse_gemm_all_reduce(model, device, ranks)

    finegrained = settings.finegrained_tp_config
    finegrained_sizes = (
        finegrained.embedding_tensor_parallel_size,
        finegrained.oproj_tensor_parallel_size,
        finegrained.mlp_tensor_parallel_size,
        finegrained.olora_tensor_parallel_size,
    )
    shards_over_dp = settings.layer_sharding or max(finegrained_sizes) > 1
    shards_lm_head = ranks.is_last_stage and finegrained.lmhead_tensor_parallel_size > 1
    shards_tokens = settings.sequence_parallel or settings.enable_flashcomm2_parallel_size > 0
    if settings.sequence_parallel and config.model_config.enforce_eager:
        logger.info_once(
            "Piton's sequence parallelism shards the norms only in graph mode, and "
            "--enforce-eager is set."
        )
    max_num_tokens = context_parallel.num_local_tokens(
        config.scheduler_config.max_num_batched_tokens
    )
    modes = step_modes(max_num_tokens, ranks.tp_group.size, shards_tokens, all_to_all)
    num_tokens_may_differ = (
        may_skip_dp_token_sync(config, device)
        and bool(moe_layers)
        and not shards_over_dp
        and all(mode.all_to_all for mode in modes)
    )
    if num_tokens_may_differ:
        _allow_uneven_tokens(moe_layers, modes[-1].max_num_tokens // ranks.tp_group.size)
    uneven_modes = []
    if ranks.dp_group.size > 1 and not (shards_over_dp or context_parallel.is_on):
        is_uneven = {
            False: ops.moe_all_gather.name in device.kernels,
            True: device.collectives.supports_uneven_tokens,
        }
        uneven_modes = [mode for mode in modes if is_uneven[mode.all_to_all]]
    return ParallelSetup(
        ranks,
        context_parallel,
        with_ring_modes(modes, context_parallel.num_local_tokens(max_num_decode_tokens(config)))
        if context_parallel.has_ring
        else modes,
        ranks.dp_peers if moe_layers or shards_over_dp else Peers(),
        ranks.dp_peers if shards_lm_head else Peers(),
        num_tokens_may_differ,
        uneven_modes,
        moe_shapes,
        any(_moe_method(moe).exchange for moe in moe_layers),
        _sequence_parallel_pass(model, ranks.tp_group)
        if settings.sequence_parallel
        else lambda graph: graph,
        _make_eplb(config, moe_layers, device, ranks)
        if config.parallel_config.enable_eplb
        else None,
    )


def _moe_method(moe: MoERunner) -> PackedMoEMethod:
    method = moe.routed_experts.quant_method
    assert isinstance(method, PackedMoEMethod)
    return method


def _connect_experts(
    moe_layers: list[MoERunner], device: Device, ranks: Ranks, settings: Settings
) -> set[MoEShape]:
    """Set up each MoE layer's exchange. Return the layers' shapes, if they may use all-to-all."""
    layout = ranks.layout
    if layout.stage_size == 1 or not (layout.use_ep or ranks.dp_group.size > 1):
        return set()
    may_use_all_to_all = layout.may_use_all_to_all(settings)
    ep_group = ranks.ep_group if may_use_all_to_all else Group()
    groups, shapes = ExpertGroups(ranks.tp_group, ranks.dp_group, ep_group), set()
    for moe in moe_layers:
        layer, num_experts = moe.routed_experts, moe.moe_config.num_logical_experts
        experts_by_rank, rank = [list(range(num_experts))], 0
        if (slots := layer.expert_map) is not None:
            local = [
                physical % num_experts for physical, slot in enumerate(slots.tolist()) if slot >= 0
            ]
            experts_by_rank = ranks.stage_peers.all_gather_object(local)
            rank = ranks.dp_group.rank * layout.tp_size + ranks.tp_group.rank
        expert_map = ExpertMap(experts_by_rank, rank, device.torch_device)
        _moe_method(moe).exchange = ExpertExchange(groups, expert_map)
        # vLLM's mapping from logical experts to replicas would silently do nothing here.
        moe.router.eplb_state = None
        shapes.add(
            MoEShape(ep_group.size, expert_map.num_local_experts, layer.top_k, layer.hidden_size)
        )
    stacks = (stack for moe in moe_layers for stack in _moe_method(moe).weights)
    if not may_use_all_to_all or not _same_format_on_all_ranks(stacks, device, ranks):
        return set()
    return shapes


def _fuse_all_to_all(
    config: VllmConfig, moe_layers: list[MoERunner], device: Device, ranks: Ranks
) -> None:
    """Let the steps that no fixed-shape graph serves fuse their all-to-alls with the GEMMs."""
    group, size = ranks.new_group("fused_experts", ranks.coords.pp_rank), ranks.layout.stage_size
    sizes = device.graph_sizes(config.scheduler_config.max_num_batched_tokens)
    # A graph's size may be padded to a multiple of the TP size.
    min_tokens = max(sizes, default=0) + ranks.tp_group.size
    for moe, experts in zip(moe_layers, map(_moe_method, moe_layers), strict=True):
        layer = moe.routed_experts
        shape = MoEShape(size, experts.num_experts, layer.top_k, layer.hidden_size)
        can_fuse = device.collectives.can_fuse_all_to_all(shape, experts.weights)
        if all(ranks.stage_peers.all_gather_object(can_fuse)) and experts.exchange:
            experts.exchange = experts.exchange._replace(fused=(group.name, min_tokens))
        else:
            logger.warning_once(
                "enable_fused_mc2 has no effect: it needs a chip with it, and 16-bit ND experts."
            )


def _allow_uneven_tokens(moe_layers: list[MoERunner], max_num_tokens: int) -> None:
    logger.info("Piton's data-parallel ranks do not exchange their token counts.")
    for experts in map(_moe_method, moe_layers):
        assert experts.exchange
        experts.exchange = experts.exchange._replace(max_num_tokens=max_num_tokens)


def _packed_linears(model: nn.Module) -> list[tuple[LinearBase, PackedLinearMethod]]:
    linears = (module for module in model.modules() if isinstance(module, LinearBase))
    methods = ((module, getattr(module, "quant_method", None)) for module in linears)
    return [(layer, method) for layer, method in methods if isinstance(method, PackedLinearMethod)]


def _same_format_on_all_ranks(
    weights: Iterable[PackedWeight], device: Device, ranks: Ranks
) -> bool:
    formats = tuple(map(device.weights.format_key, weights))
    return len(set(ranks.stage_peers.all_gather_object(formats))) == 1


def _fuse_gemm_all_reduce(model: nn.Module, device: Device, ranks: Ranks) -> None:
    for layer, method in _packed_linears(model):
        if not isinstance(layer, RowParallelLinear) or not layer.reduce_results:
            continue
        if layer.tp_size > 1 and _same_format_on_all_ranks(method.weights, device, ranks):
            layer.reduce_results, method.all_reduce_group = False, ranks.tp_group


def _sequence_parallel_pass(model: nn.Module, tp_group: Group) -> Callable[[Graph], Graph]:
    replicated, sharded = set[int](), set[int]()
    for layer, method in _packed_linears(model):
        (replicated if tp_shard_of(layer)[1] == 1 else sharded).update(
            w.data.data_ptr() for w in method.weights
        )
    # With layer sharding, replicated and sharded weights may use one address in turn.
    return partial(sequence_parallel, group=tp_group, replicated=replicated - sharded)


def _make_eplb(
    config: VllmConfig, moe_layers: list[MoERunner], device: Device, ranks: Ranks
) -> EplbBalancer:
    options = config.parallel_config.eplb_config
    group = ranks.new_group("balancing", ranks.coords.pp_rank)
    for moe_config in (moe.moe_config for moe in moe_layers):
        num_redundant = moe_config.num_experts - moe_config.num_logical_experts
        if (
            num_redundant != (options.num_redundant_experts or 0)
            or moe_config.num_experts % group.size
        ):
            raise StartupError(
                "vLLM's code for this model has no redundant experts, so --enable-eplb needs "
                "num_redundant_experts 0, and ranks that divide its "
                f"{moe_config.num_experts} experts."
            )
    num_hosts = len(set(ranks.stage_peers.all_gather_object(Host().identity())))
    num_groups = (moe_layers[0].routed_experts.num_expert_group if moe_layers else None) or 1
    policy = EPLB_POLICIES[options.policy or "default"]()

    def rebalance(load: Tensor, placement: Tensor) -> Tensor:
        num_nodes = 1 if group.size % num_hosts else num_hosts
        return policy.rebalance_experts(
            EplbStats(load, placement.shape[1], num_groups, num_nodes, group.size), placement
        )

    layers = [
        EplbLayer(experts.exchange.expert_map, experts.expert_tensors(device))
        for experts in map(_moe_method, moe_layers)
        if experts.exchange
    ]
    schedule = EplbSchedule(options.step_interval, options.window_size)
    return EplbBalancer(layers, group, ranks.stage_peers, schedule, rebalance)
