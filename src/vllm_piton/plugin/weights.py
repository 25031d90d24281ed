"""Loads a model, and puts its matrices on the device's packed multiply."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_piton import ops
from vllm_piton.cache.budget import require_room_for_weights
from vllm_piton.devices.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.plugin.layers import as_rows


class PackedMethod(UnquantizedLinearMethod):
    """The method of every layer that shares one packed matrix."""

    def __init__(self, matrix: Tensor, device: Device) -> None:
        self.out_features, self.in_features = matrix.shape
        self.dtype = matrix.dtype
        self.weight = device.pack_weight(matrix)

    def apply(
        self,
        layer: nn.Module,
        x: Tensor,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        rows = as_rows(x).to(self.dtype)
        out = ops.linear(rows, self.weight, bias, self.out_features, dtype or x.dtype)
        return out.view(*x.shape[:-1], self.out_features)

    def embedding(self, layer: nn.Module, ids: Tensor) -> Tensor:
        shape = self.out_features, self.in_features
        out = ops.embedding(ids.reshape(-1), self.weight, *shape, self.dtype)
        return out.view(*ids.shape, self.in_features)


def load_model(config: VllmConfig, device: Device) -> nn.Module:
    loader, model_config = get_model_loader(config.load_config), config.model_config
    with set_default_torch_dtype(model_config.dtype):
        model = _create(loader, config, device)
        # The parameters take no memory until they are written.
        require_room_for_weights(weight_bytes(model), device.memory())
        loader.load_weights(model, model_config)
        process_weights_after_loading(model, model_config, device.torch_device)
    _pack(model, device)
    return model.eval().requires_grad_(False)


def weight_bytes(model: nn.Module) -> int:
    methods = {getattr(module, "quant_method", None) for module in model.modules()}
    packed = (part for each in methods if isinstance(each, PackedMethod) for part in each.weight)
    return sum(tensor.nbytes for tensor in (*model.parameters(), *packed))


def _create(loader: Any, config: VllmConfig, device: Device) -> nn.Module:
    try:
        with device.torch_device:
            return loader.create_model(config, config.model_config)
    except RuntimeError as error:
        if "allocate memory" not in str(error):
            raise
        raise StartupError(
            "The model's weights are larger than this machine's memory. Choose a smaller model."
        ) from error


def _pack(model: nn.Module, device: Device) -> None:
    """Goes by instance, since vLLM replaces layers by exact class name and would miss subclasses."""
    users: dict[nn.Parameter, list[nn.Module]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            users[parameter].append(module)

    for parameter, modules in users.items():
        multiplied = any(isinstance(each, LinearBase | ParallelLMHead) for each in modules)
        if multiplied and all(_reads_through_method(each, parameter) for each in modules):
            method = PackedMethod(parameter.data, device)
            # Model code that still reads the matrix gets a shape error, not wrong numbers.
            parameter.data = parameter.new_empty(0)
            for module in modules:
                module.quant_method = method


def _reads_through_method(module: nn.Module, parameter: nn.Parameter) -> bool:
    return (
        isinstance(module, LinearBase | VocabParallelEmbedding)
        and type(module.quant_method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
        and module.weight is parameter
        and parameter.dim() == 2
    )
