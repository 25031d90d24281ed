"""Places the biases of a quantized checkpoint. Smoothing adds some where the model has none."""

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


def place_biases(
    model: nn.Module,
    format: CheckpointFormat,
    modules: Iterable[StoredModule],
    sources: Mapping[str, SourceTensor],
) -> None:
    owners = {
        parameter: (module, name)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    }
    for stored in modules:
        weight = sources.get(f"{stored.name}.weight")
        is_used = weight and (weight.copied or weight.transformed)
        if weight and is_used and (bias := format.bias(stored, weight.shape[0])) is not None:
            _place(owners, stored, weight, bias)


def _place(
    owners: dict[nn.Parameter, tuple[nn.Module, str]],
    stored: StoredModule,
    weight: SourceTensor,
    bias: Tensor,
) -> None:
    """Each element goes where the model put its row of the weight."""
    for parameter, rows, block in weight.places:
        module, name = owners[parameter]
        name = name.replace("weight", "bias")
        if getattr(module, name, None) is None:
            if not bias.any():
                continue
            _add_bias(module, name, parameter, stored)
        # Of the ranks whose products are added up, only the first has it.
        own = 0 if block.columns.start else bias[block.rows.start : block.rows.stop]
        getattr(module, name).data.view(-1)[rows.start : rows.stop] = own
    if not weight.places and bias.any():
        raise _no_place(stored)


def _add_bias(module: nn.Module, name: str, weight: nn.Parameter, stored: StoredModule) -> None:
    if weight.dim() == 1:
        bias = torch.zeros_like(weight.data)
        module.register_forward_hook(partial(_shifted, name))
    elif isinstance(module, LinearBase | RoutedExperts) and not getattr(
        module, "skip_bias_add", False
    ):
        bias = torch.zeros(weight.shape[:-1], dtype=torch.float32, device=weight.device)
    else:
        raise _no_place(stored)
    setattr(module, name, nn.Parameter(bias, requires_grad=False))


def _shifted(name: str, norm: nn.Module, inputs: Any, output: Any) -> Any:
    """A norm that is given a residual returns it second."""
    bias = getattr(norm, name)
    return (output[0] + bias, *output[1:]) if isinstance(output, tuple) else output + bias


def _no_place(stored: StoredModule) -> Exception:
    return stored.error("bias", "has no place in this model", OTHER_CHECKPOINT)
