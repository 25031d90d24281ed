"""Accepting draft tokens changes no request's tokens, logprobs or sampling distribution."""

from collections import Counter
from functools import partial
from itertools import product
from types import MappingProxyType

import pytest
import torch
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.config import ReasoningConfig
from vllm.sampling_params import StructuredOutputsParams

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.drafters.checks import ACCEPTED, FIXED_DRAFT_LENGTH
from tests.support.drafters.training import target_checkpoint, trained_drafter
from tests.support.engines import SMALL, SMOL, engine, generate, tokens_of, worker_of
from tests.support.oracle import FLOAT32_BOUND, Oracle, reported
from tests.support.processors import Echo
from vllm_piton.batch.step import Step
from vllm_piton.sampling.sampler import Sampler
from vllm_piton.spec_decode.speculator import Speculator

full = pytest.mark.full
(PROMPT,) = random_prompts(70)
OPTIONS = {"logits_processors": [Echo], "enable_trace_replay": True}
CASES = {
    "top-k, top-p, min-p": {"temperature": 1.3, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
    "penalties": {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.7},
    "bias": {"logit_bias": {7: 5.0, 9: -100}},
    "allowed": {"allowed_token_ids": list(range(5, 300, 7))},
    "stop": {"stop_token_ids": [9], "logit_bias": {9: 100}, "min_tokens": 6},
    "eos": {"ignore_eos": False, "logit_bias": {2: 6.0}, "max_tokens": 150},
    "forced": {"trace_decode_token_ids": [4, 8, 15, 16, 23, 42]},
    "processor": {"extra_args": {"echo": 3}},
    "n": {"n": 3},
    "prompt logprobs": {"prompt_logprobs": 2},
    "logprob token ids": {"logprob_token_ids": [3, 300], "logprobs": None},
    "max_model_len": {"max_tokens": None},
    **{f"{count} tokens": {"max_tokens": count} for count in range(1, 7)},
}
PARAMS = [
    SamplingParams(**{"seed": 3, "max_tokens": 30, "logprobs": 2, "ignore_eos": True} | case)
    for case in CASES.values()
]


def completions(outputs):
    return [[(x.token_ids, x.finish_reason, x.stop_reason) for x in o.outputs] for o in outputs]


def counter(llm, name):
    (metric,) = (m for m in llm.get_metrics() if m.name == f"vllm:spec_decode_num_{name}")
    return getattr(metric, "values", None) or metric.value


def limit_draft_length(monkeypatch, length):
    choose = Speculator._choose_lengths
    monkeypatch.setattr(Speculator, "_choose_lengths", lambda *args: choose(*args[:-1], length))


@pytest.fixture(scope="module")
def baseline():
    with engine(target_checkpoint("dense"), **OPTIONS) as llm:
        return generate(llm, [PROMPT] * len(PARAMS), PARAMS)


class TestWithATinyDrafter:
    @pytest.fixture(
        scope="class",
        params=[
            ("draft_model", True),
            pytest.param(("draft_model", False), marks=full),
            pytest.param(("eagle3", True), marks=full),
            pytest.param(("dspark", True), marks=full),
        ],
        ids=str,
    )
    def llm(self, baseline, request):
        kind, is_async = request.param
        options = {
            "speculative_config": trained_drafter(kind, "dense").config,
            "async_scheduling": is_async,
        }
        with engine(
            target_checkpoint("dense"), additional_config=FIXED_DRAFT_LENGTH, **options | OPTIONS
        ) as llm:
            yield llm

    @pytest.mark.parametrize("length", [3, 1, 0])
    def test_every_sampling_parameter_gives_the_same_output_at_any_draft_length(
        self, llm, baseline, monkeypatch, length
    ):
        limit_draft_length(monkeypatch, length)
        before = counter(llm, "accepted_tokens")
        outputs = generate(llm, [PROMPT] * len(PARAMS), PARAMS)
        assert dict(zip(CASES, completions(outputs), strict=True)) == dict(
            zip(CASES, completions(baseline), strict=True)
        )
        for output, expected in zip(outputs, baseline, strict=True):
            torch.testing.assert_close(reported(output), reported(expected), atol=1e-4, rtol=0)
        assert (counter(llm, "accepted_tokens") - before > 100) == (length > 0)

    @pytest.mark.parametrize("num_free", [1, 2, 3, 4, 5])
    def test_a_prompt_just_below_max_model_len_generates_up_to_it(self, llm, num_free):
        prompts = random_prompts(SMALL["max_model_len"] - num_free, seed=num_free)
        (output,) = generate(llm, prompts, max_tokens=None)
        assert len(output.outputs[0].token_ids) == num_free
        assert Oracle(target_checkpoint("dense")).worst_error([output]) < FLOAT32_BOUND

    def test_a_request_that_fails_among_its_drafts_fails_alone(self, llm, baseline):
        faults = {"extra_args": {"raise_in": "apply"}}, {"logit_bias": {9: torch.nan}}
        faulty = [SamplingParams(**x) for x in faults]
        healthy, *failed = generate(llm, [PROMPT] * (1 + len(faulty)), [PARAMS[0], *faulty])
        assert completions([healthy]) == completions(baseline[:1])
        assert [x.outputs[0].finish_reason for x in failed] == ["error"] * len(faulty)

    def test_the_metrics_count_the_verified_drafts(self, llm, monkeypatch):
        verified, commit = [], Step.commit

        def counting(step, sampled):
            new = commit(step, sampled)
            spans = (span for span in step.spans if len(span.sample_indices) > 1)
            verified.extend(
                (len(span.sample_indices) - 1, len(new[span.request.id]) - 1) for span in spans
            )
            return new

        def counts():
            totals = [counter(llm, name) for name in ("drafts", "draft_tokens", "accepted_tokens")]
            return torch.tensor([*totals, *counter(llm, "accepted_tokens_per_pos")])

        monkeypatch.setattr(Step, "commit", counting)
        before = counts()
        generate(llm, random_prompts(5, 40, 70), max_tokens=30)
        drafted, accepted = zip(*verified, strict=True)
        by_position = [sum(x > position for x in accepted) for position in range(3)]
        expected = [len(verified), sum(drafted), sum(accepted), *by_position]
        assert (counts() - before).tolist() == expected and min(expected) > 0

    def sampling_p_value(self, llm):
        """Return the p-value of Pearson's test of sampled tokens against the target's logits."""
        prompt, allowed, count = PROMPT[:5], [11, 52, 203], 1200
        options = {"temperature": 2, "allowed_token_ids": allowed, "max_tokens": 4}
        params = [SamplingParams(seed=seed, **options) for seed in range(count)]
        # The second and third tokens are drafted.
        seen = Counter(tuple(x[1:3]) for x in tokens_of(generate(llm, [prompt] * count, params)))
        oracle, expected = Oracle(target_checkpoint("dense")), Counter()
        for indices in product(range(3), repeat=3):
            tokens = [allowed[index] for index in indices]
            probs = (oracle.logits(prompt + tokens[:2])[-3:, allowed] / 2).softmax(-1)
            expected[tuple(tokens[1:])] += count * probs[range(3), indices].prod()
        chi_square = sum((seen[indices] - n) ** 2 / n for indices, n in expected.items())
        return torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), chi_square / 2)

    @pytest.fixture
    def poor_drafts(self, llm, monkeypatch):
        proposer = worker_of(llm).runner.spec_decode.speculator.proposer
        monkeypatch.setattr(proposer, "sample", lambda _, points: [11] * len(points))

    def test_sampling_keeps_the_targets_distribution(self, llm):
        assert self.sampling_p_value(llm) > 0.01

    @full
    def test_poor_drafts_keep_the_targets_distribution(self, llm, poor_drafts):
        assert self.sampling_p_value(llm) > 0.01

    def test_the_distribution_test_detects_a_lenient_acceptance_rule(
        self, llm, poor_drafts, monkeypatch
    ):
        sample, generator = Sampler.sample, torch.Generator().manual_seed(0)

        def lenient(self, logits, step, grammars):
            pending = sample(self, logits, step, grammars)
            again = (logits / 2).softmax(-1).multinomial(1, generator=generator)
            for index, point in enumerate(step.sample_points):
                if point.drafts and again[index - 1] == point.drafts[-1]:
                    pending.token_ids[index - 1] = point.drafts[-1]
            return pending

        monkeypatch.setattr(Sampler, "sample", lenient)
        assert self.sampling_p_value(llm) < 1e-6


