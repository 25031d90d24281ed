"""Joins a loaded model's layers to the other ranks', and tells the runner what its steps need."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed.eplb.policy import EPLB_POLICIES
from vllm.distributed.eplb.policy.abstract import EplbStats
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.collectives import MoEShape
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.graph.ir import Graph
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
    ranks: Ranks
    context_parallel: ContextParallel
    modes: list[StepMode]
    # The data-parallel ranks that must run the body, and the head, on equally many rows.
    forward_peers: Peers
    lm_head_peers: Peers
    # Whether the body's peers need only run it as often, on any rows.
    num_tokens_may_differ: bool
    has_expert_exchange: bool
    rewrite_graph: Callable[[Graph], Graph]
    eplb: EplbBalancer | None


def max_num_decode_tokens(config: VllmConfig) -> int:
    """The most that a step without prompts has."""
    scheduling = config.scheduler_config
    rows = scheduling.max_num_seqs * (1 + config.num_speculative_tokens)
    return min(rows, scheduling.max_num_batched_tokens)


def may_skip_dp_token_sync(config: VllmConfig, device: Device) -> bool:
    """Whether data-parallel ranks whose steps all go by all-to-all tell each other nothing."""
    layout, settings = layout_of(config), parse_settings(config.additional_config)
    spreads = layout.dp_size > 1 and layout.use_ep and device.collectives.supports_uneven_tokens
    return settings.recompute_scheduler_enable and spreads


def set_up_parallelism(
    config: VllmConfig, device: Device, ranks: Ranks, model: nn.Module, spread: ContextParallel
) -> ParallelSetup:
    settings = parse_settings(config.additional_config)
    mixtures = [each for each in model.modules() if isinstance(each, MoERunner)]
    all_to_all = _connect_experts(mixtures, device, ranks, settings)
    # An adapter's share is added between the multiply and the reduction.
    if settings.enable_matmul_allreduce and not config.lora_config:
        _fuse_reductions(model, device, ranks)

    own = settings.finegrained_tp_config
    cut = (
        own.embedding_tensor_parallel_size,
        own.oproj_tensor_parallel_size,
        own.mlp_tensor_parallel_size,
        own.olora_tensor_parallel_size,
    )
    shares_matrices = settings.layer_sharding or max(cut) > 1
    head_is_shared = ranks.is_last_stage and own.lmhead_tensor_parallel_size > 1
    splits_rows = settings.sequence_parallel or settings.enable_flashcomm2_parallel_size > 0
    if settings.sequence_parallel and config.model_config.enforce_eager:
        logger.info_once("Piton's sequence parallelism shares out the norms only in graph mode.")
    most_rows = spread.num_local_tokens(config.scheduler_config.max_num_batched_tokens)
    modes = step_modes(most_rows, ranks.tp_group.size, splits_rows, all_to_all)
    rows_may_differ = (
        may_skip_dp_token_sync(config, device)
        and bool(mixtures)
        and not shares_matrices
        and all(mode.all_to_all for mode in modes)
    )
    if rows_may_differ:
        _allow_any_rows(mixtures, modes[-1].max_num_tokens // ranks.tp_group.size)
    return ParallelSetup(
        ranks,
        spread,
        with_ring_modes(modes, spread.num_local_tokens(max_num_decode_tokens(config)))
        if spread.has_ring
        else modes,
        ranks.dp_peers if mixtures or shares_matrices else Peers(),
        ranks.dp_peers if head_is_shared else Peers(),
        rows_may_differ,
        any(_experts_of(each).exchange for each in mixtures),
        _sequence_pass(model, ranks.tp_group)
        if settings.sequence_parallel
        else lambda graph: graph,
        _balancer(config, mixtures, device, ranks) if config.parallel_config.enable_eplb else None,
    )


def _experts_of(mixture: MoERunner) -> PackedMoEMethod:
    method = mixture.routed_experts.quant_method
    assert isinstance(method, PackedMoEMethod)
    return method


def _connect_experts(
    mixtures: list[MoERunner], device: Device, ranks: Ranks, settings: Settings
) -> range:
    """Returns the row counts of a rank that go by all-to-all."""
    layout = ranks.layout
    if layout.stage_size == 1 or not (layout.use_ep or ranks.dp_group.size > 1):
        return range(0)
    rows_are_apart = layout.may_use_all_to_all(settings)
    everyone = ranks.ep_group if rows_are_apart else Group()
    groups, sizes = ExpertGroups(ranks.tp_group, ranks.dp_group, everyone), set()
    for mixture in mixtures:
        layer, count = mixture.routed_experts, mixture.moe_config.num_logical_experts
        held, rank = [list(range(count))], 0
        if (slots := layer.expert_map) is not None:
            own = [place % count for place, slot in enumerate(slots.tolist()) if slot >= 0]
            held = ranks.stage_peers.all_gather_object(own)
            rank = ranks.dp_group.rank * layout.tp_size + ranks.tp_group.rank
        places = ExpertMap(held, rank, device.torch_device)
        _experts_of(mixture).exchange = ExpertExchange(groups, places)
        # vLLM's own mapping to replicas silently does nothing here.
        mixture.router.eplb_state = None
        sizes.add(MoEShape(everyone.size, places.num_local_experts, layer.top_k, layer.hidden_size))
    stacks = (stack for each in mixtures for stack in _experts_of(each).weights)
    if not rows_are_apart or not _are_alike(stacks, device, ranks):
        return range(0)
    return min(map(device.collectives.all_to_all_token_range, sizes), key=len, default=range(0))


def _allow_any_rows(mixtures: list[MoERunner], most: int) -> None:
    logger.info("Piton's data-parallel ranks do not exchange their token counts.")
    for experts in map(_experts_of, mixtures):
        assert experts.exchange
        experts.exchange = experts.exchange._replace(max_num_tokens=most)


def _packed_linears(model: nn.Module) -> list[tuple[LinearBase, PackedLinearMethod]]:
    linears = (each for each in model.modules() if isinstance(each, LinearBase))
    methods = ((each, getattr(each, "quant_method", None)) for each in linears)
    return [(layer, method) for layer, method in methods if isinstance(method, PackedLinearMethod)]


def _are_alike(weights: Iterable[list[Tensor]], device: Device, ranks: Ranks) -> bool:
    return (
        len(
            set(ranks.stage_peers.all_gather_object(tuple(map(device.weights.format_key, weights))))
        )
        == 1
    )


def _fuse_reductions(model: nn.Module, device: Device, ranks: Ranks) -> None:
    for layer, method in _packed_linears(model):
        if not isinstance(layer, RowParallelLinear) or not layer.reduce_results:
            continue
        if layer.tp_size > 1 and _are_alike(method.weights, device, ranks):
            layer.reduce_results, method.all_reduce_group = False, ranks.tp_group


def _sequence_pass(model: nn.Module, tensor: Group) -> Callable[[Graph], Graph]:
    whole, cut = set[int](), set[int]()
    for layer, method in _packed_linears(model):
        (whole if tp_shard_of(layer)[1] == 1 else cut).update(
            w[0].data_ptr() for w in method.weights
        )
    # With layer sharding, matrices of both kinds take turns at one address.
    return partial(sequence_parallel, group=tensor, replicated=whole - cut)


def _balancer(
    config: VllmConfig, mixtures: list[MoERunner], device: Device, ranks: Ranks
) -> EplbBalancer:
    options, group = (
        config.parallel_config.eplb_config,
        ranks.new_group("balancing", ranks.coords.pp_rank),
    )
    for sizes in (each.moe_config for each in mixtures):
        spare = sizes.num_experts - sizes.num_logical_experts
        if spare != (options.num_redundant_experts or 0) or sizes.num_experts % group.size:
            raise StartupError(
                "vLLM's code for this model has no redundant experts, so --enable-eplb needs "
                f"num_redundant_experts 0, and ranks that divide its {sizes.num_experts} experts."
            )
    hosts = len(set(ranks.stage_peers.all_gather_object(Host().identity())))
    groups = (mixtures[0].routed_experts.num_expert_group if mixtures else None) or 1
    policy = EPLB_POLICIES[options.policy or "default"]()

    def plan(load: Tensor, now: Tensor) -> Tensor:
        nodes = 1 if group.size % hosts else hosts
        return policy.rebalance_experts(
            EplbStats(load, now.shape[1], groups, nodes, group.size), now
        )

    layers = [
        EplbLayer(experts.exchange.expert_map, experts.expert_tensors(device))
        for experts in map(_experts_of, mixtures)
        if experts.exchange
    ]
    schedule = EplbSchedule(options.step_interval, options.window_size)
    return EplbBalancer(layers, group, ranks.stage_peers, schedule, plan)
