"""Writes test checkpoints in DeepSeek's block FP8, with transformers' quantizer."""

from types import SimpleNamespace

from safetensors.torch import load_file
from torch.nn.functional import pad
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.support.formats.writers.files import save_checkpoint, save_dequantized

RECIPES = {"block": 128}


def write(block, folder):
    """Quantize `folder`/source into `folder`/checkpoint."""
    config = FineGrainedFP8Config(weight_block_size=(block, block))
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors = load_file(folder / "source" / "model.safetensors")
    weights = {}
    for name in [name for name in tensors if "_proj" in name and name.endswith(".weight")]:
        rows, columns = tensors[name].shape
        # The quantizer takes only whole blocks. Zeros leave a block's scale as it is.
        padded = pad(tensors[name], (0, -columns % block, 0, -rows % block))
        tensors |= quantizer.convert({name: padded})
        tensors[name] = tensors[name][:rows, :columns]
        scales = tensors[f"{name}_scale_inv"].repeat_interleave(block, 0)
        scales = scales.repeat_interleave(block, 1)[:rows, :columns]
        weights[name.removesuffix(".weight")] = tensors[name].float() * scales
    quantization = {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [block, block],
    }
    save_checkpoint(folder, tensors, quantization)
    save_dequantized(folder, weights)
