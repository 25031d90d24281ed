"""Piton's replacements for vLLM's layers: linear, norms, RoPE, activations, MoE and vision."""
