"""`TokenOrderBuilder` gives request boundaries, and the indices that undo PCP's token split."""

from dataclasses import dataclass

import pytest
import torch

from tests.support.batches import input_tensors
from tests.support.layouts import LIMITS, layout, on_pcp_rank, request
from vllm_piton.attention_metadata.token_order import TokenOrderBuilder
from vllm_piton.parallel.group import Group


@dataclass(frozen=True)
class GatheringGroup(Group):
    """Two ranks whose all-gather gives the tokens 10, 13, 11, 12, 14 and a padding token."""

    def all_gather_tokens(self, x):
        return torch.tensor([[10.0], [13.0], [11.0], [12.0], [14.0], [-1.0]])


def five_tokens(num_padded_tokens):
    return layout(num_padded_tokens, (request(4), 4), (request(8, computed=7), 1))


def test_each_padding_token_is_a_request_of_its_own():
    builder = TokenOrderBuilder(LIMITS, Group())
    builder.fill(five_tokens(7))
    assert builder.view(7).query_start_loc[:5].tolist() == [0, 4, 5, 6, 7]


def test_without_pcp_tensors_pass_through_uncopied():
    builder, x = TokenOrderBuilder(LIMITS, Group()), torch.ones(5, 2)
    builder.fill(five_tokens(5))
    assert builder.view(5).gather(x) is x
    assert builder.view(5).select_local(x) is x


@pytest.mark.parametrize(("rank", "local"), [(0, [10, 11, 14]), (1, [13, 12, 10])])
def test_with_pcp_gather_restores_step_order_and_select_local_undoes_it(rank, local):
    """Padding points at token 0, which is 10 here."""
    builder = TokenOrderBuilder(LIMITS, GatheringGroup(rank, 2))
    builder.fill(on_pcp_rank(five_tokens(3), rank, [0, 2, 3, 1, 4]))
    order = builder.view(3)

    gathered = order.gather(torch.empty(3, 1, 1))
    assert order.query_start_loc[:4].tolist() == [0, 4, 5, 6]
    assert gathered.shape == (6, 1, 1)
    assert gathered.flatten().tolist() == [10, 11, 12, 13, 14, 10]
    assert order.select_local(gathered).flatten().tolist() == local


def test_all_views_lie_in_the_tensors_that_a_graph_takes_as_inputs():
    builder = TokenOrderBuilder(LIMITS, Group(0, 2))
    order = builder.view(3)
    views = order.query_start_loc, order.gathered_indices, order.local_indices
    assert {x.data_ptr() for x in views} == {x.data_ptr() for x in input_tensors(builder)}
