"""What Piton makes of the launch lines of vllm-ascend and of vLLM's CPU back end."""
