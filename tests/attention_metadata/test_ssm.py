"""`SSMMetadataBuilder` reads and writes each SSM state in the right block, also around drafts."""

import pytest

from tests.support.batches import input_tensors
from tests.support.layouts import LIMITS, layout, on_pcp_rank, request
from vllm_piton.attention_metadata.ssm import SSMMetadataBuilder
from vllm_piton.parallel.group import Group

BLOCK_SIZE = 8
BLOCKS = [10, 11, 12, 13]
DRAFTS = 70, 71


def builder_of(group_ids=(0,), pcp_group=None):
    return SSMMetadataBuilder(group_ids, BLOCK_SIZE, LIMITS, pcp_group or Group(), 3)


def reads_and_writes(builder, step, group_id=0):
    builder.fill(step)
    metadata = builder.view(group_id, step.num_padded_tokens)
    return metadata.src_blocks.tolist(), metadata.dst_blocks.tolist()


def verify(step, num_accepted):
    """Accept the first drafts of a one-request step, and sample another token after them."""
    step.step.commit([*DRAFTS[:num_accepted], *[99] * (len(DRAFTS) + 1 - num_accepted)])


def test_a_prefill_starts_from_zeros_and_keeps_only_its_last_state():
    builder = builder_of()
    step = layout(7, (request(5, block_ids=[[10]]), 3), (request(2, block_ids=[[20]]), 2))
    assert reads_and_writes(builder, step) == ([-1] * 7, [-1, -1, 10, -1, 20, -1, -1])
    metadata = builder.view(0, 7)
    assert metadata.query_offsets.tolist() == [0, 1, 2, 0, 1, 0, 0]
    assert metadata.order.query_start_loc[:5].tolist() == [0, 3, 5, 6, 7]
    assert metadata.max_decode_len == 3


def test_a_prefix_cache_hit_reads_the_last_full_block():
    step = layout(2, (request(18, computed=16, block_ids=[BLOCKS]), 2))
    assert reads_and_writes(builder_of(), step) == ([11, 11], [-1, 12])


def test_a_decode_leaves_a_full_block_unchanged():
    builder, decoding = builder_of(), request(8, computed=7, block_ids=[BLOCKS])
    step = layout(1, (decoding, 1))
    assert reads_and_writes(builder, step) == ([10], [10])
    step.step.commit([99])
    assert reads_and_writes(builder, layout(1, (decoding, 1))) == ([10], [11])


def test_each_kv_cache_group_has_its_own_blocks():
    builder = builder_of(group_ids=(1, 2))
    builder.fill(layout(1, (request(9, computed=8, block_ids=[[1, 2], [10, 11], [20, 21]]), 1)))
    views = builder.view(1, 1), builder.view(2, 1)
    assert [(int(x.src_blocks), int(x.dst_blocks)) for x in views] == [(10, 11), (20, 21)]


def test_a_null_block_that_the_scheduler_skipped_is_never_written():
    step = layout(3, (request(3, block_ids=[[0, 11, 12]]), 3))
    assert reads_and_writes(builder_of(), step) == ([-1] * 3, [-1, -1, 11])


@pytest.mark.parametrize(("num_accepted", "block"), [(0, 10), (1, 11), (2, 12)])
def test_the_next_step_reads_the_state_after_the_last_accepted_draft(num_accepted, block):
    builder, decoding = builder_of(), request(3, computed=2, block_ids=[BLOCKS])
    step = layout(3, (decoding, 1, *DRAFTS))
    assert reads_and_writes(builder, step) == ([10] * 3, [10, 11, 12])
    assert builder.pending_request_ids == []
    verify(step, num_accepted)
    assert reads_and_writes(builder, layout(1, (decoding, 1))) == ([block], [10])


@pytest.mark.parametrize(
    ("num_tokens", "num_accepted", "copies"),
    [(7, 0, []), (7, 1, [(11, 10)]), (7, 2, [(11, 10)]), (6, 1, []), (6, 2, [(12, 10)])],
)
def test_a_block_that_accepted_drafts_fill_gets_the_state_at_its_end(
    num_tokens, num_accepted, copies
):
    """The state after `num_tokens` is in block 10, and those after the drafts in 11 and 12."""
    builder, decoding = builder_of(), request(num_tokens, num_tokens - 1, [BLOCKS])
    builder.fill(step := layout(3, (decoding, 1, *DRAFTS)))
    assert builder.pending_request_ids == [decoding.id]
    verify(step, num_accepted)
    assert list(builder.take_block_copies()) == copies
    assert builder.pending_request_ids == []


def test_each_pcp_rank_has_the_metadata_of_all_tokens_in_step_order():
    step = on_pcp_rank(layout(2, (request(11, 8, [BLOCKS]), 3)), 1, [0, 2, 1])
    builder = builder_of(pcp_group=step.pcp_group)
    assert reads_and_writes(builder, step) == ([10, 10, 10, -1], [-1, -1, 11, -1])


def test_all_views_lie_in_the_tensors_that_a_graph_takes_as_inputs():
    builder = builder_of(group_ids=(0, 1))
    inputs = {x.data_ptr() for x in input_tensors(builder)}
    for x in (builder.view(0, 2), builder.view(1, 2)):
        views = x.order.query_start_loc, x.query_offsets, x.src_blocks, x.dst_blocks
        assert {view.data_ptr() for view in views} <= inputs
