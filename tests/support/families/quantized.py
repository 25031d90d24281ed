"""DeepSeek V3.2 and V4 checkpoints with random FP8 and FP4 weights, in the published formats."""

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

_QUANTIZATION_CONFIG = {
    "quant_method": "fp8",
    "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
}
_YARN = {"factor": 8, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
# The published config.json has other keys than the one that transformers saves.
_PUBLISHED_V4 = V4 | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_hash_layers": 1,
    "qk_rope_head_dim": 64,
    "rope_scaling": {"type": "yarn", **_YARN},
}
# Of DeepSeek-V4-Flash, with fewer layers and experts.
V4_FLASH_WIDTHS = {
    "hidden_size": 4096,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 64,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "index_n_heads": 64,
    "index_topk": 512,
    "sliding_window": 128,
    "n_routed_experts": 4,
    "num_hidden_layers": 2,
    "compress_ratios": [0, 4, 0],
}
_QUANTIZED = re.compile(r"(attn\.w\w+|\.w[123k]|wq_b|(?<!weights)_proj(_with_mqa)?)\.weight$")


def _fp4(n, k):
    """Return a random FP4 weight [n, k], its group scales, and its values in float32."""
    qweight = torch.randint(-128, 128, (n, k // 2), dtype=torch.int8)
    scales = (2 ** torch.rand(n, k // 32) * k**-0.5 / 3).to(torch.float8_e8m0fnu)
    return qweight, scales, Fp8Dequantize(None)._dequantize_one(qweight, scales).float()


def _fp8(n, k):
    """Return a random FP8 weight [n, k], its 128 x 128 block scales, and its values in float32."""
    qweight = torch.randn(n, k).to(torch.float8_e4m3fn)
    scales = (2 ** torch.rand(-(-n // 128), -(-k // 128)) * k**-0.5).to(torch.float8_e8m0fnu)
    return qweight, scales, qweight.float() * scales.float().kron(torch.ones(128, 128))[:n, :k]


def _source(family, widths):
    if family != "deepseek_v4":
        return checkpoint(family)
    config = transformers.DeepseekV4Config(
        **json.loads(text := json.dumps(_PUBLISHED_V4 | dict(widths)))
    )
    Path(folder := write_checkpoint(config, new_folder(family)), "config.json").write_text(text)
    return folder


def quantized_and_dequantized(family, widths=()):
    """Return the folders of a quantized checkpoint, and of the same weights in float32."""
    source, is_v4 = _source(family, widths), family == "deepseek_v4"
    folders = [shutil.copytree(source, new_folder(family) / "model") for _ in range(2)]
    quantized, dequantized = (load_file(folder / "model.safetensors") for folder in folders)
    torch.default_generator.manual_seed(0)
    for name in list(filter(_QUANTIZED.search, quantized)):
        make = _fp4 if is_v4 and ".experts." in name else _fp8
        quantized[name], scales, dequantized[name] = make(*quantized[name].shape)
        quantized |= (
            {name.replace(".weight", ".scale"): scales}
            if is_v4
            else {f"{name}_scale_inv": scales.float()}
        )
    for folder, tensors in zip(folders, (quantized, dequantized), strict=True):
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        save_file(copies, folder / "model.safetensors", {"format": "pt"})
    file = folders[0] / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"quantization_config": _QUANTIZATION_CONFIG})
    )
    return map(str, folders)
