"""What some models read of a step besides tokens, positions and the tables of attention."""
