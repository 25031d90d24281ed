"""The paged KV cache: block shapes, the memory budget, and operations on whole blocks."""
