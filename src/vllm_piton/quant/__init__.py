"""Checkpoint formats, each decoded to one device-neutral weight type."""
