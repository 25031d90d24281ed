"""Reads and checks vLLM's configuration before anything is loaded."""
