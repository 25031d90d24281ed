"""Runs a MindSpore Cell as one more kind of model."""
