"""Fine-grained TP: gives the embedding, `lm_head`, `o_proj` or MLP a TP group of its own.

vLLM's weight loaders shard by a layer's `tp_rank` and `tp_size`, so it is enough to change those
before the weights load. Forward hooks then move the tokens to the new group and back. The groups
and their collectives are defined in `parallel/finegrained_tp.py`.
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

from vllm_piton.parallel.finegrained_tp import (
    UNSHARDED,
    FinegrainedTP,
    LayerTP,
    Reshard,
    apply_reshards,
)
from vllm_piton.parallel.group import Group
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.compat.logger import logger

# The attribute in which a linear layer keeps its `LayerTP`.
_NOTE = "finegrained_tp"


def finegrained_tp_of(layer: nn.Module) -> LayerTP:
    """Return a linear layer's fine-grained TP setup, or `UNSHARDED` if it has none."""
    return vars(layer).get(_NOTE, UNSHARDED)


def mark_token_sharded(token_group: Group, *layers: nn.Module) -> None:
    """Record, for LoRA, that these linear layers get only this rank's tokens of `token_group`."""
    for layer in layers:
        vars(layer)[_NOTE] = UNSHARDED._replace(token_group=token_group)


def apply_finegrained_tp(model: nn.Module, setup: FinegrainedTP, engine_peers: Peers) -> None:
    """Reshard the model's layers as `setup` says. Call it on all ranks, before the weights load."""
    _reshard_vocab_layers(model, setup)
    runners = (module for module in model.modules() if isinstance(module, MoERunner))
    shared_experts = [runner.shared_experts._layer for runner in runners if runner.shared_experts]
    kinds = {
        "output projection": (setup.o_proj, _ending_in_all_reduce(model, "o_proj")),
        "grouped output": (setup.o_lora, _ending_in_all_reduce(model, "grouped_output")),
        "dense MLP": (setup.mlp, _ending_in_all_reduce(model, "mlp", "feed_forward")),
        "shared expert": (setup.shared_experts, shared_experts),
    }
    for kind, (layer_tp, modules) in kinds.items():
        if layer_tp is None:
            continue
        if not any(engine_peers.all_gather_object(bool(modules))):
            logger.warning_once(
                f"--additional-config puts each {kind} on a group of its own. That has no effect: "
                "this model has none that Piton can reshard."
            )
        for module in modules:
            for layer in module.modules():
                if isinstance(layer, ColumnParallelLinear | RowParallelLinear):
                    _reshard_linear(layer, layer_tp)
            module.register_forward_pre_hook(partial(_reshard_input, layer_tp.before))
            module.register_forward_hook(partial(_reshard_output, layer_tp.after))


def _ending_in_all_reduce(model: nn.Module, *names: str) -> list[nn.Module]:
    """Return the modules of these names that end in the one all-reduce that `LayerTP` replaces."""

    def reduces(module: nn.Module) -> bool:
        last = [x for x in module.modules() if isinstance(x, RowParallelLinear | MoERunner)]
        only = last[0] if len(last) == 1 else None
        return (
            isinstance(only, RowParallelLinear) and only.reduce_results and only.input_is_parallel
        )

    named = (module for path, module in model.named_modules() if path.rpartition(".")[2] in names)
    return list(filter(reduces, named))


def _resize(parameter: Any, dim: int, size: int) -> None:
    if parameter is not None:
        shape = list(parameter.shape)
        shape[dim] = size
        parameter.data = parameter.new_empty(shape)


def _reshard_linear(layer: LinearBase, layer_tp: LayerTP) -> None:
    layer.tp_rank, layer.tp_size = layer_tp.tp_rank, layer_tp.tp_size
    layer.update_param_tp_status()
    vars(layer)[_NOTE] = layer_tp
    if isinstance(layer, RowParallelLinear):
        layer.reduce_results = False
        _resize(layer.weight, 1, layer.input_size // layer_tp.tp_size)
    else:
        for parameter in (layer.weight, layer.bias):
            _resize(parameter, 0, layer.output_size // layer_tp.tp_size)


def _reshard_vocab_layers(model: nn.Module, setup: FinegrainedTP) -> None:
    """Shard the embeddings and the `lm_head` over the vocabulary.

    This applies to plain TP too, where vLLM would mask the ids with a dozen small operators.
    """
    for layer in (x for x in model.modules() if isinstance(x, VocabParallelEmbedding)):
        is_lm_head = isinstance(layer, ParallelLMHead)
        if layer.disable_tp or not (layer_tp := setup.lm_head if is_lm_head else setup.embedding):
            continue
        sizes = layer.num_embeddings_padded, layer.org_vocab_size_padded, layer.num_embeddings
        layer.shard_indices = layer._get_indices(
            *sizes, layer.org_vocab_size, layer_tp.tp_rank, layer_tp.tp_size
        )
        layer.num_embeddings_per_partition = layer.num_embeddings_padded // layer_tp.tp_size
        for parameter in (layer.weight, getattr(layer, "bias", None)):
            _resize(parameter, 0, layer.num_embeddings_per_partition)
        # With a `tp_size` of 1, vLLM leaves the masking and the collectives to Piton. An embedding
        # keeps the `lm_head`'s setup too, for models that tie the two.
        layer.tp_size, vars(layer)["lm_head_tp"] = 1, setup.lm_head
        if not is_lm_head:
            layer.register_forward_pre_hook(partial(_reshard_ids, layer_tp.before))
            layer.register_forward_hook(partial(_reshard_output, layer_tp.after))


def _resharded(reshards: tuple[Reshard, ...], x: Tensor) -> Tensor:
    """Reshard a tensor, keeping the batch dimension of 1 that transformers' models put first."""
    return apply_reshards(reshards, x.flatten(0, -2))[(None,) * (x.dim() - 2)]


def _reshard_input(reshards: tuple[Reshard, ...], module: nn.Module, args: Any) -> Any:
    return _resharded(reshards, args[0]), *args[1:]


def _reshard_ids(reshards: tuple[Reshard, ...], module: nn.Module, args: Any) -> Any:
    return _resharded(reshards, args[0].unsqueeze(-1)).squeeze(-1), *args[1:]


def _reshard_output(
    reshards: tuple[Reshard, ...], module: nn.Module, args: Any, output: Any
) -> Any:
    if isinstance(output, Tensor):
        return _resharded(reshards, output)
    return _resharded(reshards, output[0]), *output[1:]
