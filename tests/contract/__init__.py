"""What Piton relies on in vLLM and torch. See docs/internals/upgrading.md."""
