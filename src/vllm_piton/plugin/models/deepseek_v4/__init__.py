"""DeepSeek V4 on Piton's operators. vLLM's own are each for one vendor's kernels."""
