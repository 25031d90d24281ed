"""Writes test checkpoints with NVIDIA's ModelOpt."""

import json

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file

from tests.support.formats.writers.files import calibration_tokens, load_source, save_dequantized

# The tool's preset, and whether config.json keeps the copy of hf_quant_config.json that later
# versions of the tool add.
RECIPES = {
    "fp8": ("FP8_DEFAULT_CFG", False),
    "fp8-channel": ("FP8_PER_CHANNEL_PER_TOKEN_CFG", True),
    "fp8-block": ("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", True),
    "nvfp4": ("NVFP4_DEFAULT_CFG", True),
    "nvfp4-side-file": ("NVFP4_DEFAULT_CFG", False),
    "mxfp4": ("MXFP4_DEFAULT_CFG", True),
    "mxfp8": ("MXFP8_DEFAULT_CFG", True),
}


def write(recipe, folder):
    """Quantize `folder`/source into `folder`/checkpoint."""
    preset, is_in_config = recipe
    model, checkpoint = load_source(folder), folder / "checkpoint"
    mtq.quantize(model, getattr(mtq, preset), lambda model: model(calibration_tokens()))
    export_hf_checkpoint(model, export_dir=checkpoint)
    if not is_in_config:
        config = json.loads((checkpoint / "config.json").read_text())
        del config["quantization_config"]
        (checkpoint / "config.json").write_text(json.dumps(config))
    tensors = load_file(checkpoint / "model.safetensors")
    modules = [name.rsplit(".", 1)[0] for name in tensors if name.endswith(".weight_scale")]
    save_dequantized(folder, {module: _dequantize(tensors, module) for module in modules})


def _dequantize(tensors, module):
    weight, scale = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"]
    n, k = weight.shape
    if (second := tensors.get(f"{module}.weight_scale_2")) is not None:
        quantized = NVFP4QTensor(torch.Size((n, 2 * k)), torch.float32, weight)
        return quantized.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
    if weight.dtype == torch.uint8:
        quantized = MXFP4QTensor(torch.Size((n, 2 * k)), torch.float32, weight)
        return quantized.dequantize(scale=scale, block_sizes={-1: 32}).view(n, -1)
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=scale)
    if scale.dim() == 4:
        return (weight.float().view(n // 128, 128, -1, 128) * scale).view(n, k)
    return weight.float() * scale.view(-1, 1)
