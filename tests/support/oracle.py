"""The oracle: transformers' logprobs for the tokens that the engine has generated."""

from copy import deepcopy

import torch
import transformers

from tests.support.engines import generate, preemptions

FLOAT32_BOUND = 2e-3
# For `assert_rounds_as`: prompts too short for a rounding tie, and some that cross blocks.
ROUNDED_LENGTHS = (*[1, 2] * 16, 31, 101, 150)


class Oracle:
    def __init__(self, model, dtype=torch.float32):
        """`model` is a transformers model, or a checkpoint's name or path."""
        if isinstance(model, str):
            # vLLM registers a config of its own under this model type.
            is_kimi = transformers.AutoConfig.from_pretrained(model).model_type == "kimi_linear"
            kind = (
                transformers.KimiLinearForCausalLM if is_kimi else transformers.AutoModelForCausalLM
            )
            model = kind.from_pretrained(
                model, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
            )
        self.model = model

    @torch.no_grad()
    def logits(self, tokens, **inputs):
        """Return the logits [num_tokens, vocab_size], where position i predicts token i + 1."""
        ids = torch.tensor([tokens])
        return self.model(ids, attention_mask=torch.ones_like(ids), **inputs).logits[0].float()

    def expected(self, output, tokens=None, **inputs):
        """Return transformers' logprob for each entry of `reported(output)`."""
        logprobs = self.logits(tokens or all_tokens(output), **inputs).log_softmax(-1)
        positions, token_ids, _ = zip(*_entries(output), strict=True)
        return logprobs[positions, token_ids]

    def rounded(self, dtype=torch.bfloat16):
        return Oracle(deepcopy(self.model).to(dtype))

    def worst_error(self, outputs):
        """Return the largest logprob error. This uses torch's `max`, since Python's skips a NaN."""
        return float(torch.cat([reported(x) - self.expected(x) for x in outputs]).abs().max())


def assert_agrees_in_every_situation(llm, oracle, prompts, crowd):
    """Check logprobs on fresh prompts, on a prefix cache hit, and under preemption.

    The engine's KV cache must be too small to decode all prompts of `crowd` at once.
    """
    fresh = generate(llm, prompts, prompt_logprobs=2)
    assert oracle.worst_error(fresh) < FLOAT32_BOUND

    generate(llm, prompts[-1:])
    (repeated,) = generate(llm, prompts[-1:])
    assert repeated.num_cached_tokens >= 64
    assert oracle.worst_error([repeated]) < FLOAT32_BOUND

    crowded = generate(llm, crowd, max_tokens=70, prompt_logprobs=2)
    assert preemptions(crowded) > 0
    assert oracle.worst_error(crowded) < FLOAT32_BOUND


def assert_rounds_as(outputs, oracle, unrounded):
    """Check float32 outputs against an oracle that quantizes activations as the engine does.

    `unrounded` is the same oracle without that quantization.
    """
    expected = [oracle.expected(output) for output in outputs]
    errors = [
        (reported(output) - values).abs() for output, values in zip(outputs, expected, strict=True)
    ]
    of_rounding = (
        torch.cat([unrounded.expected(output) for output in outputs]) - torch.cat(expected)
    ).abs()
    if of_rounding.any():
        # An element at a tie may round the other way, and all later tokens feel it. Until then the
        # logprobs agree as no other rounding would make them.
        assert torch.cat(errors).mean() < of_rounding.mean()
        assert torch.cat(errors).quantile(0.2) < of_rounding.quantile(0.2) / 4
        return
    assert torch.cat(errors).max() < FLOAT32_BOUND


def mean_error(values_of, exact, outputs):
    return torch.cat(
        [(values_of(output) - exact.expected(output)).abs() for output in outputs]
    ).mean()


def assert_within_twice_its_own_error(outputs, exact, rounded, faults=None):
    """Check that the mean logprob error is below twice that of `rounded`, transformers in 16 bits.

    The mean is used, since a rounding that flips an expert or an int8 value has no small bound.
    Each of `faults` must exceed the bound. The last output's prompt must fill four blocks.
    """
    bound = 2 * mean_error(rounded.expected, exact, outputs)
    assert mean_error(reported, exact, outputs) < bound

    assert all(errors.mean() > bound for errors in (faults or errors_of_faults)(exact, outputs[-1]))


def errors_of_faults(oracle, output):
    """Return the errors in the logprobs that one wrong position, or one wrong KV block, causes."""
    tokens, end = all_tokens(output), len(output.prompt_token_ids)
    positions = torch.arange(len(tokens))[None]
    late = oracle.expected(output, position_ids=positions + (positions >= end))
    swapped = oracle.expected(output, tokens[:96] + tokens[:32] + tokens[128:])
    generated = sum(map(len, output.outputs[0].logprobs))
    return [(wrong - reported(output))[-generated:].abs() for wrong in (late, swapped)]


def errors_of_a_wrong_state(oracle, output):
    """Return the errors that a wrong SSM state causes. Positions matter little to a hybrid."""
    tokens, end = all_tokens(output), len(output.prompt_token_ids) - 6
    wrong = oracle.expected(output, tokens[:end][::-1] + tokens[end:])
    return [(wrong - reported(output))[-sum(map(len, output.outputs[0].logprobs)) :].abs()]


def all_tokens(output):
    return [*output.prompt_token_ids, *output.outputs[0].token_ids]


def reported(output):
    """Return all prompt logprobs and sample logprobs of an output, as one tensor."""
    return torch.tensor([value for *_, value in _entries(output)])


def rows_of(output):
    """Return the position whose logits each entry of `reported(output)` comes from."""
    return torch.tensor([row for row, *_ in _entries(output)])


def _entries(output):
    prompt = output.prompt_logprobs or [None] * len(output.prompt_token_ids)
    assert len(prompt) == len(output.prompt_token_ids)
    for position, logprobs in enumerate([*prompt, *output.outputs[0].logprobs]):
        for token, entry in (logprobs or {}).items():
            yield position - 1, token, entry.logprob
