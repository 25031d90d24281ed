"""A tiny checkpoint of each model family in each weight format, and its drafters."""

import json
import re
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

from tests.support import families
from tests.support.checkpoints import WINDOW, write_checkpoint
from tests.support.drafters.networks import Eagle3
from tests.support.families import images, new_folder
from tests.support.families.configs import CONFIGS, DENSE, MLA_MOE
from tests.support.families.draft import DeepseekV4MTPOracle, with_mtp_layer
from tests.support.oracle import Oracle

IMAGES = "qwen3_5_moe"
_MLA = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
_SLIDING_WINDOW = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_QUANTIZED_WEIGHT = re.compile(
    r"(attn\.w[qko]\w+|\.w[123]|(?<!weights)_proj(_with_mqa|_qkvz?)?)\.weight$"
)


def _written(config):
    return write_checkpoint(config, new_folder("pairwise"))


def _hybrid():
    config = CONFIGS["qwen3_next"]()
    config.mlp_only_layers = [1]
    return with_mtp_layer("qwen3_next", _written(config))


_SOURCES = {
    "dense": lambda: _written(transformers.LlamaConfig(**DENSE)),
    # A draft model with one KV head, whose KV cache DCP can shard wherever it can shard MLA's.
    "mqa": lambda: _written(transformers.LlamaConfig(**DENSE | {"num_key_value_heads": 1})),
    "sliding_window": lambda: _written(transformers.Gemma3TextConfig(**DENSE | _SLIDING_WINDOW)),
    "mla": lambda: with_mtp_layer(
        "deepseek_v3", _written(transformers.DeepseekV3Config(**MLA_MOE | _MLA))
    ),
    "hybrid": _hybrid,
    "dsa": lambda: with_mtp_layer("deepseek_v32", families.checkpoint("deepseek_v32")),
    "v4": lambda: DeepseekV4MTPOracle(o_groups=4).model,
    "images": lambda: with_mtp_layer(IMAGES, images.checkpoint(IMAGES)),
    "encoder": lambda: _written(transformers.Qwen3Config(**DENSE, is_causal=False)),
}


def _fp8(weight):
    blocks = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    scales = blocks.kron(torch.ones(128, 128))[: len(weight), : weight.shape[1]]
    qweight = (weight / scales).to(torch.float8_e4m3fn)
    return {"weight": qweight, "weight_scale_inv": blocks}, qweight.float() * scales


def _int4(weight):
    groups = weight.unflatten(1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True) / 7
    qweight = (groups / scales).round()
    stored = {
        "weight_packed": pack_to_int32(qweight.flatten(1).to(torch.int8), 4),
        "weight_scale": scales[..., 0],
        "weight_shape": torch.tensor(weight.shape),
    }
    return stored, (qweight * scales).flatten(1)


def _int8(weight):
    scales = weight.abs().amax(1, keepdim=True) / 127
    qweight = (weight / scales).round()
    return {"weight": qweight.to(torch.int8), "weight_scale": scales}, qweight * scales


def _scheme(**config):
    groups = {"group_0": {"targets": ["Linear"], **config}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


_FORMATS = {
    "fp8": (_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "int4": (_int4, _scheme(weights={"num_bits": 4, "strategy": "group", "group_size": 32})),
    "w8a8": (
        _int8,
        _scheme(
            weights={"num_bits": 8, "strategy": "channel"},
            input_activations={"num_bits": 8, "strategy": "token", "dynamic": True},
        ),
    ),
}


class Model(NamedTuple):
    served: str
    # The dequantized checkpoint, for transformers.
    decoded: str


@cache
def model_of(family, weights="float"):
    if weights == "float":
        return Model(*[str(_SOURCES[family]())] * 2)
    source, (quantize, scheme) = model_of(family).served, _FORMATS[weights]
    folders = [shutil.copytree(source, new_folder(family) / "model") for _ in range(2)]
    quantized, decoded = (load_file(each / "model.safetensors") for each in folders)
    for name in [
        each for each in quantized if _QUANTIZED_WEIGHT.search(each) and "visual" not in each
    ]:
        parts, decoded[name] = quantize(quantized.pop(name).float())
        quantized |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
    for folder, tensors in zip(folders, (quantized, decoded), strict=True):
        copies = {name: each.contiguous().clone() for name, each in tensors.items()}
        save_file(copies, folder / "model.safetensors", {"format": "pt"})
    file = Path(folders[0], "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": scheme}))
    return Model(*map(str, folders))


@cache
def _eagle3(family):
    """Write an untrained EAGLE-3 head. tests/spec_decode checks the quality of drafts."""
    drafter, folder = Eagle3(Oracle(model_of(family).decoded).model), new_folder("eagle3")
    drafter.config.save_pretrained(folder)
    save_file(drafter.state_dict(), folder / "model.safetensors")
    return {"method": "eagle3", "model": str(folder)}


def drafter_of(family, drafts):
    if drafts == "suffix":
        config = {"method": "suffix"}
    elif drafts == "model":
        drafter = model_of(family if family == "sliding_window" else "mqa")
        config = {"method": "draft_model", "model": drafter.served}
    else:
        config = _eagle3(family) if family in ("dense", "sliding_window") else {"method": "mtp"}
    return config | {"num_speculative_tokens": 2}
