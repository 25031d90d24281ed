"""Guesses at a request's next tokens, for the next step to check."""
