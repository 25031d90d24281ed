"""Reads and checks the `VllmConfig` at start-up, before any weight is loaded."""
