"""Loads the biases of a quantized checkpoint. SmoothQuant adds some where the model has none."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from vllm_piton.plugin.loader.copy_tracker import SourceTensor
from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.format import OTHER_CHECKPOINT, CheckpointFormat


def load_biases(
    model: nn.Module,
    format: CheckpointFormat,
    modules: Iterable[StoredModule],
    sources: Mapping[str, SourceTensor],
) -> None:
    """Load the biases of `modules` into the layers that their weights were copied to.

    A layer that has no bias parameter gets one, unless the stored bias is all zeros.
    """
    owners = {
        parameter: (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    }
    for stored in modules:
        weight = sources.get(f"{stored.name}.weight")
        is_used = weight and (weight.num_copied or weight.is_transformed)
        if weight and is_used and (bias := format.bias(stored, weight.shape[0])) is not None:
            _load_bias(owners, stored, weight, bias)


def _load_bias(
    owners: dict[nn.Parameter, tuple[nn.Module, str]],
    stored: StoredModule,
    weight: SourceTensor,
    bias: Tensor,
) -> None:
    """Copy each element of `bias` to where the model copied the matching row of `weight`."""
    for parameter, rows, submatrix in weight.destinations:
        module, name = owners[parameter]
        name = name.replace("weight", "bias")
        if getattr(module, name, None) is None:
            if not bias.any():
                continue
            _add_bias_parameter(module, name, parameter, stored)
        # A row-parallel layer sums its ranks' outputs, so only the first rank gets the bias.
        shard = 0 if submatrix.columns.start else bias[submatrix.rows.start : submatrix.rows.stop]
        getattr(module, name).data.view(-1)[rows.start : rows.stop] = shard
    if not weight.destinations and bias.any():
        raise _unsupported_bias(stored)


def _add_bias_parameter(
    module: nn.Module, name: str, weight: nn.Parameter, stored: StoredModule
) -> None:
    # A MindSpore parameter is named by its whole path, and has no layer of its own to hook.
    if weight.dim() == 1 and "." not in name:
        bias = torch.zeros_like(weight.data)
        module.register_forward_hook(partial(_add_norm_bias, name))
    elif isinstance(module, LinearBase | RoutedExperts) and not getattr(
        module, "skip_bias_add", False
    ):
        bias = torch.zeros(weight.shape[:-1], dtype=torch.float32, device=weight.device)
    else:
        raise _unsupported_bias(stored)
    setattr(module, name, nn.Parameter(bias, requires_grad=False))


def _add_norm_bias(name: str, norm: nn.Module, inputs: Any, output: Any) -> Any:
    bias = getattr(norm, name)
    # A norm with a fused residual returns (hidden_states, residual).
    return (output[0] + bias, *output[1:]) if isinstance(output, tuple) else output + bias


def _unsupported_bias(stored: StoredModule) -> Exception:
    return stored.error("bias", "has no place in this model", OTHER_CHECKPOINT)
