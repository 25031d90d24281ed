"""The paged cache, over one backing allocation."""
