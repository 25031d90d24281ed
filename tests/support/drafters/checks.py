"""Serves with a drafter, and checks the text, the drafter's logits and how many drafts hold."""

from contextlib import contextmanager
from functools import cache

from vllm import SamplingParams

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.drafters.training import target_checkpoint
from tests.support.engines import tokens_of
from tests.support.oracle import FLOAT32_BOUND, Oracle, all_tokens

# Some are shorter than a draft, and some cross blocks and chunks.
PROMPTS = random_prompts(1, 2, 31, 62, 101, 150)
_COMMON = {"max_tokens": 24, "logprobs": 2, "ignore_eos": True}
GREEDY = SamplingParams(temperature=0, **_COMMON)
SEEDED = SamplingParams(temperature=0.8, top_p=0.95, repetition_penalty=1.05, seed=5, **_COMMON)
FIXED_DRAFT_LENGTH = {"fixed_draft_length": True}
ACCEPTED, DRAFTED = "spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens"


def greedy_and_seeded(ranks):
    """The second round finds its prefixes cached."""
    return [ranks.generate(PROMPTS, [each]) for each in (GREEDY, SEEDED)]


@cache
def baseline_tokens(model, start=cluster, **options):
    """Greedy and seeded, from an engine that does not speculate."""
    with start(model, **options) as ranks:
        return list(map(tokens_of, greedy_and_seeded(ranks)))


@contextmanager
def spec_decode_cluster(trained, start=cluster, settings=FIXED_DRAFT_LENGTH, changes=(), **options):
    given = trained.config | dict(changes)
    with start(trained.model, speculative_config=given, settings=settings, **options) as ranks:
        ranks.ask("record_draft_logits")
        yield ranks


def acceptance_rate(ranks):
    return ranks.metric(ACCEPTED) / ranks.metric(DRAFTED)


def drafter_errors(ranks, trained):
    """Of the log-probabilities of each draft since the last call, against plain torch."""
    errors = []
    for tokens, drafts, logits in (each for own in ranks.ask("take_draft_logits") for each in own):
        expected = trained.logits(tokens, drafts).log_softmax(-1)
        assert logits.isinf().equal(expected.isinf())
        errors.append(float((logits.log_softmax(-1) - expected).nan_to_num().abs().max()))
    return errors


def assert_matches_baseline(ranks, family):
    outputs = greedy_and_seeded(ranks)
    assert list(map(tokens_of, outputs)) == baseline_tokens(target_checkpoint(family))
    assert Oracle(target_checkpoint(family)).worst_error([*outputs[0], *outputs[1]]) < FLOAT32_BOUND


def assert_drafts_well(ranks, trained, family):
    assert_matches_baseline(ranks, family)
    assert max(drafter_errors(ranks, trained)) < FLOAT32_BOUND
    # By chance it would be 0.003. dflash guesses a sampled token without the ones before it.
    assert (0.15 if trained.config["method"] == "dflash" else 0.3) < acceptance_rate(ranks) < 0.95


def assert_ngram_drafts_well(ranks):
    """On the dense target, also with prompts that have their answers in them."""
    assert_matches_baseline(ranks, "dense")
    answers, before = baseline_tokens(target_checkpoint("dense"))[0], ranks.metric(ACCEPTED)
    prompts = [[*own, *answer, *own] for own, answer in zip(PROMPTS[:4], answers, strict=False)]
    outputs, oracle = ranks.generate(prompts, [GREEDY]), Oracle(target_checkpoint("dense"))
    assert ranks.metric(ACCEPTED) - before > 20
    for output, answer in zip(outputs, tokens_of(outputs), strict=True):
        assert (
            oracle.logits(all_tokens(output)).argmax(-1)[-len(answer) - 1 : -1].tolist() == answer
        )
