"""DeepSeek V4 in its published types: random codes, and what transformers decodes them to."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests.support.families import checkpoint, new_folder

_SCHEME = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}


def _codes_and_scales(name, rows, depth):
    if ".experts." in name:
        codes, blocks, size = (
            torch.randint(-128, 128, (rows, depth // 2), dtype=torch.int8),
            (rows, depth // 32),
            3,
        )
    else:
        codes, blocks, size = (
            torch.randn(rows, depth).to(torch.float8_e4m3fn),
            (-(-rows // 128), -(-depth // 128)),
            1,
        )
    scales = 2 ** torch.rand(blocks) * depth**-0.5 / size
    return codes, scales.to(torch.float8_e8m0fnu)


def quantized_v4():
    torch.default_generator.manual_seed(0)
    folders = [
        shutil.copytree(checkpoint("deepseek_v4"), new_folder("v4") / "model") for _ in range(2)
    ]
    coded, decoded = (load_file(each / "model.safetensors") for each in folders)
    for name in [each for each in coded if re.search(r"(attn\.w\w+|\.w[123]|wq_b)\.weight$", each)]:
        codes, scales = _codes_and_scales(name, *coded[name].shape)
        coded |= {name: codes, name.replace(".weight", ".scale"): scales}
        decoded[name] = Fp8Dequantize(None)._dequantize_one(codes, scales).float()
    for folder, tensors in zip(folders, (coded, decoded), strict=True):
        save_file(
            {name: x.clone() for name, x in tensors.items()},
            folder / "model.safetensors",
            {"format": "pt"},
        )
    file = Path(folders[0], "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": _SCHEME}))
    return map(str, folders)
