"""Writes act-order checkpoints with an older llm-compressor. The current one has no g_idx."""

from compressed_tensors.compressors.quantized_compressors.pack_quantized import unpack_from_int32
from compressed_tensors.quantization.lifecycle.forward import dequantize
from llmcompressor import Oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from safetensors.torch import load_file
from transformers import ByT5Tokenizer

from tests.support.formats.writers.files import (
    calibration_loader,
    load_source,
    module_tensors,
    save_dequantized,
)

RECIPES = {
    "w4a16-actorder": {"num_bits": 4, "group_size": 64, "actorder": "group"},
    "w4a16-asym-actorder": {
        "num_bits": 4,
        "group_size": 64,
        "actorder": "group",
        "symmetric": False,
    },
}


def write(recipe, folder):
    """Quantize `folder`/source into `folder`/checkpoint."""
    model = load_source(folder)
    group = {"targets": ["Linear"], "weights": recipe}
    run = Oneshot(
        model=model,
        recipe=GPTQModifier(config_groups={"group_0": group}, ignore=["lm_head", "re:.*gate$"]),
        # The tool wants a tokenizer even for token ids, and this one needs no files.
        processor=ByT5Tokenizer(),
        pipeline="basic",
    )
    run.apply_recipe_modifiers(calibration_loader())
    model.save_pretrained(folder / "checkpoint", save_compressed=True)
    tensors = load_file(folder / "checkpoint" / "model.safetensors")
    modules = [name.rsplit(".", 1)[0] for name in tensors if name.endswith(".weight_scale")]
    save_dequantized(folder, {name: _unpack(module_tensors(tensors, name)) for name in modules})


def _unpack(parts):
    """Dequantize step by step, since this version's decompressor refuses packed zero points."""
    scale, zero = parts["weight_scale"], parts.get("weight_zero_point")
    if zero is not None:
        zero = unpack_from_int32(zero, 4, scale.shape, packed_dim=0)
    levels = unpack_from_int32(parts["weight_packed"], 4, parts["weight_shape"])
    return dequantize(levels, scale, zero, g_idx=parts["weight_g_idx"])
