"""RoPE that holds for every position of a request, whatever else is in its batch."""
