"""vLLM's connector interface, on the transfer package."""
