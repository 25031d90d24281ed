"""The builders of per-token values: plain integers, token type ids and M-RoPE positions."""

from tests.support.batches import input_tensors
from tests.support.layouts import LIMITS, layout, on_pcp_rank, request
from vllm_piton.attention_metadata.per_token import (
    MRopePositionsBuilder,
    PerTokenBuilder,
    token_type_builder,
)
from vllm_piton.batch.request import MropePositions

# Text, an image of 2 x 2 patches, and text. The next token has the position 4 on every axis.
IMAGE_PROMPT = MropePositions([[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]], -2)


def positions_times_ten():
    return PerTokenBuilder("i", LIMITS, lambda span: [10 * x for x in span.positions], -1)


def test_padding_overwrites_the_last_steps_values_in_the_same_tensor():
    builder = positions_times_ten()
    view = builder.view(4)
    builder.fill(layout(4, (request(3), 3), (request(6, computed=5), 1)))
    assert view.tolist() == [0, 10, 20, 50]
    builder.fill(layout(4, (request(8, computed=7), 1)))
    assert view.tolist() == [70, -1, -1, -1]
    assert [x.data_ptr() for x in input_tensors(builder)] == [view.data_ptr()]


def test_a_pcp_rank_gets_only_its_own_tokens():
    builder = positions_times_ten()
    builder.fill(on_pcp_rank(layout(2, (request(3), 3)), 1, [0, 2, 1]))
    assert builder.view(2).tolist() == [20, -1]


def test_the_second_text_of_a_pair_has_token_type_one():
    builder, pair = token_type_builder(2, LIMITS), request(6, 2, second_segment=range(3, 5))
    builder.fill(layout(6, (pair, 4), (request(1), 1)))
    assert builder.view(6).tolist() == [0, 1, 1, 0, 0, 0]
    assert pair.failure is None


def test_a_model_with_one_token_type_fails_only_the_request_with_a_pair():
    builder = token_type_builder(1, LIMITS)
    pair, text = request(3, second_segment=range(2, 3)), request(2)
    builder.fill(layout(5, (pair, 3), (text, 2)))
    assert builder.view(5).tolist() == [0] * 5
    assert pair.failure.is_client_error
    assert "token_type_ids" in pair.failure.message
    assert text.failure is None


def test_mrope_takes_stored_positions_for_images_and_plain_ones_for_text():
    builder, image = MRopePositionsBuilder(3, LIMITS), request(6, 2, mrope_positions=IMAGE_PROMPT)
    builder.fill(layout(6, (image, 3), (request(9, computed=7), 2)))
    assert builder.view(6).tolist() == [[1, 1, 1, 7, 8, 0], [1, 2, 2, 7, 8, 0], [2, 1, 2, 7, 8, 0]]


def test_mrope_shifts_tokens_after_the_prompt_by_the_delta():
    """After a preemption, one chunk covers the prompt's end and generated tokens."""
    builder = MRopePositionsBuilder(3, LIMITS)
    builder.fill(layout(4, (request(6, 4, generated=2, mrope_positions=IMAGE_PROMPT), 4)))
    assert builder.view(4).tolist() == [[1, 3, 4, 5], [2, 3, 4, 5], [2, 3, 4, 5]]
