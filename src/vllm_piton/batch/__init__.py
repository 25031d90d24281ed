"""Per-request state, and the batch of one step that is derived from that state."""
