"""Checkpoint files and quantization formats: AWQ, GPTQ, FP8, FP4, ModelSlim and others.

Every format is decoded to the device-neutral `QuantizedMatrix`. Shapes use GEMM terms: a weight is
[N, K], with N output channels and K input channels.
"""
