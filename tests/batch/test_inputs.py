"""`InputBuffers`: token ids, positions, slot mappings and block tables, against hand values."""

import torch

from tests.support.batches import input_tensors, make_request
from vllm_piton.batch.inputs import BlockTableShape, BufferLimits, InputBuffers
from vllm_piton.batch.step import Step

LIMITS = BufferLimits(max_num_tokens=16, max_num_reqs=2, device=torch.device("cpu"))
GROUPS = {0: BlockTableShape(block_size=4, max_num_blocks=3)}


def two_requests():
    """Positions 2 to 5 of a prompt in blocks 7 and 3, and position 8 of a decode in block 9."""
    prefill = make_request(range(10, 17), computed=2, blocks=[[7, 3]])
    decode = make_request(range(20, 28), [99], request_id="b", blocks=[[5, 1, 9]])
    return Step([(prefill, 4, []), (decode, 1, [])])


def filled(step, num_tokens, groups=GROUPS, limits=LIMITS):
    buffers = InputBuffers(groups, limits)
    assert list(buffers.fill(step, num_tokens)) == list(range(num_tokens))
    return buffers.view(num_tokens)


def test_each_token_gets_its_id_position_and_slot():
    inputs = filled(two_requests(), 5)
    slot_mapping, (query_start_loc, seq_lens, block_table) = inputs.groups[0]
    assert inputs.token_ids.tolist() == [12, 13, 14, 15, 99]
    assert inputs.positions.tolist() == [2, 3, 4, 5, 8]
    assert slot_mapping.tolist() == [30, 31, 12, 13, 36]
    assert query_start_loc[:3].tolist() == [0, 4, 5]
    assert seq_lens[:2].tolist() == [6, 9]
    assert (block_table[0, :2].tolist(), block_table[1].tolist()) == ([7, 3], [5, 1, 9])
    assert inputs.routing_positions is None


def test_padding_forms_one_request_without_keys_that_writes_no_kv():
    inputs = filled(two_requests(), 11, limits=LIMITS._replace(has_routing_positions=True))
    slot_mapping, (query_start_loc, seq_lens, _) = inputs.groups[0]
    assert slot_mapping.tolist() == [30, 31, 12, 13, 36] + [-1] * 6
    assert query_start_loc[:4].tolist() == [0, 4, 5, 11]
    assert seq_lens[:3].tolist() == [6, 9, 0]
    assert inputs.routing_positions.tolist() == [[2], [3], [4], [5], [8]] + [[-1]] * 6


def test_in_a_decode_sized_step_each_padding_token_is_a_request():
    inputs = filled(two_requests(), 8, limits=LIMITS._replace(max_num_decode_tokens=8))
    query_start_loc, seq_lens, _ = inputs.groups[0].lookup
    assert query_start_loc[:6].tolist() == [0, 4, 5, 6, 7, 8]
    assert seq_lens[:5].tolist() == [6, 9, 1, 1, 1]


def test_each_kv_cache_group_uses_its_own_blocks_and_kernel_blocks():
    # The second group's blocks have 8 tokens, which the device splits into kernel blocks of 2.
    groups = GROUPS | {1: BlockTableShape(2, max_num_blocks=4, kernel_blocks_per_block=4)}
    request = make_request(range(6), computed=3, blocks=[[7, 3], [2]])
    inputs = filled(Step([(request, 3, [])]), 3, groups)
    assert inputs.groups[0].slot_mapping.tolist() == [31, 12, 13]
    assert inputs.groups[1].slot_mapping.tolist() == [19, 20, 21]
    assert inputs.groups[1].lookup.block_table[0].tolist() == [8, 9, 10, 11]


def test_padding_overwrites_the_previous_step_in_the_same_buffers():
    buffers = InputBuffers(GROUPS, LIMITS)
    buffers.fill(two_requests(), 5)
    inputs = buffers.view(5)
    buffers.fill(Step([(make_request([42], blocks=[[6]]), 1, [])]), 5)
    assert inputs.token_ids.tolist() == [42, 0, 0, 0, 0]
    assert inputs.positions.tolist() == [0] * 5
    assert inputs.groups[0].slot_mapping.tolist() == [24, -1, -1, -1, -1]
    assert inputs.groups[0].lookup.block_table[:2, 0].tolist() == [6, 0]


def test_a_dummy_request_reads_only_the_null_block_and_writes_no_kv():
    buffers = InputBuffers(GROUPS, LIMITS)
    buffers.fill(two_requests(), 5)
    buffers.fill_dummy(3)
    slot_mapping, (query_start_loc, seq_lens, block_table) = buffers.view(3).groups[0]
    assert slot_mapping.tolist() == [-1] * 3
    assert (query_start_loc[:2].tolist(), seq_lens[0].item()) == ([0, 3], 3)
    assert block_table[0].tolist() == [0, 0, 0]


def test_graph_capture_is_told_of_every_buffer_that_a_view_reads():
    buffers = InputBuffers(GROUPS, LIMITS._replace(has_routing_positions=True))
    token_ids, positions, groups, routing_positions = buffers.view(4)
    views = token_ids, positions, routing_positions, groups[0].slot_mapping, *groups[0].lookup
    assert {x.data_ptr() for x in views} == {x.data_ptr() for x in input_tensors(buffers)}