@full
class TestWithARealModel:
    """The prompt contains the output, so stop strings and grammars cut into accepted drafts."""

    TEXT = "One fox, two owls, three hens and four bees went to the market. "
    PROMPT = TEXT * 2 + "One fox,"
    SCHEMA = '{"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}'
    CASES = (
        {},
        {"stop": ["hens a"]},
        {"stop": ["four"], "include_stop_str_in_output": True},
        {"bad_words": ["and four"]},
        {"structured_outputs": StructuredOutputsParams(regex=" two owls, three [a-g]+ and four")},
        {"structured_outputs": StructuredOutputsParams(choice=[" two owls, three"])},
        {"structured_outputs": StructuredOutputsParams(json=SCHEMA)},
        {"thinking_token_budget": 2},
    )

    OPTIONS = MappingProxyType(
        {
            "dtype": "bfloat16",
            "skip_tokenizer_init": False,
            "reasoning_config": ReasoningConfig(reasoning_start_str=" owls", reasoning_end_str="!"),
        }
    )

    def outputs(self, generate):
        common = {"max_tokens": 24, "logprobs": 1, "seed": 1}
        params = [
            SamplingParams(temperature=temperature, **common | case)
            for temperature in (0, 0.7)
            for case in self.CASES
        ]
        prompt = AutoTokenizer.from_pretrained(SMOL).encode(self.PROMPT)
        outputs = generate([prompt] * len(params), params)
        return [(x.outputs[0].text, *completions([x])) for x in outputs]

    @pytest.fixture(scope="class")
    def expected(self):
        with engine(SMOL, **self.OPTIONS) as llm:
            return self.outputs(partial(generate, llm))

    @full
    @pytest.mark.parametrize("is_async", [True, False])
    def test_structured_output_with_pp(self, expected, is_async):
        options = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 5}}
        with cluster(
            SMOL,
            pp=2,
            settings=FIXED_DRAFT_LENGTH,
            async_scheduling=is_async,
            **options | self.OPTIONS,
        ) as ranks:
            assert self.outputs(ranks.generate) == expected and ranks.metric(ACCEPTED) > 40

    @pytest.mark.parametrize("is_async", [True, False])
    @pytest.mark.parametrize("spec_config", [{"method": "ngram"}, {"model": SMOL}], ids=str)
    def test_a_stop_or_a_grammar_applies_inside_accepted_drafts(
        self, expected, spec_config, is_async
    ):
        with engine(
            SMOL,
            speculative_config=spec_config | {"num_speculative_tokens": 5},
            additional_config=FIXED_DRAFT_LENGTH,
            async_scheduling=is_async,
            per_request_spec_decode_metrics="detailed",
            **self.OPTIONS,
        ) as llm:
            outputs = self.outputs(partial(generate, llm))
            before = counter(llm, "accepted_tokens")
            (output,) = generate(llm, ["Say it again. " + self.PROMPT], max_tokens=24)
            accepted = counter(llm, "accepted_tokens") - before
        assert outputs == expected and before > 40
        assert "!" in outputs[7][0] and "!" not in outputs[0][0]
        steps = output.outputs[0].spec_decode_metrics
        assert sum(steps.per_step_accepted) == accepted > 0 and all(steps.per_step_drafted)
        assert [text for text, _ in outputs[1:3]] == [
            " two owls, three ",
            " two owls, three hens and four",
        ]
