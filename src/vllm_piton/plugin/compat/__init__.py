"""All that depends on vLLM's release, or works around its behaviour."""
