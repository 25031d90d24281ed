"""Attention back ends (MHA and GQA, MLA, DSA, SSM) and their KV caches."""
