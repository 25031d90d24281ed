"""Piton's replacements for vLLM's layers."""
