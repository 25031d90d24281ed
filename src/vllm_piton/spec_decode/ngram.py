"""`ngram` and `suffix`: guesses that the text goes on as it did where it last ended like this."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from vllm_piton.batch.request import Request
from vllm_piton.batch.step import HiddenStates, Step
from vllm_piton.spec_decode.proposer import DraftCandidate, DraftLengths
from vllm_piton.spec_decode.suffix_corpus import SuffixCorpus

_VOTERS = 8
_WORD = array("i").itemsize


def _ends_of_tail(text: bytes, length: int) -> Iterator[int]:
    """Where else the last `length` tokens end, the latest first."""
    tail, before = text[-length * _WORD :], len(text) - _WORD
    while (found := text.rfind(tail, 0, before)) >= 0:
        if found % _WORD == 0:
            yield found // _WORD + length
        before = found + len(tail) - 1


def _sequels(tokens: "array[int]", lengths: range, count: int) -> tuple[int, list[Sequence[int]]]:
    """As `Corpus.sequels`, within the tokens themselves."""
    text = tokens.tobytes()

    def is_new(length: int) -> bool:
        return next(_ends_of_tail(text, length), None) is None

    if is_new(lengths[0]):
        return 0, []
    longest = lengths[bisect_left(lengths, True, lo=1, key=is_new) - 1]
    ends = islice(_ends_of_tail(text, longest), _VOTERS)
    # What runs into the end of the text is a loop, and goes round again.
    return longest, [(tokens[end : end + count] * count)[:count] for end in ends]


def _by_vote(sequels: Sequence[Sequence[int]]) -> list[int]:
    """Token by token, what most of those say that have agreed so far. The first wins a tie."""
    agreed: list[int] = []
    while len(sequels := [each for each in sequels if len(each) > len(agreed)]) > 1:
        ((token, _),) = Counter(each[len(agreed)] for each in sequels).most_common(1)
        sequels = [each for each in sequels if each[len(agreed)] == token]
        agreed.append(token)
    return list(sequels[0]) if sequels else agreed


class NgramProposer(NamedTuple):
    # Of the end of the text that must have occurred before. The longest counts.
    lengths: range
    corpus: SuffixCorpus | None = None

    def offers(self, step: Step, wanted: DraftLengths) -> list[DraftCandidate]:
        """Guessing is all but free, so it happens here."""
        for request, count in wanted.items():
            request.draft_state.proposals = self.lookup(request.tokens, count, request.draft_scope)
        return [
            DraftCandidate(r, len(r.draft_state.proposals))
            for r in wanted
            if r.draft_state.proposals
        ]

    def round_seconds(self, depth: int, requests: int) -> float:
        return 0.0

    def propose(self, step: Step, states: HiddenStates, lengths: DraftLengths) -> None:
        pass

    def add_finished(self, request: Request) -> None:
        """One that has finished."""
        if self.corpus and not request.failure:
            self.corpus.add(request.tokens[request.num_prompt_tokens :], request.draft_scope)

    def lookup(self, tokens: "array[int]", count: int, scope: int) -> list[int]:
        length, sequels = _sequels(tokens, self.lengths, count)
        if self.corpus:
            known, theirs = self.corpus.continuations(tokens[-self.lengths[-1] :], count, scope)
            if known >= length:
                sequels = [*sequels, *theirs] if known == length else theirs
        return _by_vote(sequels)
