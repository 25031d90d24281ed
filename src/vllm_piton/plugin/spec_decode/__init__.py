"""Joins vLLM's drafters and its `--speculative-config` to the proposers."""
