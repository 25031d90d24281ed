"""Tiny random checkpoints, written by transformers, in sizes that the fused operators take."""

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
    return transformers.Qwen3Config(**_SIZES, num_key_value_heads=2, head_dim=128)


def windowed() -> Any:
    return transformers.MistralConfig(**_SIZES, num_key_value_heads=2, sliding_window=100)


def deepseek() -> Any:
    """Its latents and heads have the published widths."""
    return transformers.DeepseekV3Config(**_SIZES, **_DEEPSEEK)


@torch.no_grad()
def randomize_weights(model: torch.nn.Module) -> None:
    """Weights get large enough for attention to be sharp, and no norm or bias keeps its default."""
    generator = torch.Generator().manual_seed(0)
    corrections = (each for name, each in model.named_buffers() if "correction" in name)
    for parameter in (*model.parameters(), *corrections):
        noise = torch.randn(parameter.shape, generator=generator)
        inputs = parameter.shape[1 if parameter.dim() > 3 else -1 :].numel()
        start = parameter + 0.2 * noise if parameter.dim() == 1 else noise * 1.3 * inputs**-0.5
        # Every type then holds the same weights.
        parameter.copy_(start.bfloat16())
    # These give each token its experts.
    for table in (each for name, each in model.named_buffers() if "tid2eid" in name):
        noise = torch.rand(len(table), 2 * table.shape[1], generator=generator)
        table.copy_(noise.argsort()[:, : table.shape[1]])


def write_checkpoint(
    config: Any, folder: Path, kind: Any = transformers.AutoModelForCausalLM
) -> str:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = kind.from_config(config, dtype=torch.float32)
    randomize_weights(model)
    model.save_pretrained(folder)
    return str(folder)


def random_prompts(*lengths: int, seed: int = 0) -> list[list[int]]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCAB_SIZE, (n,), generator=generator).tolist() for n in lengths]
