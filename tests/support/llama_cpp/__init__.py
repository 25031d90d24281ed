"""GGUF files from llama.cpp's own tools, which `make test-gguf` installs, and their oracles."""
