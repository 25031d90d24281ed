"""Reads GGUF files as if they were the checkpoints that llama.cpp's converter made them from."""
