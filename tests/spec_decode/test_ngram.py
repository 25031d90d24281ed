"""N-gram lookup within a request, and suffix decoding's lookup in earlier outputs."""

from array import array

from hypothesis import given
from hypothesis import strategies as st

from vllm_piton.spec_decode.ngram import NgramProposer
from vllm_piton.spec_decode.suffix_corpus import SuffixCorpus

# Side by side, the bytes of some of these ids look like others at an unaligned offset.
token_lists = st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=30)


def propose(tokens, ngram_sizes=range(1, 5), corpus=None, count=4, scope=0):
    return NgramProposer(ngram_sizes, corpus).lookup(array("i", tokens), count, scope)


@given(token_lists, st.integers(1, 3))
def test_a_draft_continues_the_longest_repeated_suffix(tokens, min_size):
    continuations = (
        {tokens[end] for end in range(n, len(tokens)) if tokens[end - n : end] == tokens[-n:]}
        for n in range(4, min_size - 1, -1)
    )
    possible = next(filter(None, continuations), set())
    draft = propose(tokens, range(min_size, 5))
    assert draft[0] in possible if possible else not draft


def test_the_majority_of_matches_outvotes_the_latest():
    assert propose([1, 2, 5, 1, 2, 6, 1, 3, 7, 1], count=2) == [2, 6]


def test_a_cycle_is_repeated():
    assert propose([9, 1, 2, 1, 2], count=5) == [1, 2, 1, 2, 1]


def test_the_corpus_is_used_where_its_match_is_longer():
    (corpus := SuffixCorpus(100, 10)).add([1, 2, 3, 4, 5], 0)
    assert propose([3, 9, 2, 3], corpus=corpus) == [4, 5]
    assert propose([8, 2, 3, 9, 8, 2, 3], corpus=corpus, count=1) == [9]


@given(st.integers(-(2**63), 2**63 - 1).filter(bool))
def test_an_output_is_found_only_in_its_scope(scope):
    # So small that n-grams of other scopes often have the same hash.
    (corpus := SuffixCorpus(6, 10)).add([1, 2, 3, 4, 5], scope)
    assert propose([9, 2, 3], corpus=corpus, scope=scope) == [4, 5]
    assert propose([9, 2, 3], corpus=corpus) == []


@given(st.lists(token_lists, max_size=12), st.integers(8, 60), st.integers(1, 5), token_lists)
def test_the_corpus_returns_nothing_that_it_has_evicted(outputs, size, max_outputs, tail):
    corpus = SuffixCorpus(size, max_outputs)
    for output in outputs:
        corpus.add(output, 0)
    length, continuations = corpus.continuations(tail, 3, 0)
    kept = [token for output in outputs[-max_outputs:] for token in (*output, None)][-size:]
    runs = [kept[start:] for start in range(len(kept))]
    for run in ([*tail[-length:], *continuation] for continuation in continuations):
        assert len(run) > length and any(candidate[: len(run)] == run for candidate in runs)
