"""`DSAMetadataBuilder` maps tokens to slots and visible entries, with compression, DCP and PCP."""

import pytest

from tests.support.batches import input_tensors
from tests.support.layouts import LIMITS, layout, on_pcp_rank, request
from vllm_piton.attention_metadata.dsa import DSAAddressing, DSAMetadataBuilder
from vllm_piton.parallel.context.partition import KVShard
from vllm_piton.parallel.group import Group

PLAIN = DSAAddressing(
    group_id=1,
    max_num_blocks=3,
    entries_per_block=4,
    compress_ratio=1,
    shard=KVShard(),
    dsa_cp_group=Group(),
)


def two_requests(num_padded_tokens):
    """Positions 2 to 5 in the blocks 7 and 2, then position 9 in the blocks 5, 6 and 3."""
    prefill = request(8, computed=2, block_ids=[[99], [7, 2]])
    decode = request(10, computed=9, block_ids=[[99], [5, 6, 3]])
    return layout(num_padded_tokens, (prefill, 4), (decode, 1))


def metadata_of(step, **changes):
    builder = DSAMetadataBuilder(PLAIN._replace(**changes), LIMITS, step.pcp_group)
    builder.fill(step)
    return builder.view(step.num_padded_tokens)


def pairs(lookup):
    """Return each token's block table row, and the number of entries that it sees."""
    return list(zip(lookup.table_rows.tolist(), lookup.num_entries.tolist(), strict=True))


def test_each_token_writes_its_slot_and_sees_itself():
    metadata = metadata_of(two_requests(6))
    assert metadata.slot_mapping.tolist() == [30, 31, 8, 9, 13, -1]
    assert pairs(metadata.lookup) == [(1, 3), (1, 4), (1, 5), (1, 6), (2, 10), (0, 1)]
    assert metadata.lookup.block_table[:3].tolist() == [[0, 0, 0], [7, 2, 0], [5, 6, 3]]
    assert pairs(metadata.gathered_lookup) == pairs(metadata.lookup)
    assert pairs(metadata.dsa_cp_lookup) == pairs(metadata.lookup)


def test_only_the_last_token_of_a_compressed_entry_writes_it():
    metadata = metadata_of(two_requests(5), compress_ratio=2)
    assert metadata.slot_mapping.tolist() == [-1, 29, -1, 30, 24]
    assert metadata.lookup.num_entries.tolist() == [1, 2, 2, 3, 5]


@pytest.mark.parametrize(("rank", "slots"), [(0, [-1, -1, 30, 31, 25]), (1, [28, 29, -1, -1, -1])])
def test_a_dcp_rank_writes_only_its_shard_but_counts_all_entries(rank, slots):
    metadata = metadata_of(two_requests(5), shard=KVShard(rank, 2, interleave=2))
    assert metadata.slot_mapping.tolist() == slots
    assert metadata.lookup.num_entries.tolist() == [3, 4, 5, 6, 10]


def test_a_pcp_rank_writes_all_tokens_and_looks_up_its_own():
    metadata = metadata_of(on_pcp_rank(two_requests(3), 1, [0, 1, 3, 2, 4]))
    assert metadata.slot_mapping.tolist() == [30, 31, 9, 8, 13, -1]
    assert pairs(metadata.lookup) == [(1, 4), (1, 5), (0, 1)]
    assert pairs(metadata.gathered_lookup) == [(1, 3), (1, 4), (1, 6), (1, 5), (2, 10), (0, 1)]


@pytest.mark.parametrize(
    ("rank", "lookups", "positions"),
    [(0, [(1, 3), (1, 5), (2, 10)], [2, 4, 9]), (1, [(1, 4), (1, 6), (0, 1)], [3, 5, 0])],
)
def test_a_dsa_cp_rank_takes_every_second_token(rank, lookups, positions):
    metadata = metadata_of(two_requests(6), dsa_cp_group=Group(rank, 2))
    assert pairs(metadata.dsa_cp_lookup) == lookups
    assert metadata.dsa_cp_positions.tolist() == positions


def test_an_empty_step_overwrites_the_last_one_and_reads_the_null_block():
    builder = DSAMetadataBuilder(PLAIN, LIMITS, Group())
    metadata = builder.view(2)
    builder.fill(two_requests(5))
    builder.fill(layout(2))
    assert metadata.slot_mapping.tolist() == [-1, -1]
    assert pairs(metadata.lookup) == [(0, 1), (0, 1)]
    assert not metadata.lookup.block_table[0].any()


def test_all_views_lie_in_the_tensors_that_a_graph_takes_as_inputs():
    builder = DSAMetadataBuilder(PLAIN._replace(dsa_cp_group=Group(0, 2)), LIMITS, Group(0, 2))
    x = builder.view(4)
    views = x.slot_mapping, x.dsa_cp_positions, *x.lookup, *x.gathered_lookup, *x.dsa_cp_lookup
    assert {view.data_ptr() for view in views} == {t.data_ptr() for t in input_tensors(builder)}
