"""GLM-5.3-Flash on Piton's operators. vLLM's own version runs only on GPUs."""
