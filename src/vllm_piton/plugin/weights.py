"""Loads a model, and puts its matrices on the device's packed multiply."""

from collections import defaultdict
from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_piton.cache.budget import require_room_for_weights
from vllm_piton.devices.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.plugin.checkpoint import dtype_of
from vllm_piton.plugin.layers import PackedMethod
from vllm_piton.plugin.loader import loader_for


def load_model(config: VllmConfig, device: Device) -> nn.Module:
    loader, model_config = loader_for(config.load_config), config.model_config
    with set_default_torch_dtype(dtype_of(config)):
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


def _create(loader: BaseModelLoader, config: VllmConfig, device: Device) -> nn.Module:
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
    """Goes by instance, since vLLM replaces layers by exact class name and misses subclasses."""
    users: dict[nn.Parameter, list[Any]] = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            users[parameter].append(module)

    # A model without a head multiplies with its embedding.
    has_head = any(isinstance(module, ParallelLMHead) for module in model.modules())
    head = ParallelLMHead if has_head else VocabParallelEmbedding
    for parameter, modules in users.items():
        multiplied = any(isinstance(each, LinearBase | head) for each in modules)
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
