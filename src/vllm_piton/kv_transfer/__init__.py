"""Moves the cache of a prompt from the server that computed it to one that decodes."""
