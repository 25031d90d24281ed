"""Metadata builders: the per-step inputs of SSM, DSA, encoder and RoPE layers.

`batch/inputs.py` builds the token ids, positions, slot mappings and block tables that every model
reads. A builder here adds what only some models need.
"""
