"""Oracles for RoPE that depends on the sequence length: transformers, one request at a time."""

import math

import torch
import transformers

from tests.support.engines import tokens_of
from tests.support.oracle import Oracle, all_tokens, reported


class _ByRequest(Oracle):
    def expected(self, output):
        return super().expected(output, all_tokens(output)[:-1], prompt=output.prompt_token_ids)


class DynamicOracle(_ByRequest):
    """Dynamic NTK as `generate` runs it: one pass for the prompt, and then one for each token."""

    @torch.no_grad()
    def logits(self, tokens, prompt):
        # A short pass makes the model forget the frequencies of the last request.
        self.model(torch.tensor([[0]]))
        # Up to the trained length, one pass gives what single steps would.
        start = max(len(prompt), self.model.config.max_position_embeddings)
        cache = transformers.DynamicCache(config=self.model.config)
        passes = [self.model(torch.tensor([tokens[:start]]), cache=cache)]
        for token in tokens[start:]:
            passes.append(self.model(torch.tensor([[token]]), cache=cache))
        return torch.cat([result.logits[0] for result in passes]).float()


class LongRopeOracle(_ByRequest):
    """LongRoPE as in Phi-3's `generate`, which starts over once it needs the long factors."""

    def logits(self, tokens, prompt):
        trained_len = self.model.config.rope_parameters["original_max_position_embeddings"]
        logits = super().logits(tokens)
        if len(prompt) <= trained_len:
            logits[:trained_len] = super().logits(tokens[:trained_len])
        return logits


def max_logprob_diff(one, other):
    """Return the largest logprob difference of two outputs, or infinity if their tokens differ."""
    if tokens_of([one]) != tokens_of([other]) or len(reported(one)) != len(reported(other)):
        return math.inf
    return float((reported(one) - reported(other)).abs().max())
