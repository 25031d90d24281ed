"""Tiny checkpoints from the real quantization tools, with a transformers oracle for each."""

from tests.support.formats.cases import CASES
from tests.support.formats.model import dequantized_model, dequantized_weights, source_model
from tests.support.formats.store import quantized_checkpoint

__all__ = [
    "CASES",
    "dequantized_model",
    "dequantized_weights",
    "quantized_checkpoint",
    "source_model",
]
