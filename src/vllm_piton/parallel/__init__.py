"""Spreading a model over ranks: groups, and what passes between them."""
