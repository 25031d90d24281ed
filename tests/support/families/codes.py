"""The sparse models as they are published: random codes, and the floats that they stand for."""

import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests.support.checkpoints import write_checkpoint
from tests.support.families import checkpoint, new_folder
from tests.support.families.configs import V4

_SCHEME = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
_YARN = {"factor": 8, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
# Under the keys of its own config.json, which are not those that transformers saves.
_PUBLISHED_V4 = V4 | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_hash_layers": 1,
    "qk_rope_head_dim": 64,
    "rope_scaling": {"type": "yarn", **_YARN},
}
_CODED = re.compile(r"(attn\.w\w+|\.w[123k]|wq_b|(?<!weights)_proj(_with_mqa)?)\.weight$")


def _fp4(rows, depth):
    codes = torch.randint(-128, 128, (rows, depth // 2), dtype=torch.int8)
    scales = (2 ** torch.rand(rows, depth // 32) * depth**-0.5 / 3).to(torch.float8_e8m0fnu)
    return codes, scales, Fp8Dequantize(None)._dequantize_one(codes, scales).float()


def _fp8(rows, depth):
    codes = torch.randn(rows, depth).to(torch.float8_e4m3fn)
    scales = (2 ** torch.rand(-(-rows // 128), -(-depth // 128)) * depth**-0.5).to(
        torch.float8_e8m0fnu
    )
    return codes, scales, codes.float() * scales.float().kron(torch.ones(128, 128))[:rows, :depth]


def _source(family):
    if family != "deepseek_v4":
        return checkpoint(family)
    config = transformers.DeepseekV4Config(**json.loads(text := json.dumps(_PUBLISHED_V4)))
    Path(folder := write_checkpoint(config, new_folder(family)), "config.json").write_text(text)
    return folder


def coded_and_decoded(family):
    source, is_v4 = _source(family), family == "deepseek_v4"
    folders = [shutil.copytree(source, new_folder(family) / "model") for _ in range(2)]
    coded, decoded = (load_file(each / "model.safetensors") for each in folders)
    torch.default_generator.manual_seed(0)
    for name in list(filter(_CODED.search, coded)):
        make = _fp4 if is_v4 and ".experts." in name else _fp8
        coded[name], scales, decoded[name] = make(*coded[name].shape)
        coded |= (
            {name.replace(".weight", ".scale"): scales}
            if is_v4
            else {f"{name}_scale_inv": scales.float()}
        )
    for folder, tensors in zip(folders, (coded, decoded), strict=True):
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        save_file(copies, folder / "model.safetensors", {"format": "pt"})
    file = folders[0] / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": _SCHEME}))
    return map(str, folders)
