"""Loads a checkpoint into a model, and packs its weights for the device."""
