"""The worker and the model runner, which serve vLLM's calls from start-up to shutdown."""
