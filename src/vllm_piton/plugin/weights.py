"""Loads a model: builds it, reads the checkpoint into it, and packs its matrices."""

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader, get_model_loader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_piton.cache.budget import require_room_for_weights
from vllm_piton.devices.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.plugin import packing
from vllm_piton.plugin.cache import attention_layers
from vllm_piton.plugin.checkpoint import dtype_of
from vllm_piton.plugin.loader import Loader
from vllm_piton.plugin.placement import Placement
from vllm_piton.plugin.quantization import format_of, online_bits
from vllm_piton.quant.files import Checkpoint
from vllm_piton.quant.modelslim import cache_scales, with_cache_scales


@torch.no_grad()
def load_model(config: VllmConfig, device: Device) -> nn.Module:
    loader, model_config = get_model_loader(config.load_config), config.model_config
    format, bits = format_of(model_config), online_bits(model_config)
    with set_default_torch_dtype(dtype_of(config)):
        model = _create(loader, config, device)
        matrices = packing.matrices_of(model)
        # The parameters take no memory until they are written. No format has under 4 bits.
        require_room_for_weights(
            _least_peak(model, matrices, 4 if format else bits), device.memory()
        )

        placement = Placement(model, matrices)
        if type(loader) is DefaultModelLoader:
            loader = Loader(config.load_config, format, placement)
        with placement:
            loader.load_weights(model, model_config)
        packing.pack_latent_attention(model, placement, device)
        with placement:
            process_weights_after_loading(model, model_config, device.torch_device)
    packing.pack_matrices(model, placement, device, bits)
    if isinstance(loader, Loader) and format:
        _adopt_cache_scales(config, loader.checkpoint, device)
    return model.eval().requires_grad_(False)


def weight_bytes(model: nn.Module) -> int:
    holders = {getattr(module, "quant_method", module) for module in model.modules()}
    weights = (each.weights for each in holders if isinstance(each, packing.Packed))
    packed = (part for own in weights for weight in own for part in weight)
    return sum(tensor.nbytes for tensor in (*model.parameters(), *packed))


def _least_peak(model: nn.Module, matrices: list[nn.Parameter], bits: int | None) -> int:
    """The memory that loading takes, if the matrices are packed into `bits`."""
    if not bits:
        return weight_bytes(model)
    saved = sum(each.nbytes - each.numel() * bits // 8 for each in matrices)
    # On its way, a matrix or stack has a byte for each code: as pieces, joined, and stacked.
    return weight_bytes(model) - saved + 3 * max(each.numel() for each in matrices)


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


def _adopt_cache_scales(config: VllmConfig, checkpoint: Checkpoint, device: Device) -> None:
    """A layer with scales in the checkpoint gets an int8 cache, unless a flag names a type."""
    calibrated = {extract_layer_index(name): name for name in with_cache_scales(checkpoint)}
    for name, layer in attention_layers(config).items() if calibrated else ():
        owner = calibrated.get(extract_layer_index(name))
        if owner and layer.kv_cache_dtype == "auto":
            sizes = layer.num_kv_heads, layer.head_size, layer.head_size_v
            layer.impl.channel_scales = cache_scales(checkpoint, owner, *sizes).to(
                device.torch_device
            )
