"""Puts layers on groups of their own, before their weights are loaded.

vLLM's loaders cut a weight by the layer's rank and size, so changing those is enough. Hooks move
the rows.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_piton.errors import StartupError
from vllm_piton.parallel.finegrained_tp import (
    UNSHARDED,
    FinegrainedTP,
    LayerTP,
    Reshard,
    apply_reshards,
)
from vllm_piton.parallel.group import Group
from vllm_piton.parallel.peers import Peers

_NOTE = "regrouping"


def finegrained_tp_of(layer: nn.Module) -> LayerTP:
    return vars(layer).get(_NOTE, UNSHARDED)


def mark_token_sharded(sharers: Group, *layers: nn.Module) -> None:
    """That their caller gives these only this rank's rows."""
    for layer in layers:
        vars(layer)[_NOTE] = UNSHARDED._replace(token_group=sharers)


def apply_finegrained_tp(model: nn.Module, wanted: FinegrainedTP, engine: Peers) -> None:
    _regroup_vocabulary(model, wanted)
    mixtures = (each for each in model.modules() if isinstance(each, MoERunner))
    shared = [each.shared_experts._layer for each in mixtures if each.shared_experts]
    kinds = {
        "output projection": (wanted.o_proj, _reducing(model, "o_proj")),
        "grouped output": (wanted.o_lora, _reducing(model, "grouped_output")),
        "dense MLP": (wanted.mlp, _reducing(model, "mlp", "feed_forward")),
        "shared expert": (wanted.shared_experts, shared),
    }
    for kind, (regrouping, modules) in kinds.items():
        if regrouping is None:
            continue
        if not any(engine.all_gather_object(bool(modules))):
            raise StartupError(
                f"--additional-config puts each {kind} on a group of its own, but this model has "
                "none that Piton can move. Leave that setting out."
            )
        for module in modules:
            for layer in module.modules():
                if isinstance(layer, ColumnParallelLinear | RowParallelLinear):
                    _reshard(layer, regrouping)
            module.register_forward_pre_hook(partial(_move_input, regrouping.before))
            module.register_forward_hook(partial(_move_output, regrouping.after))


def _reducing(model: nn.Module, *names: str) -> list[nn.Module]:
    """Those of these names that end in the one reduction that a regrouping stands in for."""

    def reduces(module: nn.Module) -> bool:
        last = [
            each for each in module.modules() if isinstance(each, RowParallelLinear | MoERunner)
        ]
        only = last[0] if len(last) == 1 else None
        return (
            isinstance(only, RowParallelLinear) and only.reduce_results and only.input_is_parallel
        )

    named = (each for path, each in model.named_modules() if path.rpartition(".")[2] in names)
    return list(filter(reduces, named))


def _resize(parameter: Any, dimension: int, size: int) -> None:
    if parameter is not None:
        shape = list(parameter.shape)
        shape[dimension] = size
        parameter.data = parameter.new_empty(shape)


def _reshard(layer: LinearBase, regrouping: LayerTP) -> None:
    layer.tp_rank, layer.tp_size = regrouping.tp_rank, regrouping.tp_size
    layer.update_param_tp_status()
    vars(layer)[_NOTE] = regrouping
    if isinstance(layer, RowParallelLinear):
        layer.reduce_results = False
        _resize(layer.weight, 1, layer.input_size // regrouping.tp_size)
    else:
        for parameter in (layer.weight, layer.bias):
            _resize(parameter, 0, layer.output_size // regrouping.tp_size)


def _regroup_vocabulary(model: nn.Module, wanted: FinegrainedTP) -> None:
    """Also on the tensor-parallel group alone: vLLM masks the ids with a dozen small operators."""
    for layer in (each for each in model.modules() if isinstance(each, VocabParallelEmbedding)):
        is_head = isinstance(layer, ParallelLMHead)
        if layer.disable_tp or not (own := wanted.lm_head if is_head else wanted.embedding):
            continue
        sizes = layer.num_embeddings_padded, layer.org_vocab_size_padded, layer.num_embeddings
        layer.shard_indices = layer._get_indices(
            *sizes, layer.org_vocab_size, own.tp_rank, own.tp_size
        )
        layer.num_embeddings_per_partition = layer.num_embeddings_padded // own.tp_size
        for parameter in (layer.weight, getattr(layer, "bias", None)):
            _resize(parameter, 0, layer.num_embeddings_per_partition)
        # Piton's embedding and head take over from here.
        layer.tp_size, vars(layer)["as_head"] = 1, wanted.lm_head
        if not is_head:
            layer.register_forward_pre_hook(partial(_move_ids, own.before))
            layer.register_forward_hook(partial(_move_output, own.after))


def _moved(moves: tuple[Reshard, ...], x: Tensor) -> Tensor:
    """transformers' models keep a batch of one in front of the rows."""
    return apply_reshards(moves, x.flatten(0, -2))[(None,) * (x.dim() - 2)]


def _move_input(moves: tuple[Reshard, ...], module: nn.Module, args: Any) -> Any:
    return _moved(moves, args[0]), *args[1:]


def _move_ids(moves: tuple[Reshard, ...], module: nn.Module, args: Any) -> Any:
    return _moved(moves, args[0].unsqueeze(-1)).squeeze(-1), *args[1:]


def _move_output(moves: tuple[Reshard, ...], module: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, Tensor):
        return _moved(moves, output)
    return _moved(moves, output[0]), *output[1:]
