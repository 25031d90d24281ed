"""The partitioning of context parallelism, on plain numbers."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from vllm_piton.parallel.context.partition import KVShard, TokenIndex, TokenPartition

sizes = st.integers(1, 7)
lengths = st.one_of(st.integers(1, 4), st.integers(1, 90))
steps = st.lists(
    st.builds(lambda at, n: range(at, at + n), st.integers(0, 70), lengths), max_size=6
)


def unsplit(step):
    return [TokenIndex(request, position) for request, own in enumerate(step) for position in own]


def by_row(reads):
    """Each row's request, its keys, and how many rows of its read follow it."""
    return [(r.request, r.keys, r.rows - 1 - nth) for r in reads for nth in range(r.rows)]


@given(steps, sizes)
def test_every_token_has_one_owner(step, ranks):
    own = [TokenPartition(step, ranks).tokens_of(rank) for rank in range(ranks)]
    assert sorted(row for rows in own for row in rows) == unsplit(step)
    assert [len(rows) for rows in own] == [len(unsplit(step)[r::ranks]) for r in range(ranks)]


@given(steps, sizes)
def test_restoring_the_order_is_exact(step, ranks):
    split = TokenPartition(step, ranks)
    own = [split.tokens_of(rank) for rank in range(ranks)]
    places = (divmod(place, ranks) for place in split.restore_indices())
    assert [own[rank][row] for row, rank in places] == unsplit(step)


@given(st.integers(0, 10**5), st.integers(1, 9000), st.integers(0, 9), sizes)
def test_causal_work_differs_by_a_few_rows_at_most(start, length, earlier_rows, ranks):
    split = TokenPartition([range(earlier_rows), range(start, start + length)], ranks)
    work = [sum(at + 1 for own, at in split.tokens_of(rank) if own) for rank in range(ranks)]
    assert max(work) - min(work) <= 2 * (start + length)


def test_a_rank_has_an_early_head_and_a_late_tail():
    own = [[at for _, at in TokenPartition([range(12)], 3).tokens_of(rank)] for rank in range(3)]
    assert own == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]


@given(st.integers(0, 300), sizes, st.sampled_from([1, 2, 8, 32]))
def test_every_token_is_cached_once_and_in_order(tokens, size, interleave):
    for rank in range(size):
        shard = KVShard(rank, size, interleave)
        held = [at for at in range(tokens) if shard.local_index(at) is not None]
        assert held == [at for at in range(tokens) if at // interleave % size == rank]
        assert list(map(shard.local_index, held)) == list(range(shard.num_local_tokens(tokens)))
        # vLLM's block of 32 tokens a rank.
        assert all(shard.local_index(at) // 32 == at // (32 * size) for at in held)


@given(steps, sizes, st.integers(1, 4), st.sampled_from([1, 4]), st.integers(1, 3))
def test_the_parts_give_each_row_every_earlier_key_once(step, ranks, shards, interleave, short):
    split = TokenPartition(step, ranks, short)
    seen = {row: Counter() for row in unsplit(step)}
    for shard in (KVShard(rank, shards, interleave) for rank in range(shards)):
        held = [at for at in range(200) if shard.local_index(at) is not None]
        reads = by_row(split.cached_reads(split.gathered, shard))
        for row, (request, keys, _) in zip(split.gathered, reads, strict=True):
            assert request == row.request
            seen[row].update(held[:keys])
    for rank in range(ranks):
        for source in range(ranks):
            reads = by_row(split.ring_reads(rank, source))
            for row, (request, keys, later) in zip(split.tokens_of(rank), reads, strict=True):
                theirs = [at for own, at in split.tokens_of(source) if own == request]
                assert keys <= split.ring_kv_lens(source)[request]
                seen[row].update(theirs[: keys - later * (source == rank)] if keys else ())
    assert all(keys == Counter(range(row.position + 1)) for row, keys in seen.items())


@given(steps, sizes)
def test_a_whole_cache_is_read_up_to_each_row(step, ranks):
    split = TokenPartition(step, ranks)
    for rank in range(ranks):
        reads = by_row(split.unsharded_reads(rank))
        assert [(own, keys - 1 - later) for own, keys, later in reads] == split.tokens_of(rank)
