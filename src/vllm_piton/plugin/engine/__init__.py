"""The worker and the model runner: vLLM's calls from start-up to shutdown."""
