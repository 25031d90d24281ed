"""Checks of speculative decoding: the output, the drafter's logits and the acceptance rate."""

from contextlib import contextmanager
from functools import cache

from vllm import SamplingParams

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.drafters.training import target_checkpoint
from tests.support.engines import tokens_of
from tests.support.oracle import FLOAT32_BOUND, Oracle, all_tokens

# Some are shorter than a draft, and some cross block and prefill chunk boundaries.
PROMPTS = random_prompts(1, 2, 31, 62, 101, 150)
_COMMON = {"max_tokens": 24, "logprobs": 2, "ignore_eos": True}
GREEDY = SamplingParams(temperature=0, **_COMMON)
SEEDED = SamplingParams(temperature=0.8, top_p=0.95, repetition_penalty=1.05, seed=5, **_COMMON)
FIXED_DRAFT_LENGTH = {"fixed_draft_length": True}
ACCEPTED, DRAFTED = "spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens"


def greedy_and_seeded(ranks):
    """Generate `PROMPTS` greedily, and then with a seed, which hits the prefix cache."""
    return [ranks.generate(PROMPTS, [params]) for params in (GREEDY, SEEDED)]


@cache
def baseline_tokens(model, start=cluster, **options):
    """Return the tokens of `greedy_and_seeded` from an engine without speculative decoding."""
    with start(model, **options) as ranks:
        return list(map(tokens_of, greedy_and_seeded(ranks)))


@contextmanager
def spec_decode_cluster(trained, start=cluster, settings=FIXED_DRAFT_LENGTH, changes=(), **options):
    """Start a cluster with a trained drafter. `changes` override its `speculative_config`."""
    spec_config = trained.config | dict(changes)
    with start(
        trained.model, speculative_config=spec_config, settings=settings, **options
    ) as ranks:
        ranks.ask("record_draft_logits")
        yield ranks


def acceptance_rate(ranks):
    """Return the share of all draft tokens that were accepted."""
    return ranks.metric(ACCEPTED) / ranks.metric(DRAFTED)


def draft_records(ranks):
    """Return each draft's preceding tokens, preceding drafts and logits, since the last call."""
    return [record for records in ranks.ask("take_draft_logits") for record in records]


def drafter_errors(ranks, trained):
    """Return each draft's largest logprob error against plain torch, since the last call."""
    return errors_of(draft_records(ranks), trained)


def errors_of(records, trained):
    """Return the largest logprob error against plain torch of each of `draft_records`."""
    errors = []
    for tokens, drafts, logits in records:
        expected = trained.logits(tokens, drafts).log_softmax(-1)
        assert logits.isinf().equal(expected.isinf())
        errors.append(float((logits.log_softmax(-1) - expected).nan_to_num().abs().max()))
    return errors


def assert_matches_baseline(ranks, family):
    """Check the tokens against an engine without drafts, and the logprobs against transformers."""
    outputs = greedy_and_seeded(ranks)
    assert list(map(tokens_of, outputs)) == baseline_tokens(target_checkpoint(family))
    assert Oracle(target_checkpoint(family)).worst_error([*outputs[0], *outputs[1]]) < FLOAT32_BOUND


def assert_drafts_well(ranks, trained, family):
    """Check the output, the drafter's logits, and that the acceptance rate is plausible."""
    assert_matches_baseline(ranks, family)
    assert max(drafter_errors(ranks, trained)) < FLOAT32_BOUND
    # Random drafts would give 0.003. DFlash drafts a sampled token without seeing those before it.
    assert (0.15 if trained.config["method"] == "dflash" else 0.3) < acceptance_rate(ranks) < 0.95


def assert_ngram_drafts_well(ranks):
    """Check n-gram drafting on the dense target, also with prompts that contain their output."""
    assert_matches_baseline(ranks, "dense")
    baseline, before = baseline_tokens(target_checkpoint("dense"))[0], ranks.metric(ACCEPTED)
    prompts = [
        [*prompt, *tokens, *prompt] for prompt, tokens in zip(PROMPTS[:4], baseline, strict=False)
    ]
    outputs, oracle = ranks.generate(prompts, [GREEDY]), Oracle(target_checkpoint("dense"))
    assert ranks.metric(ACCEPTED) - before > 20
    for output, tokens in zip(outputs, tokens_of(outputs), strict=True):
        assert (
            oracle.logits(all_tokens(output)).argmax(-1)[-len(tokens) - 1 : -1].tolist() == tokens
        )
