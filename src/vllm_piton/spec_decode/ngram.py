"""The proposer for `ngram` (prompt lookup) and `suffix` decoding.

It finds earlier occurrences of the request's last tokens, and drafts what followed them.
"""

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

# How many occurrences within a request vote on the draft.
_MAX_MATCHES = 8
_TOKEN_BYTES = array("i").itemsize


def _suffix_match_ends(data: bytes, length: int) -> Iterator[int]:
    """Yield the end position of each earlier match of the last `length` tokens, latest first."""
    suffix, stop = data[-length * _TOKEN_BYTES :], len(data) - _TOKEN_BYTES
    while (offset := data.rfind(suffix, 0, stop)) >= 0:
        if offset % _TOKEN_BYTES == 0:
            yield offset // _TOKEN_BYTES + length
        stop = offset + len(suffix) - 1


def _continuations(
    tokens: "array[int]", ngram_sizes: range, count: int
) -> tuple[int, list[Sequence[int]]]:
    """Return the longest repeated suffix's length, and the `count` tokens after each match."""
    data = tokens.tobytes()

    def has_no_match(length: int) -> bool:
        return next(_suffix_match_ends(data, length), None) is None

    if has_no_match(ngram_sizes[0]):
        return 0, []
    longest = ngram_sizes[bisect_left(ngram_sizes, True, lo=1, key=has_no_match) - 1]
    ends = islice(_suffix_match_ends(data, longest), _MAX_MATCHES)
    # A continuation that reaches the end of the tokens is a cycle, so it is repeated.
    return longest, [(tokens[end : end + count] * count)[:count] for end in ends]


def _majority_vote(voters: Sequence[Sequence[int]]) -> list[int]:
    """Pick each token by majority of the continuations that agree so far. The first wins a tie."""
    draft: list[int] = []
    while len(voters := [voter for voter in voters if len(voter) > len(draft)]) > 1:
        ((token, _),) = Counter(voter[len(draft)] for voter in voters).most_common(1)
        voters = [voter for voter in voters if voter[len(draft)] == token]
        draft.append(token)
    return list(voters[0]) if voters else draft


class NgramProposer(NamedTuple):
    """A `Proposer` that drafts by n-gram lookup in the request, and for `suffix` in a corpus."""

    # The suffix lengths to match. The longest that has a match is used.
    ngram_sizes: range
    corpus: SuffixCorpus | None = None

    def candidates(self, step: Step, max_lengths: DraftLengths) -> list[DraftCandidate]:
        """Draft for every request, as that is nearly free, and return those with a match."""
        return self.look_up_all(max_lengths)

    def look_up_all(self, max_lengths: DraftLengths) -> list[DraftCandidate]:
        """Set each request's proposals, and return the requests that have any."""
        for request, count in max_lengths.items():
            request.draft_state.proposals = self.lookup(request.tokens, count, request.draft_scope)
        return [
            DraftCandidate(request, len(request.draft_state.proposals))
            for request in max_lengths
            if request.draft_state.proposals
        ]

    def pass_seconds(self, depth: int, num_reqs: int) -> float:
        """Return 0: no model runs."""
        return 0.0

    def propose(self, step: Step, hidden_states: HiddenStates, lengths: DraftLengths) -> None:
        """Do nothing: `candidates` has already made the drafts."""

    def add_finished(self, request: Request) -> None:
        """Add a finished request's output tokens to the corpus, if there is one."""
        if self.corpus and not request.failure:
            self.corpus.add(request.tokens[request.num_prompt_tokens :], request.draft_scope)

    def lookup(self, tokens: "array[int]", count: int, scope: int) -> list[int]:
        """Return up to `count` draft tokens to follow `tokens`. The corpus is read in `scope`."""
        length, voters = _continuations(tokens, self.ngram_sizes, count)
        if self.corpus:
            suffix = tokens[-self.ngram_sizes[-1] :]
            corpus_length, from_corpus = self.corpus.continuations(suffix, count, scope)
            if corpus_length >= length:
                voters = [*voters, *from_corpus] if corpus_length == length else from_corpus
        return _majority_vote(voters)
