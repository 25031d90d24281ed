"""Property tests of the PCP token partition and the DCP shards, without tensors."""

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
    return [
        TokenIndex(request, position)
        for request, positions in enumerate(step)
        for position in positions
    ]


def by_token(reads):
    """Return, per token: its request, its KV length, and how many tokens follow it in its read."""
    return [
        (r.request, r.kv_len, r.query_len - 1 - index)
        for r in reads
        for index in range(r.query_len)
    ]


@given(steps, sizes)
def test_every_token_has_one_owner(step, ranks):
    by_rank = [TokenPartition(step, ranks).tokens_of(rank) for rank in range(ranks)]
    assert sorted(token for tokens in by_rank for token in tokens) == unsplit(step)
    assert [len(tokens) for tokens in by_rank] == [
        len(unsplit(step)[r::ranks]) for r in range(ranks)
    ]


@given(steps, sizes)
def test_restoring_the_order_is_exact(step, ranks):
    partition = TokenPartition(step, ranks)
    by_rank = [partition.tokens_of(rank) for rank in range(ranks)]
    places = (divmod(place, ranks) for place in partition.restore_indices())
    assert [by_rank[rank][index] for index, rank in places] == unsplit(step)


@given(st.integers(0, 10**5), st.integers(1, 9000), st.integers(0, 9), sizes)
def test_causal_work_differs_by_a_few_tokens_at_most(start, length, earlier_tokens, ranks):
    partition = TokenPartition([range(earlier_tokens), range(start, start + length)], ranks)
    work = [
        sum(at + 1 for request, at in partition.tokens_of(rank) if request) for rank in range(ranks)
    ]
    assert max(work) - min(work) <= 2 * (start + length)


def test_a_rank_has_an_early_head_and_a_late_tail():
    positions = [
        [at for _, at in TokenPartition([range(12)], 3).tokens_of(rank)] for rank in range(3)
    ]
    assert positions == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]


@given(st.integers(0, 300), sizes, st.sampled_from([1, 2, 8, 32]))
def test_every_token_is_cached_once_and_in_order(tokens, size, interleave):
    for rank in range(size):
        shard = KVShard(rank, size, interleave)
        held = [at for at in range(tokens) if shard.local_index(at) is not None]
        assert held == [at for at in range(tokens) if at // interleave % size == rank]
        assert list(map(shard.local_index, held)) == list(range(shard.num_local_tokens(tokens)))
        # This matches vLLM's blocks, with 32 tokens per rank.
        assert all(shard.local_index(at) // 32 == at // (32 * size) for at in held)


@given(steps, sizes, st.integers(1, 4), st.sampled_from([1, 4]), st.integers(1, 3))
def test_ring_and_shard_reads_give_each_token_every_earlier_key_once(
    step, ranks, shards, interleave, max_decode_len
):
    partition = TokenPartition(step, ranks, max_decode_len)
    seen = {token: Counter() for token in unsplit(step)}
    for shard in (KVShard(rank, shards, interleave) for rank in range(shards)):
        held = [at for at in range(200) if shard.local_index(at) is not None]
        reads = by_token(partition.cached_reads(partition.gathered, shard))
        for token, (request, keys, _) in zip(partition.gathered, reads, strict=True):
            assert request == token.request
            seen[token].update(held[:keys])
    for rank in range(ranks):
        for source in range(ranks):
            reads = by_token(partition.ring_reads(rank, source))
            for token, (request, keys, later) in zip(partition.tokens_of(rank), reads, strict=True):
                source_positions = [
                    at
                    for source_request, at in partition.tokens_of(source)
                    if source_request == request
                ]
                assert keys <= partition.ring_kv_lens(source)[request]
                seen[token].update(
                    source_positions[: keys - later * (source == rank)] if keys else ()
                )
    assert all(keys == Counter(range(token.position + 1)) for token, keys in seen.items())


@given(steps, sizes)
def test_an_unsharded_kv_cache_is_read_up_to_each_token(step, ranks):
    partition = TokenPartition(step, ranks)
    for rank in range(ranks):
        reads = by_token(partition.unsharded_reads(rank))
        assert [
            (request, keys - 1 - later) for request, keys, later in reads
        ] == partition.tokens_of(rank)
