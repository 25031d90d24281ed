"""Makes the folder that vLLM needs from a GGUF file: the config, tokenizer and chat template."""
