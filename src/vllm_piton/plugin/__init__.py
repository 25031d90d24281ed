"""The only code that imports vLLM. It translates, and delegates to the rest."""
