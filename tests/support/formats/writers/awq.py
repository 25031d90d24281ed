"""Writes AWQ test checkpoints with AutoAWQ, in its GEMM layout."""

import torch
from awq import AutoAWQForCausalLM
from awq.utils.packing_utils import dequantize_gemm
from safetensors.torch import load_file

from tests.support.formats.writers.files import calibration_tokens, save_dequantized

RECIPES = {"w4": {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}}


def write(recipe, folder):
    """Quantize `folder`/source into `folder`/checkpoint."""
    model = AutoAWQForCausalLM.from_pretrained(
        str(folder / "source"), trust_remote_code=False, device_map="cpu"
    )
    # The search is slow in float16 on a CPU, so it gets few tokens and no clipping.
    tokens = calibration_tokens()[:1, :32]
    model.quantize(None, recipe, calib_data=tokens.tolist(), max_calib_seq_len=32, apply_clip=False)
    model.save_quantized(str(folder / "checkpoint"))
    tensors = load_file(folder / "checkpoint" / "model.safetensors")
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    weights = {
        module: dequantize_gemm(
            tensors[f"{module}.qweight"],
            tensors[f"{module}.qzeros"],
            tensors[f"{module}.scales"].to(torch.float32),
            recipe["w_bit"],
            recipe["q_group_size"],
        ).T
        for module in modules
    }
    save_dequantized(folder, weights)
