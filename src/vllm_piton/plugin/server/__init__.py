"""What Piton adds to `vllm serve`'s API server: health, draining, the exit status and metrics."""
