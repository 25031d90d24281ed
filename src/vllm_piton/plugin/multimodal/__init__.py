"""Multimodal models: the vision encoder, its output cache, merged embeddings and M-RoPE."""
