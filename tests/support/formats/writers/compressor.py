"""Writes compressed-tensors test checkpoints with llm-compressor."""

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file
from transformers import AutoConfig, ByT5Tokenizer

from tests.support.formats.writers.files import (
    calibration_loader,
    load_source,
    module_tensors,
    save_dequantized,
)


def _preset(name):
    return preset_name_to_scheme(name, ["Linear"]).model_dump()


def _scheme(weights, inputs=None):
    return {"targets": ["Linear"], "weights": weights, "input_activations": inputs}


_TENSOR = {"num_bits": 8, "strategy": "tensor"}
_CHANNEL = {"num_bits": 8, "strategy": "channel"}

RECIPES = {
    "w8a8-dynamic": _preset("W8A8"),
    "w8a8-static": _scheme(_CHANNEL, _TENSOR),
    "w8a8-static-asym": _scheme(_TENSOR, _TENSOR | {"symmetric": False}),
    "w4a16": _preset("W4A16"),
    "w4a16-asym": _scheme({"num_bits": 4, "group_size": 32, "symmetric": False}),
    "w8a16": _preset("W8A16"),
    "fp8-static": _preset("FP8"),
    "fp8-dynamic": _preset("FP8_DYNAMIC"),
    "fp8-block": _preset("FP8_BLOCK"),
    "nvfp4": _preset("NVFP4"),
    "mxfp4": _preset("MXFP4A16"),
    "mxfp8": _preset("MXFP8A16"),
    "w4a16-vocab": _preset("W4A16") | {"targets": ["Linear", "Embedding"]},
}


def write(recipe, folder):
    """Quantize `folder`/source into `folder`/checkpoint."""
    with load_quantizable_moe():
        model = load_source(folder)
    modifier = QuantizationModifier(
        config_groups={"group_0": recipe},
        ignore=["re:.*gate$", *["lm_head"] * ("Embedding" not in recipe["targets"])],
    )
    inputs = recipe["input_activations"]
    calibration = {}
    if inputs and inputs.get("dynamic") is not True:
        calibration = {"dataset": calibration_loader(), "pipeline": "basic"}
    # The tool wants a tokenizer even for token ids, and this one needs no files.
    oneshot(model=model, recipe=modifier, processor=ByT5Tokenizer(), **calibration)
    model.save_pretrained(folder / "checkpoint", save_compressed=True)
    save_dequantized(folder, _unpack(folder / "checkpoint"))


def _unpack(checkpoint):
    config = AutoConfig.from_pretrained(checkpoint).quantization_config
    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    tensors = load_file(checkpoint / "model.safetensors")
    modules = [name.rsplit(".", 1)[0] for name in tensors if name.endswith(".weight_scale")]
    return {module: _dequantize(compressor, tensors, module, scheme) for module in modules}


def _dequantize(compressor, tensors, module, scheme):
    parts = module_tensors(tensors, module)
    if "mx" in scheme.format:
        parts["weight_scale"] = tensors[f"{module}.weight_scale"]
    # The tool rounds FP4 weights to bfloat16, which is exact only without the global scale.
    global_scale = parts.pop("weight_global_scale", 1)
    return compressor.decompress(parts, scheme)["weight"].float() / global_scale
