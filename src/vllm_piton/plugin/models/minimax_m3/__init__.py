"""MiniMax M3, with its block-sparse attention. vLLM's own classes need CUDA or ROCm."""
