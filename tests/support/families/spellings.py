"""Checkpoints in the FP8 and FP4 layouts of published models, with random quantized weights.

Each comes with a float copy, whose weights transformers or ModelOpt's formula has decoded.
"""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from tests.support.checkpoints import write_checkpoint
from tests.support.families import kimi_k3
from tests.support.families.configs import DENSE, KIMI, NEMOTRON_3
from tests.support.oracle import Oracle


def _fp8(weight, block):
    """Return transformers' FP8 weight and scales for blocks of the last two dimensions."""
    config = SimpleNamespace(weight_block_size=block, scale_fmt="float")
    qweight, scales = (
        Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"w": weight}).values()
    )
    spread = scales
    for dim in (-2, -1):
        spread = spread.repeat_interleave(weight.shape[dim] // scales.shape[dim], dim)
    return qweight, scales, qweight.float() * spread


def _block_fp8(name, weight):
    qweight, scales, values = _fp8(weight, (128, 128))
    return {name: qweight, f"{name}_scale_inv": scales}, values


def _tensor_fp8(name, weight, scale_names=("weight_scale_inv", "activation_scale")):
    qweight, scale, values = _fp8(weight, None)
    names = (name.removesuffix("weight") + part for part in scale_names)
    return {name: qweight} | dict(
        zip(names, (scale.view(()), torch.tensor(0.02)), strict=True)
    ), values


def _fp4(n, k):
    """Return random pairs of FP4 codes [..., K / 2] for a leading shape `n`, and their values."""
    pairs = torch.randint(256, (*n, k // 2), dtype=torch.uint8)
    return pairs, torch.tensor(FP4_VALUES)[
        torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2).long()
    ]


def _exponents(n, k):
    return torch.randint(3, (*n, k // 32), dtype=torch.uint8) + 124 - (k.bit_length() - 1) // 2


def _gpt_oss_mxfp4(name, weight):
    count, k, n = weight.shape
    blocks, scales = _fp4((count, n), k)[0].view(count, n, -1, 16), _exponents((count, n), k)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def _compressed_mxfp4(name, weight):
    (n, k), (pairs, values) = weight.shape, _fp4(weight.shape[:1], weight.shape[1])
    scales = _exponents((n,), k)
    return {f"{name}_packed": pairs, f"{name}_scale": scales}, values * (
        scales - 127.0
    ).exp2().repeat_interleave(32, 1)


def _mxfp8(name, weight):
    (n, k), scales = weight.shape, _exponents(weight.shape[:1], weight.shape[1]) - 5
    qweight = (64 * torch.randn(n, k)).clamp(-448, 448).to(torch.float8_e4m3fn)
    values = qweight.float() * (scales - 127.0).exp2().repeat_interleave(32, 1)
    return {name: qweight, f"{name}_scale": scales}, values


def _modelslim(name, weight):
    """Attention is in MXFP4, and the rest, with the vocabulary layers, in W4A16."""
    if "self_attn" in name:
        parts, values = _compressed_mxfp4(name, weight)
        return {key.removesuffix("_packed"): x for key, x in parts.items()}, values
    scales = weight.abs().amax(1, keepdim=True) / 7
    qweight = (weight / scales).round().to(torch.int8)
    return {name: qweight, f"{name}_scale": scales, f"{name}_offset": 0 * scales}, qweight * scales


def _modelopt_nvfp4(name, weight):
    """ModelOpt quantizes a stack [count, K, N] along K too, and keeps it transposed."""
    is_stack = weight.dim() == 3
    *n, k = (weight.mT if is_stack else weight).shape
    (pairs, values), second = _fp4(n, k), torch.tensor(k**-0.5 / 700)
    scales = (100 + 300 * torch.rand(*n, k // 16)).to(torch.float8_e4m3fn)
    values = values * scales.float().repeat_interleave(16, -1) * second
    base = f"{name}_" if is_stack else name.removesuffix("weight")
    pairs, scales, values = (x.mT if is_stack else x for x in (pairs, scales, values))
    parts = {"weight_scale": scales, "weight_scale_2": second, "input_scale": second}
    return {name: pairs} | {base + part: x for part, x in parts.items()}, values


class Spelling(NamedTuple):
    """A family in one published layout."""

    config_class: str | None  # Of transformers. None is Kimi K3.
    config: dict
    # What a published model has in place of the tiny sizes. Only its layers and experts are fewer.
    published: dict
    pattern: str  # Finds the names of the quantized tensors.
    quantize: object
    quantization_config: dict


def _widths(hidden_size, intermediate_size, num_heads, num_kv_heads, head_dim=128, **others):
    heads = {
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_dim,
    }
    return {"hidden_size": hidden_size, "intermediate_size": intermediate_size} | heads | others


_TWO = DENSE | {"num_hidden_layers": 2, "intermediate_size": 256}
_PROJECTIONS = r"(_proj|\.w[123])\.weight$"
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_NVFP4 = {
    "producer": {"name": "modelopt"},
    "quantization": {"quant_algo": "NVFP4", "group_size": 16},
}
_MINISTRAL = _TWO, _widths(3072, 9216, 32, 8), _PROJECTIONS
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_KIMI_LAYERS = {
    "kda_layers": [1],
    "full_attn_layers": [2],
    "head_dim": 128,
    "short_conv_kernel_size": 4,
}
_MXFP4_WEIGHTS = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}

SPELLINGS = {
    "minimax_m2": Spelling(
        "MiniMaxM2Config",
        _TWO
        | {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
        },
        _widths(3072, 1536, 48, 8),
        _PROJECTIONS,
        _block_fp8,
        _FP8 | {"fmt": "float8_e4m3fn"},
    ),
    "ministral3": Spelling(
        "Ministral3Config",
        *_MINISTRAL,
        _tensor_fp8,
        _FP8 | {"activation_scheme": "static", "weight_block_size": None},
    ),
    "mistral_layout": Spelling(
        "MistralConfig",
        *_MINISTRAL,
        lambda *args: _tensor_fp8(*args, ("qscale_weight", "qscale_act")),
        {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"},
    ),
    "mxfp8": Spelling(
        "Qwen3Config",
        _TWO,
        _widths(4096, 12288, 32, 8, num_hidden_layers=1),
        _PROJECTIONS,
        _mxfp8,
        {"quant_method": "modelopt", "quant_algo": "MXFP8"},
    ),
    "modelslim": Spelling(
        "Qwen3Config",
        _TWO,
        _widths(4096, 12288, 32, 8, num_hidden_layers=1),
        r"(_proj|embed_tokens|lm_head)\.weight$",
        _modelslim,
        {},
    ),
    "qwen3_vl_moe": Spelling(
        "Qwen3VLMoeConfig",
        _TWO
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
        | {"rope_parameters": _MROPE | {"mrope_section": [12, 10, 10]}},
        _widths(
            2048,
            6144,
            32,
            4,
            moe_intermediate_size=768,
            rope_parameters=_MROPE | {"mrope_section": [24, 20, 20]},
        ),
        r"language_model.*(_proj\.weight|experts\.\w+)$",
        _block_fp8,
        _FP8,
    ),
    "gpt_oss": Spelling(
        "GptOssConfig",
        _TWO
        | {
            "intermediate_size": 96,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 40,
        },
        _widths(2880, 2880, 64, 8, 64),
        r"experts\.\w+_proj$",
        _gpt_oss_mxfp4,
        {"quant_method": "mxfp4"},
    ),
    "llama4": Spelling(
        "Llama4TextConfig",
        _TWO
        | {"intermediate_size_mlp": 128, "num_local_experts": 2, "attention_chunk_size": 128}
        | {"interleave_moe_layer_step": 2, "no_rope_layers": [1, 0]},
        _widths(5120, 8192, 40, 8, intermediate_size_mlp=16384),
        r"(_proj\.weight|experts\.\w+)$",
        _modelopt_nvfp4,
        _NVFP4,
    ),
    "nemotron_3": Spelling(
        "NemotronHConfig",
        NEMOTRON_3 | {"layers_block_type": ["mamba", "moe", "attention"]},
        _widths(
            2688, 1856, 32, 2, moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712
        )
        | {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8},
        _PROJECTIONS,
        _modelopt_nvfp4,
        _NVFP4,
    ),
    "kimi_linear": Spelling(
        "KimiLinearConfig",
        KIMI,
        {
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "moe_intermediate_size": 1024,
            "num_hidden_layers": 2,
        }
        | {
            "num_attention_heads": 32,
            "num_key_value_heads": 32,
            "linear_attn_config": _KIMI_LAYERS | {"num_heads": 32},
        },
        r"\.w[123]\.weight$",
        _modelopt_nvfp4,
        _NVFP4,
    ),
    "kimi_k3": Spelling(
        None,
        kimi_k3.CONFIG,
        {
            "hidden_size": 7168,
            "intermediate_size": 3072,
            "moe_intermediate_size": 3072,
            "num_experts": 3,
        }
        | {
            "routed_expert_hidden_size": 3584,
            "q_lora_rank": 1536,
            "num_attention_heads": 96,
            "num_hidden_layers": 2,
        }
        | {
            "linear_attn_config": kimi_k3.CONFIG["linear_attn_config"]
            | _KIMI_LAYERS
            | {"num_heads": 96}
        },
        r"\.w[123]\.weight$",
        _compressed_mxfp4,
        {
            "quant_method": "compressed-tensors",
            "format": "mxfp4-pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _MXFP4_WEIGHTS}},
        },
    ),
}
_MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
    **{f"mlp.{x}_proj": f"feed_forward.w{n}" for n, x in enumerate(("gate", "down", "up"), 1)},
}


def _write_float(spelling, config, folder):
    config = json.loads(json.dumps(config))
    if spelling.config_class is None:
        return kimi_k3.write(folder, config)
    config_class, kind = (
        getattr(transformers, spelling.config_class),
        transformers.AutoModelForCausalLM,
    )
    if spelling.config_class == "Qwen3VLMoeConfig":
        vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "deepstack_visual_indexes": []}
        config = {
            "text_config": config,
            "vision_config": vision | {"out_hidden_size": config["hidden_size"]},
        }
        kind = transformers.AutoModelForImageTextToText
    return write_checkpoint(config_class(**config), folder, kind)


def _save_as_mistral(tensors, config, quantization, folder):
    """Save in Mistral's own layout, whose Q and K have RoPE's pairs side by side."""
    renamed = {"layers.0.attention.kv_fake_quantizer.qscale_act": torch.tensor(0.05)}
    for name, tensor in tensors.items():
        if re.search(r"[qk]_proj\.weight", name):
            tensor = (
                tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
            )
        for old, new in _MISTRAL_NAMES.items():
            name = name.replace(old, new)
        renamed[name] = tensor
    names = {
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_layers": "num_hidden_layers",
    }
    names |= {
        "n_heads": "num_attention_heads",
        "n_kv_heads": "num_key_value_heads",
        "norm_eps": "rms_norm_eps",
    }
    params = {key: config[key] for key in ("head_dim", "vocab_size", "max_position_embeddings")}
    params |= {key: config[name] for key, name in names.items()} | {"rope_theta": 10000.0}
    (folder / "params.json").write_text(json.dumps(params | {"quantization": quantization}))
    save_file(renamed, folder / "consolidated.safetensors")


def stored_quantized_bytes(folder):
    """Return the size of a checkpoint's FP8 and FP4 weights, with their scales of one byte."""
    (file,) = Path(folder).glob("*.safetensors")
    return sum(x.nbytes for x in load_file(file).values() if x.itemsize == 1)


def write(name, root, published=False):
    """Return a quantized checkpoint's folder, the oracle's maker, and the quantized count."""
    spelling, source, folder = SPELLINGS[name], root / "float", root / "quantized"
    source.mkdir()
    folder.mkdir()
    _write_float(spelling, spelling.config | (spelling.published if published else {}), source)
    floats, tensors, count = {}, {}, 0
    for file in source.glob("model*.safetensors*"):
        floats |= load_file(file) if file.suffix == ".safetensors" else {}
        file.unlink()
    torch.default_generator.manual_seed(0)
    for key, weight in floats.items():
        parts = {key: weight}
        if name == "qwen3_vl_moe" and ".experts." in key:
            # The published stacks are [num_experts, K, N], unlike those that transformers saves.
            parts, values = spelling.quantize(key, weight.mT.contiguous())
            floats[key], count = values.mT, count + weight.numel()
        elif re.search(spelling.pattern, key):
            parts, floats[key] = spelling.quantize(key, weight)
            count += weight.numel()
        tensors |= {
            part: x.clone(memory_format=torch.contiguous_format) for part, x in parts.items()
        }
    save_file(
        {key: x.contiguous() for key, x in floats.items()},
        source / "model.safetensors",
        {"format": "pt"},
    )

    config, quantization = (
        json.loads((source / "config.json").read_text()),
        spelling.quantization_config,
    )
    if name == "mistral_layout":
        _save_as_mistral(tensors, config, quantization, folder)
    elif name == "modelslim":
        schemes = {torch.uint8: "W4A4_MXFP4", torch.int8: "W4A16"}
        description = {key: schemes.get(x.dtype, "FLOAT") for key, x in tensors.items()}
        (folder / "quant_model_description.json").write_text(json.dumps(description))
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "quant_model_weights.safetensors")
    else:
        in_side_file = "quantization" in quantization
        if in_side_file:
            (folder / "hf_quant_config.json").write_text(json.dumps(quantization))
        (folder / "config.json").write_text(
            json.dumps(config | ({} if in_side_file else {"quantization_config": quantization}))
        )
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    def oracle(dtype=torch.float32):
        if spelling.config_class is None:
            return Oracle(kimi_k3.Model(config, load_file(source / "model.safetensors"), dtype))
        if name != "qwen3_vl_moe":
            return Oracle(str(source), dtype)
        return Oracle(transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=dtype))

    return str(folder), oracle, count
