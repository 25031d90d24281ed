import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.support.kernels import assert_rounds_alike, cpu, generators, normal, run_on, strided
from vllm_piton import ops

vocabularies = st.one_of(st.integers(1, 70), st.just(5003))
DRAWS = 20_000


def arguments(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seeds=0, positions=0):
    values = temperature, top_k, top_p, min_p, seeds, positions
    return [torch.as_tensor(value).expand(rows).contiguous() for value in values]


@given(
    generators,
    vocabularies,
    st.sampled_from([0.0, 0.01, 0.7, 2.0]),
    st.sampled_from([0, -1, 1, 5, 50, 2**40]),
    st.sampled_from([1.0, 1e-9, 0.3, 0.9]),
    st.sampled_from([0.0, 0.05, 1.0]),
    st.booleans(),
)
def test_sample_draws_the_tokens_of_its_reference(
    device, generator, vocabulary, temperature, top_k, top_p, min_p, ties
):
    logits = normal(generator, 16, vocabulary, scale=3)
    logits = strided(logits.round() if ties else logits)
    logits[:, 1::3] = -torch.inf
    seeds = torch.randint(-(2**63), 2**63 - 1, (16,), generator=generator)
    given = arguments(16, temperature, top_k, top_p, min_p, seeds, torch.arange(16) * 1000)
    assert torch.equal(
        run_on(device, ops.sample, logits, *given), ops.sample.reference(logits, *given)
    )


def fit(tokens, probabilities):
    """The p-value of the tokens under the distribution."""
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
def test_draws_follow_the_references_distribution(device, options, varied):
    logits = normal(torch.Generator().manual_seed(1), 1, 45)
    given = arguments(DRAWS, **options, **{varied: torch.arange(DRAWS)})
    tokens = run_on(device, ops.sample, logits.repeat(DRAWS, 1), *given)
    weights = ops.unnormalized_probs(logits, *(tensor[:1] for tensor in given[:4]))[0]
    assert fit(tokens, weights) > 1e-3
    assert fit(tokens, weights**1.15) < 1e-3


def test_draws_at_neighbouring_positions_and_seeds_are_independent():
    logits, numbers = torch.zeros(DRAWS, 6), torch.arange(DRAWS)
    first = run_on(cpu(), ops.sample, logits, *arguments(DRAWS, seeds=numbers))
    for changed in ({"seeds": numbers, "positions": 1}, {"seeds": numbers + 2**32}):
        second = run_on(cpu(), ops.sample, logits, *arguments(DRAWS, **changed))
        assert fit(first * 6 + second, torch.ones(36)) > 1e-3


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_broken_row_gets_no_token_and_an_infinite_logit_wins(device, temperature):
    logits = torch.zeros(3, 37)
    logits[0, 35], logits[1], logits[2, 20] = torch.nan, -torch.inf, torch.inf
    given = arguments(3, temperature, top_p=0.5)
    expected = [ops.NO_TOKEN, ops.NO_TOKEN, 20]
    assert run_on(device, ops.sample, logits, *given).tolist() == expected
    assert ops.sample.reference(logits, *given).tolist() == expected


@given(generators, vocabularies, st.integers(1, 5))
def test_penalize_equals_its_reference(device, generator, vocabulary, rows):
    logits = strided(normal(generator, rows, vocabulary))
    tokens = torch.randint(vocabulary, (90,), generator=generator, dtype=torch.int32)
    spans = torch.randint(91, (rows, 3), generator=generator, dtype=torch.int32).sort().values
    penalties = torch.rand(rows, 3, generator=generator) * 2 + torch.tensor([0.1, -1, -1])
    expected = logits.clone()
    ops.penalize.reference(expected, tokens, spans, penalties)
    run_on(device, ops.penalize, logits, tokens, spans, penalties)
    assert_rounds_alike(logits, expected)
