"""Reference decoders for quantized checkpoints, in plain float32 and independent of Piton's."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file


@dataclass(frozen=True)
class StaticRounding:
    """Rounds to int8 and back, with a fixed scale and zero point."""

    scale: torch.Tensor
    offset: torch.Tensor | float

    def __call__(self, x):
        levels = (x.float() / self.scale + self.offset).round().clamp(-128, 127)
        return ((levels - self.offset) * self.scale).to(x.dtype)


def round_per_token(x):
    """Round to int8 and back, with an absmax scale for each token."""
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((x.float() / scale).round() * scale).to(x.dtype)


@dataclass
class Decoded:
    """A checkpoint in float32. Every dict is keyed by names from the checkpoint."""

    tensors: dict  # As stored, but for biases that a format folds into something else.
    weights: dict = field(default_factory=dict)  # Module -> [out, in].
    inputs: dict = field(default_factory=dict)  # Module -> its activation fake-quantizer.
    caches: dict = field(default_factory=dict)  # k_proj or v_proj -> its KV cache fake-quantizer.


def read_tensors(folder):
    """Return the tensors of all safetensors files in `folder`."""
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def decode_unpacked(folder):
    """Decode a case whose tool has written dequantized.safetensors itself."""
    tensors = read_tensors(folder / "checkpoint")
    decoded = Decoded(tensors, load_file(folder / "dequantized.safetensors"))
    config = json.loads((folder / "checkpoint" / "config.json").read_text())
    for group in config.get("quantization_config", {}).get("config_groups", {}).values():
        inputs = group.get("input_activations")
        if inputs and inputs["type"] == "int":
            for module in decoded.weights:
                decoded.inputs[module] = (
                    round_per_token
                    if inputs["dynamic"]
                    else StaticRounding(
                        tensors[f"{module}.input_scale"].float(),
                        float(tensors.get(f"{module}.input_zero_point", 0)),
                    )
                )
    return decoded


def decode_modelslim(folder):
    """Decode a ModelSlim case from its description file and tensors."""
    (file,) = (folder / "checkpoint").glob("quant_model_description*.json")
    description = json.loads(file.read_text())
    decoded = Decoded(read_tensors(folder / "checkpoint"))
    modules = {}
    for name, tensor in decoded.tensors.items():
        module, suffix = name.rsplit(".", 1)
        modules.setdefault(module, {})[suffix] = tensor
    for module, parts in modules.items():
        if "kv_cache_scale" in parts:
            decoded.caches[module] = StaticRounding(
                parts["kv_cache_scale"].float().flatten(),
                parts["kv_cache_offset"].float().flatten(),
            )
        kind = description.get(f"{module}.weight", "FLOAT")
        if "weight" not in parts or (parts["weight"].is_floating_point() and "FP" not in kind):
            continue
        if "FP" in kind:
            decoded.weights[module] = _minifloat(parts)
        elif kind == "W8A8":
            weight, bias, rounding = _static(parts)
            decoded.weights[module], decoded.inputs[module] = weight, rounding
            decoded.tensors[f"{module}.bias"] = bias
        else:
            decoded.weights[module] = _scaled(parts, kind == "W4A16" and "version" in description)
            if not kind.endswith("A16"):
                assert kind in ("W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC", "W4A4_DYNAMIC"), kind
                decoded.inputs[module] = round_per_token
    return decoded


def _static(parts):
    """Express (int8_x @ weight.T + quant_bias) * deq_scale as a float layer on rounded inputs."""
    product = parts["deq_scale"]
    if product.dtype == torch.int64:
        product = product.int().view(torch.float32)
    scale, offset = parts["input_scale"].float(), parts["input_offset"].float()
    weight = parts["weight"].float()
    bias = (parts["quant_bias"] + offset.double() * weight.sum(1)) * product
    return weight * (product / scale)[:, None], bias.float(), StaticRounding(scale, offset)


def _minifloat(parts):
    weight, scale = parts["weight"], parts["weight_scale"]
    if weight.dtype == torch.uint8:
        codes = torch.stack([weight & 15, weight >> 4], 2).flatten(1).long()
        exponent, mantissa = codes >> 1 & 3, codes & 1
        magnitude = torch.where(exponent > 0, (2 + mantissa) * 2.0 ** (exponent - 2), mantissa / 2)
        weight = magnitude * (1 - 2 * (codes >> 3))
    scale = 2.0 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale
    for factor in (scale, parts.get("weight_dual_scale", torch.ones(len(weight)))):
        factor = factor.reshape(len(weight), -1, 1)
        weight = (weight.float().unflatten(1, (factor.shape[1], -1)) * factor).flatten(1)
    return weight


def _scaled(parts, is_packed):
    weight = parts["weight"]
    if is_packed and parts["weight_scale"].numel() == len(weight):
        weight = torch.stack([weight << 4 >> 4, weight >> 4], 2).flatten(1)
    if len(weight) != len(parts["weight_scale"]):
        # Signed nibbles, the even row in the low one.
        weight = torch.stack([weight << 4 >> 4, weight >> 4], 1).flatten(0, 1)
    weight = weight.float()
    for stage in ("_second", ""):
        if f"weight_scale{stage}" in parts:
            scale, offset = (
                parts[f"weight_{part}{stage}"].float().reshape(len(weight), -1, 1)
                for part in ("scale", "offset")
            )
            weight = ((weight.unflatten(1, (scale.shape[1], -1)) - offset) * scale).flatten(1)
    return weight
