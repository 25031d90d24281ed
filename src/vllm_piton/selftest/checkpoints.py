"""Tiny random checkpoints, written by transformers, in sizes that Ascend's fused operators take."""

from pathlib import Path
from typing import Any

import torch
import transformers

VOCAB_SIZE = 331
_SIZES: dict[str, Any] = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
_DEEPSEEK: dict[str, Any] = {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}


def dense() -> Any:
    """Return the config of a tiny dense GQA model (Qwen3)."""
    return transformers.Qwen3Config(**_SIZES, num_key_value_heads=2, head_dim=128)


def windowed() -> Any:
    """Return the config of a tiny sliding-window model (Mistral)."""
    return transformers.MistralConfig(**_SIZES, num_key_value_heads=2, sliding_window=100)


def deepseek() -> Any:
    """Return the config of a tiny MLA and MoE model (DeepSeek V3), with the real head sizes."""
    return transformers.DeepseekV3Config(**_SIZES, **_DEEPSEEK)


def dense_of_size(num_bytes: int) -> Any:
    """Return the config of a dense GQA model (Qwen3) with about this many bytes in 16 bits."""
    # A layer has about 12 * hidden_size**2 weights. Take the widest of which four fit.
    hidden_size = next((n for n in (4096, 2048, 1024) if 4 * 24 * n**2 <= num_bytes), 512)
    return transformers.Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        vocab_size=2 * hidden_size,
        hidden_size=hidden_size,
        intermediate_size=3 * hidden_size,
        num_hidden_layers=max(1, num_bytes // (24 * hidden_size**2)),
        num_attention_heads=hidden_size // 128,
        num_key_value_heads=hidden_size // 512,
        head_dim=128,
        max_position_embeddings=512,
    )


@torch.no_grad()
def randomize_weights(model: torch.nn.Module) -> None:
    """Overwrite all weights with seeded noise, so that no norm or bias keeps its default.

    The weights are large enough to make attention sharp.
    """
    generator = torch.Generator().manual_seed(0)
    corrections = (buffer for name, buffer in model.named_buffers() if "correction" in name)
    for parameter in (*model.parameters(), *corrections):
        noise = torch.randn(parameter.shape, generator=generator)
        fan_in = parameter.shape[1 if parameter.dim() > 3 else -1 :].numel()
        start = parameter + 0.2 * noise if parameter.dim() == 1 else noise * 1.3 * fan_in**-0.5
        # Rounded to bfloat16, so that every dtype loads the same weights.
        parameter.copy_(start.bfloat16())
    # Hash routing tables, which map each token ID to its experts.
    for table in (buffer for name, buffer in model.named_buffers() if "tid2eid" in name):
        noise = torch.rand(len(table), 2 * table.shape[1], generator=generator)
        table.copy_(noise.argsort()[:, : table.shape[1]])


def write_checkpoint(
    config: Any, folder: Path, kind: Any = transformers.AutoModelForCausalLM
) -> str:
    """Save a randomized model of `config` to `folder`, and return the path.

    `kind` is the transformers auto class that builds it.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = kind.from_config(config, dtype=torch.float32)
    randomize_weights(model)
    model.save_pretrained(folder)
    return str(folder)


def random_prompts(*lengths: int, seed: int = 0) -> list[list[int]]:
    """Return one list of random token IDs for each length."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCAB_SIZE, (n,), generator=generator).tolist() for n in lengths]
