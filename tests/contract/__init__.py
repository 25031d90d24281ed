"""Every name of vLLM's that Piton relies on, with its form. See docs/internals/upgrading.md."""
