"""Graph mode: capture a forward pass, fuse it, plan its memory, and replay it."""
