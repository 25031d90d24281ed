"""Turns logits into sampled tokens and logprobs. Start at `Sampler.sample` in `sampler.py`."""
