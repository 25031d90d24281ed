"""From logits to tokens and their scores."""
