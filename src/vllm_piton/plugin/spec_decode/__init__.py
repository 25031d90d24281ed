"""Connects `--speculative-config` and vLLM's drafter models to the proposers in `spec_decode/`."""
