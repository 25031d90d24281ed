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
    """As `generate` runs: the prompt in one pass, and then each token on the KV cache."""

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
        return torch.cat([each.logits[0] for each in passes]).float()


class LongRopeOracle(_ByRequest):
    """As Phi-3's `generate` runs: it starts over when it outgrows the short factors."""

    def logits(self, tokens, prompt):
        trained_len = self.model.config.rope_parameters["original_max_position_embeddings"]
        logits = super().logits(tokens)
        if len(prompt) <= trained_len:
            logits[:trained_len] = super().logits(tokens[:trained_len])
        return logits


def max_logprob_diff(one, other):
    """The largest difference between the logprobs of two outputs for one prompt."""
    if tokens_of([one]) != tokens_of([other]) or len(reported(one)) != len(reported(other)):
        return math.inf
    return float((reported(one) - reported(other)).abs().max())
