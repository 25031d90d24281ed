"""Models that Piton defines itself, in the place of vLLM's."""
