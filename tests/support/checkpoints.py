"""Tiny random checkpoints, written by transformers."""

import torch
import transformers

VOCABULARY = 331
WINDOW = 40

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_MIXED = {
    "num_hidden_layers": 4,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 40,
    "query_pre_attn_scalar": 24,
}

CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_SIZES, tie_word_embeddings=True, mlp_bias=True),
    "qwen2": lambda: transformers.Qwen2Config(**_SIZES),
    "qwen3": lambda: transformers.Qwen3Config(**_SIZES, head_dim=32),
    "mistral": lambda: transformers.MistralConfig(**_SIZES, sliding_window=WINDOW),
    "gemma3": lambda: transformers.Gemma3TextConfig(**_SIZES | _MIXED),
    # Soft caps on attention and on the logits.
    "gemma2": lambda: transformers.Gemma2Config(
        **_SIZES | _MIXED, attn_logit_softcapping=3.0, final_logit_softcapping=5.0
    ),
    # ALiBi.
    "bloom": lambda: transformers.BloomConfig(
        vocab_size=VOCABULARY, hidden_size=96, n_layer=2, n_head=6
    ),
    # Interleaved rotary, and norms that Piton has no kernel for.
    "cohere": lambda: transformers.CohereConfig(**_SIZES, logit_scale=0.5),
}


def write_checkpoint(config, folder):
    """Weights are large enough for attention to be sharp, and no norm or bias is at its default."""
    generator = torch.Generator().manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() == 1:
                parameter += 0.2 * noise
            else:
                parameter.copy_(noise * 1.3 * parameter.shape[1] ** -0.5)
            # Every type then holds the same weights.
            parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder)
    return str(folder)


def random_prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]
