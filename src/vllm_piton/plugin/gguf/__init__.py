"""Makes of a GGUF file the model folder that vLLM needs: its config, tokenizer and chat template."""
