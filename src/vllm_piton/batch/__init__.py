"""Per-request records, and the tensors of one step derived from them."""
