"""The CPU's sampling kernels: temperature, top-k, top-p, min-p and penalties."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.support.kernels import assert_rounds_alike, cpu, generators, normal, run_on, strided
from vllm_piton import ops

vocab_sizes = st.one_of(st.integers(1, 70), st.sampled_from([5003, 17_001]))
NUM_SAMPLES = 20_000


def arguments(num_logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seeds=0, positions=0):
    """Return the arguments of `ops.sample` after the logits, each with `num_logits` entries."""
    values = temperature, top_k, top_p, min_p, seeds, positions
    return [torch.as_tensor(value).expand(num_logits).contiguous() for value in values]


@given(
    generators,
    vocab_sizes,
    st.sampled_from([0.0, 0.01, 0.7, 2.0]),
    st.sampled_from([0, -1, 1, 5, 50, 2**40]),
    st.sampled_from([1.0, 1e-9, 0.3, 0.9]),
    st.sampled_from([0.0, 0.05, 1.0]),
    st.booleans(),
)
def test_sample_gives_the_tokens_of_its_reference(
    device, generator, vocab_size, temperature, top_k, top_p, min_p, ties
):
    logits = normal(generator, 16, vocab_size, scale=3)
    logits = strided(logits.round() if ties else logits)
    logits[:, 1::3] = -torch.inf
    seeds = torch.randint(-(2**63), 2**63 - 1, (16,), generator=generator)
    params = arguments(16, temperature, top_k, top_p, min_p, seeds, torch.arange(16) * 1000)
    assert torch.equal(
        run_on(device, ops.sample, logits, *params), ops.sample.reference(logits, *params)
    )


def p_value(tokens, probabilities):
    """Return the chi-squared p-value of the sampled tokens under the distribution."""
    counts = torch.bincount(tokens, minlength=len(probabilities))
    possible = probabilities > 0
    if counts[~possible].any():
        return 0
    expected = probabilities[possible].double()
    return stats.chisquare(counts[possible], expected / expected.sum() * len(tokens)).pvalue


@pytest.mark.parametrize("varied", ["seeds", "positions"])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.6, "top_p": 0.8}, {"top_k": 9}, {"min_p": 0.1}], ids=str
)
def test_samples_follow_the_references_distribution(device, options, varied):
    logits = normal(torch.Generator().manual_seed(1), 1, 45)
    params = arguments(NUM_SAMPLES, **options, **{varied: torch.arange(NUM_SAMPLES)})
    tokens = run_on(device, ops.sample, logits.repeat(NUM_SAMPLES, 1), *params)
    weights = ops.unnormalized_probs(logits, *(tensor[:1] for tensor in params[:4]))[0]
    assert p_value(tokens, weights) > 1e-3
    assert p_value(tokens, weights**1.15) < 1e-3


def test_samples_at_neighboring_positions_and_seeds_are_independent():
    logits, numbers = torch.zeros(NUM_SAMPLES, 6), torch.arange(NUM_SAMPLES)
    first = run_on(cpu(), ops.sample, logits, *arguments(NUM_SAMPLES, seeds=numbers))
    for changed in ({"seeds": numbers, "positions": 1}, {"seeds": numbers + 2**32}):
        second = run_on(cpu(), ops.sample, logits, *arguments(NUM_SAMPLES, **changed))
        assert p_value(first * 6 + second, torch.ones(36)) > 1e-3


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_nan_or_all_masked_logits_give_no_token_and_an_infinite_logit_wins(device, temperature):
    logits = torch.zeros(3, 37)
    logits[0, 35], logits[1], logits[2, 20] = torch.nan, -torch.inf, torch.inf
    params = arguments(3, temperature, top_p=0.5)
    expected = [ops.NO_TOKEN, ops.NO_TOKEN, 20]
    assert run_on(device, ops.sample, logits, *params).tolist() == expected
    assert ops.sample.reference(logits, *params).tolist() == expected


@given(generators, vocab_sizes, st.integers(1, 5))
def test_penalize_equals_its_reference(device, generator, vocab_size, num_logits):
    logits = strided(normal(generator, num_logits, vocab_size))
    tokens = torch.randint(vocab_size, (90,), generator=generator, dtype=torch.int32)
    history_offsets = (
        torch.randint(91, (num_logits, 3), generator=generator, dtype=torch.int32).sort().values
    )
    penalties = torch.rand(num_logits, 3, generator=generator) * 2 + torch.tensor([0.1, -1, -1])
    expected = logits.clone()
    ops.penalize.reference(expected, tokens, history_offsets, penalties)
    run_on(device, ops.penalize, logits, tokens, history_offsets, penalties)
    assert_rounds_alike(logits, expected)


@given(generators, vocab_sizes, st.integers(1, 5), st.integers(0, 2))
def test_biases_and_bans_equal_their_references(device, generator, vocab_size, num_logits, size):
    table_rows = torch.randint(-1, size, (num_logits,), generator=generator, dtype=torch.int32)
    indices = torch.randperm(num_logits * vocab_size, generator=generator)[: 7 * size]
    words = torch.randint(2**32, (size, -(-vocab_size // 32)), generator=generator).int()
    biases, values = normal(generator, size, vocab_size), normal(generator, len(indices))
    for operator, table in ((ops.bias_logits, biases), (ops.restrict_logits, words)):
        logits = strided(normal(generator, num_logits, vocab_size))
        operator.reference(expected := logits.clone(), table_rows, table, indices, values)
        run_on(device, operator, logits, table_rows, table, indices, values)
        assert torch.equal(logits, expected)
