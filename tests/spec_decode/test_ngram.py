"""Looking a text's end up in the text, and in earlier answers."""

from array import array

from hypothesis import given
from hypothesis import strategies as st

from vllm_piton.spec_decode.ngram import NgramProposer
from vllm_piton.spec_decode.suffix_corpus import SuffixCorpus

# The bytes of some of these, side by side, look like others.
texts = st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=30)


def guess(tokens, lengths=range(1, 5), corpus=None, count=4, scope=0):
    return NgramProposer(lengths, corpus).lookup(array("i", tokens), count, scope)


@given(texts, st.integers(1, 3))
def test_a_guess_follows_the_longest_end_that_has_occurred(text, least):
    sequels = (
        {text[end] for end in range(n, len(text)) if text[end - n : end] == text[-n:]}
        for n in range(4, least - 1, -1)
    )
    possible = next(filter(None, sequels), set())
    own = guess(text, range(least, 5))
    assert own[0] in possible if possible else not own


def test_most_places_outvote_the_latest():
    assert guess([1, 2, 5, 1, 2, 6, 1, 3, 7, 1], count=2) == [2, 6]


def test_a_loop_goes_round_again():
    assert guess([9, 1, 2, 1, 2], count=5) == [1, 2, 1, 2, 1]


def test_an_earlier_answer_counts_where_it_matches_more():
    (corpus := SuffixCorpus(100, 10)).add([1, 2, 3, 4, 5], 0)
    assert guess([3, 9, 2, 3], corpus=corpus) == [4, 5]
    assert guess([8, 2, 3, 9, 8, 2, 3], corpus=corpus, count=1) == [9]


@given(st.integers(-(2**63), 2**63 - 1).filter(bool))
def test_an_answer_is_found_only_in_its_scope(scope):
    # So small that the runs of other scopes often have the same hash.
    (corpus := SuffixCorpus(6, 10)).add([1, 2, 3, 4, 5], scope)
    assert guess([9, 2, 3], corpus=corpus, scope=scope) == [4, 5]
    assert guess([9, 2, 3], corpus=corpus) == []


@given(st.lists(texts, max_size=12), st.integers(8, 60), st.integers(1, 5), texts)
def test_a_corpus_gives_only_what_it_still_has(answers, size, most, tail):
    corpus = SuffixCorpus(size, most)
    for answer in answers:
        corpus.add(answer, 0)
    length, sequels = corpus.continuations(tail, 3, 0)
    kept = [token for answer in answers[-most:] for token in (*answer, None)][-size:]
    runs = [kept[start:] for start in range(len(kept))]
    for run in ([*tail[-length:], *sequel] for sequel in sequels):
        assert len(run) > length and any(each[: len(run)] == run for each in runs)
