"""`make conformance`: every architecture that vLLM and transformers share, on a tiny checkpoint."""
