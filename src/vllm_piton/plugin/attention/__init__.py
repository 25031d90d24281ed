"""Attention backends (MHA and GQA, MLA, DSA, SSM), and the KV cache that their layers use."""
