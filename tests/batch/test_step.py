"""`Step`: the layout of a batch, its sample points, and the acceptance of draft tokens."""

import pytest
import torch

from tests.support.batches import make_request
from vllm_piton.batch.request import Failure
from vllm_piton.batch.step import HiddenStates, SamplePoint, Step, TokenRun
from vllm_piton.ops import NO_TOKEN


def layout_of(step):
    return [
        (span.request.id, span.first_index, span.first_position, list(span.tokens))
        for span in step.spans
    ]


@pytest.fixture
def mixed():
    """A middle prefill chunk, a decode with two drafts, and a prompt's last chunk."""
    chunked = make_request([10, 11, 12, 13, 14], request_id="chunked", computed=1)
    decoding = make_request([20, 21], [22], request_id="decoding")
    last = make_request([30, 31, 32], request_id="last", computed=1)
    return Step([(chunked, 3, []), (decoding, 1, [23, 24]), (last, 2, [])])


def test_prefill_decode_and_draft_tokens_share_one_flat_batch(mixed):
    assert layout_of(mixed) == [
        ("chunked", 0, 1, [11, 12, 13]),
        ("decoding", 3, 2, [22, 23, 24]),
        ("last", 6, 1, [31, 32]),
    ]
    assert mixed.num_tokens == 8
    assert [list(span.positions) for span in mixed.spans] == [[1, 2, 3], [2, 3, 4], [1, 2]]


def test_there_is_a_sample_point_after_each_last_token_and_each_draft(mixed):
    assert [
        (point.request.id, point.token_index, point.drafts, point.position, point.num_output_tokens)
        for point in mixed.sample_points
    ] == [
        ("decoding", 3, [], 3, 1),
        ("decoding", 4, [23], 4, 2),
        ("decoding", 5, [23, 24], 5, 3),
        ("last", 7, [], 3, 0),
    ]
    assert [list(span.sample_indices) for span in mixed.spans] == [[], [0, 1, 2], [3]]


def test_building_a_step_does_not_add_the_drafts_to_the_request(mixed):
    assert list(mixed.spans[1].request.tokens) == [20, 21, 22]


def test_prefill_chunks_advance_before_the_commit_and_the_others_with_it(mixed):
    requests = [span.request for span in mixed.spans]
    mixed.advance_prefills()
    assert [request.num_computed_tokens for request in requests] == [4, 2, 1]
    assert mixed.commit([23, 7, 8, 9]) == {"decoding": [23, 7], "last": [9]}
    assert [request.num_computed_tokens for request in requests] == [4, 4, 3]


@pytest.mark.parametrize(
    ("sampled", "accepted"),
    [
        ([5, 6, 7], [5, 6, 7]),
        ([5, 9, 7], [5, 9]),
        # The second draft matches, but it follows a rejected one.
        ([9, 6, 7], [9]),
        ([5, 6, NO_TOKEN], [5, 6]),
        ([5, NO_TOKEN, 7], [5]),
    ],
)
def test_drafts_are_accepted_up_to_the_first_mismatch(sampled, accepted):
    request = make_request([1, 2], [3])
    assert Step([(request, 1, [5, 6])]).commit(sampled) == {"a": accepted}
    assert list(request.tokens) == [1, 2, 3, *accepted]
    assert request.num_computed_tokens == 2 + len(accepted)
    assert request.failure is None


def test_a_failed_request_computes_its_prompt_but_samples_nothing():
    request = make_request([1, 2, 3], computed=0)
    request.failure = Failure("bad")
    step = Step([(request, 3, [9])])
    assert layout_of(step) == [("a", 0, 0, [1, 2, 3])]
    assert step.sample_points == []
    step.advance_prefills()
    assert Step([(request, 1, [])]).spans == []


def test_a_request_that_fails_while_it_is_sampled_gets_no_token():
    request = make_request([1, 2, 3])
    step = Step([(request, 1, [])])
    request.failure = Failure("bad")
    assert step.commit([NO_TOKEN]) == {}
    assert (list(request.tokens), request.num_computed_tokens) == ([1, 2, 3], 3)


def test_a_pooling_request_has_no_sample_point():
    request = make_request([1, 2, 3], computed=0)
    request.pooling = object()
    step = Step([(request, 3, [])])
    assert (step.num_tokens, step.sample_points) == (3, [])


def test_a_step_from_runs_computes_the_given_tokens():
    first, second = make_request([1]), make_request([2], request_id="b")
    step = Step.from_runs([TokenRun(first, 7, [70, 71]), TokenRun(second, 3, [30])])
    assert layout_of(step) == [("a", 0, 7, [70, 71]), ("b", 2, 3, [30])]
    assert (step.num_tokens, step.sample_points) == (3, [])


def test_splitting_by_token_keeps_the_order_and_the_positions():
    step = Step([(make_request([1, 2], [3]), 1, [5, 6])]).split_by_token()
    assert layout_of(step) == [("a", 0, 2, [3]), ("a", 1, 3, [5]), ("a", 2, 4, [6])]


@pytest.mark.parametrize(
    ("start", "history"), [(0, [1, 2, 3, 8, 9]), (2, [3, 8, 9]), (3, [8, 9]), (4, [9]), (5, [])]
)
def test_a_sample_points_history_continues_into_its_drafts(start, history):
    assert list(SamplePoint(make_request([1, 2], [3]), 0, [8, 9]).history(start)) == history


def test_selecting_hidden_states_composes_the_indices_without_a_copy():
    tensor = torch.zeros(8, 2)
    selected = HiddenStates(tensor, [6, 4, 2, 0]).select([3, 1, 1])
    assert selected.tensor is tensor
    assert selected.token_indices == [0, 4, 4]
