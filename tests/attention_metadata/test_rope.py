"""`RopeBuilder` gives each token the cos/sin row for its position and its request's length."""

import pytest
import torch

from tests.support.batches import input_tensors
from tests.support.layouts import LIMITS, layout, on_pcp_rank, request
from vllm_piton.attention_metadata.rope import DYNAMIC, LONGROPE, RopeBuilder, RopeScaling

TRAINED_LEN, MAX_LEN = 4, 12


def builder_of(kind):
    """In place of cos and sin, a table's row holds the position and length that it was made for."""

    def cos_sin(positions, length):
        return [torch.stack((positions, torch.full_like(positions, length)), dim=1)]

    return RopeBuilder(RopeScaling(kind, TRAINED_LEN), cos_sin, MAX_LEN, LIMITS)


def rows_read(builder, step):
    builder.fill(step)
    return builder.tables[0][builder.indices(step.num_padded_tokens)].tolist()


@pytest.mark.parametrize(
    ("kind", "num_prompt_tokens", "num_tokens", "expected"),
    [
        (DYNAMIC, 3, 9, 4),
        (DYNAMIC, 7, 9, 7),
        (LONGROPE, 3, 4, 4),
        (LONGROPE, 3, 5, 5),
        (LONGROPE, 9, 9, 5),
    ],
)
def test_scaled_len(kind, num_prompt_tokens, num_tokens, expected):
    assert RopeScaling(kind, TRAINED_LEN).scaled_len(num_prompt_tokens, num_tokens) == expected


def test_dynamic_ntk_scales_each_prompt_by_its_own_length():
    step = layout(6, (request(7), 2), (request(4, computed=2), 2), (request(9, computed=5), 1))
    expected = [[0, 7], [1, 7], [2, 4], [3, 4], [5, 9], [0, 4]]
    assert rows_read(builder_of(DYNAMIC), step) == expected


def test_dynamic_ntk_scales_each_generated_token_by_its_position():
    step = layout(3, (request(3, computed=3, generated=1), 1, 50, 51))
    assert rows_read(builder_of(DYNAMIC), step) == [[3, 4], [4, 5], [5, 6]]


def test_dynamic_ntk_never_overwrites_the_unscaled_rows():
    builder = builder_of(DYNAMIC)
    assert rows_read(builder, layout(8, (request(9), 8))) == [[i, 9] for i in range(8)]
    assert rows_read(builder, layout(4, (request(4), 4))) == [[i, 4] for i in range(4)]


def test_longrope_uses_the_long_factors_for_all_tokens_of_a_long_request():
    step = layout(5, (request(5), 2), (request(4, computed=3), 1), (request(12, computed=11), 1))
    assert rows_read(builder_of(LONGROPE), step) == [[0, 5], [1, 5], [3, 4], [11, 5], [0, 4]]


def test_a_pcp_rank_gets_only_its_own_tokens():
    step = on_pcp_rank(layout(2, (request(6), 4)), 0, [0, 1, 3, 2])
    assert rows_read(builder_of(DYNAMIC), step) == [[0, 6], [3, 6]]


@pytest.mark.parametrize(("kind", "is_input"), [(DYNAMIC, True), (LONGROPE, False)])
def test_a_table_is_a_graph_input_only_if_steps_write_it(kind, is_input):
    builder = builder_of(kind)
    assert any(x is builder.tables[0] for x in input_tensors(builder)) == is_input
