"""Piton, a hardware plugin for vLLM."""
