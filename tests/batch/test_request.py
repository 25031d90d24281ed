"""The derived values of a request's state."""

import pytest

from tests.support.batches import make_request
from vllm_piton.batch.request import AcceptanceRate, Failure


def test_the_acceptance_rate_moves_from_the_prior_and_decays_back():
    rate = AcceptanceRate()
    assert rate.estimate(0.25) == 0.25
    for hit in (True, True, False, True):
        rate.record(hit)
    assert rate.estimate(0.25) == pytest.approx(3.5 / 6)
    rate.decay(0.5)
    assert rate.estimate(0.25) == pytest.approx(2 / 4)


@pytest.mark.parametrize(
    ("is_skipped", "failure", "mm_features", "is_invalid"),
    [
        (False, None, ["image"], False),
        # A failed text request's prompt is still computed correctly.
        (False, Failure("bad"), [], False),
        (False, Failure("bad"), ["image"], True),
        (True, None, [], True),
    ],
)
def test_blocks_are_invalid_after_a_skip_or_a_failure_with_images(
    is_skipped, failure, mm_features, is_invalid
):
    request = make_request([1])
    request.is_skipped, request.failure, request.mm_features = is_skipped, failure, mm_features
    assert request.has_invalid_blocks == is_invalid


def test_the_remaining_tokens_count_the_prompt_and_the_output():
    request = make_request([1, 2, 3], [4, 5])
    request.max_seq_len = 9
    assert request.num_remaining_tokens == 4
