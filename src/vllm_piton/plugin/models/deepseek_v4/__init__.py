"""DeepSeek V4 on Piton's operators. Each of vLLM's versions needs one vendor's kernels."""
