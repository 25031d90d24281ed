"""`make conformance`: serves, tiny, each architecture that vLLM and transformers share."""
