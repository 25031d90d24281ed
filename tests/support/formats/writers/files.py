"""Calibration data for the writers, and the files that they read and write in a case's folder."""

import json

import torch
import transformers
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from tests.support.checkpoints import random_prompts


def calibration_tokens():
    """Return token ids [num_samples, num_tokens], enough to reach every expert."""
    return torch.tensor(random_prompts(*[128] * 4, seed=1))


def calibration_loader():
    """Return `calibration_tokens` as one batch of a DataLoader."""
    return DataLoader([{"input_ids": row} for row in calibration_tokens()], batch_size=4)


def load_source(folder, dtype="auto"):
    """Load a case's float model with transformers."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "source", torch_dtype=dtype)


def save_checkpoint(folder, tensors, quantization):
    """Write a case's checkpoint/, with `quantization` as its `quantization_config`."""
    checkpoint = folder / "checkpoint"
    checkpoint.mkdir()
    config = json.loads((folder / "source" / "config.json").read_text())
    config["quantization_config"] = quantization
    (checkpoint / "config.json").write_text(json.dumps(config, indent=2))
    save_file(_contiguous(tensors), checkpoint / "model.safetensors", {"format": "pt"})


def save_dequantized(folder, weights):
    """Write the tool's own float32 dequantization [N, K] of each module, for the oracle."""
    assert weights and all(x.dtype == torch.float32 for x in weights.values())
    save_file(_contiguous(weights), folder / "dequantized.safetensors")


def module_tensors(tensors, module):
    """Return a module's tensors by suffix, with float32 scales so that unpacking does not round."""
    return {
        name.removeprefix(f"{module}."): x.float() if "scale" in name else x
        for name, x in tensors.items()
        if name.startswith(f"{module}.")
    }


def _contiguous(tensors):
    return {name: x.contiguous() for name, x in tensors.items()}
