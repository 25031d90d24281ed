"""Kimi Linear and Kimi K3's language model. vLLM's own versions run only on GPUs."""
