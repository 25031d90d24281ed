"""transformers as the oracle, on the engine's own tokens."""

import torch
import transformers

FLOAT32_BOUND = 2e-3


class Oracle:
    def __init__(self, model, dtype=torch.float32):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, attn_implementation="eager"
        )

    @torch.no_grad()
    def logits(self, tokens, **inputs):
        """Row i scores token i + 1."""
        ids = torch.tensor([tokens])
        return self.model(ids, attention_mask=torch.ones_like(ids), **inputs).logits[0].float()

    def expected(self, output, tokens=None, **inputs):
        """Its own value for each of `reported(output)`."""
        logprobs = self.logits(tokens or all_tokens(output), **inputs).log_softmax(-1)
        rows, columns, _ = zip(*_entries(output), strict=True)
        return logprobs[rows, columns]

    def worst_error(self, outputs):
        return max(float((reported(each) - self.expected(each)).abs().max()) for each in outputs)


def all_tokens(output):
    return [*output.prompt_token_ids, *output.outputs[0].token_ids]


def reported(output):
    return torch.tensor([value for *_, value in _entries(output)])


def _entries(output):
    prompt = output.prompt_logprobs or [None] * len(output.prompt_token_ids)
    assert len(prompt) == len(output.prompt_token_ids)
    for position, scores in enumerate([*prompt, *output.outputs[0].logprobs]):
        for token, score in (scores or {}).items():
            yield position - 1, token, score.logprob
