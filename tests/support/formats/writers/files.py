"""What the writers read and leave in a case's folder."""

import json

import torch
import transformers
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from tests.support.checkpoints import random_prompts


def calibration_tokens():
    """[samples, tokens], enough to reach every expert."""
    return torch.tensor(random_prompts(*[128] * 4, seed=1))


def calibration_loader():
    return DataLoader([{"input_ids": row} for row in calibration_tokens()], batch_size=4)


def load_source(folder, dtype="auto"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "source", torch_dtype=dtype)


def save_checkpoint(folder, tensors, quantization):
    checkpoint = folder / "checkpoint"
    checkpoint.mkdir()
    config = json.loads((folder / "source" / "config.json").read_text())
    config["quantization_config"] = quantization
    (checkpoint / "config.json").write_text(json.dumps(config, indent=2))
    save_file(_contiguous(tensors), checkpoint / "model.safetensors", {"format": "pt"})


def save_dequantized(folder, weights):
    assert weights and all(each.dtype == torch.float32 for each in weights.values())
    save_file(_contiguous(weights), folder / "dequantized.safetensors")


def module_tensors(tensors, module):
    """By suffix, with floats widened so that a tool's unpacking does not round."""
    return {
        name.removeprefix(f"{module}."): each.float() if "scale" in name else each
        for name, each in tensors.items()
        if name.startswith(f"{module}.")
    }


def _contiguous(tensors):
    return {name: each.contiguous() for name, each in tensors.items()}
