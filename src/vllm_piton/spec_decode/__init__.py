"""Speculative decoding: the proposers that draft tokens for the target model to verify.

`speculator.py` runs after each step. `plugin/spec_decode/` builds all of this from vLLM's config.
"""
