"""`logit_bias`, `allowed_token_ids`, `bad_words` and `min_tokens`, compiled and then applied."""

import numpy as np
import pytest
import torch

from tests.support.batches import make_request
from vllm_piton.batch.step import SamplePoint
from vllm_piton.sampling.constraints import apply_constraints, apply_grammars
from vllm_piton.sampling.token_lists import ConstraintCompiler, TokenLists

# Lists of four or more tokens are stored dense.
VOCAB_SIZE = 128
EMPTY = TokenLists(bias={}, allowed=[], bad_words=[], stops=set())
sparse_and_dense = pytest.mark.parametrize("tokens", [[3, 127], [0, 3, 50, 51, 127]], ids=str)


def compiled(**lists):
    return ConstraintCompiler(VOCAB_SIZE).compile(EMPTY._replace(**lists))


def edited(constraints, prompt=(0,), output=(), drafts=(), has_grammar=False, **options):
    """Return logits that were all 1, after the constraints of one request."""
    request = make_request(prompt, output, constraints=constraints, **options)
    logits = torch.ones(1, VOCAB_SIZE)
    apply_constraints(
        logits,
        [SamplePoint(request, 0, drafts)],
        {"a": np.full((1, 4), -1, np.int32)} if has_grammar else {},
    )
    return logits[0].tolist()


def banned(logits):
    return [token for token, logit in enumerate(logits) if logit == -torch.inf]


def test_a_list_is_stored_dense_from_one_32nd_of_the_vocabulary():
    assert compiled(stops=[9, 1, 5, 5, 5]).stops.ids.tolist() == [1, 5, 9]
    assert compiled(stops=[9, 1, 5, 6]).stops.ids is None


def test_empty_lists_compile_to_nothing_and_equal_lists_to_one_object():
    compiler = ConstraintCompiler(VOCAB_SIZE)
    assert compiler.compile(EMPTY) is None
    first, equal, other = (compiler.compile(EMPTY._replace(allowed=[x])) for x in (1, 1, 2))
    assert first is equal and first is not other


@sparse_and_dense
def test_a_bias_is_added_to_its_tokens_only(tokens):
    logits = edited(compiled(bias={token: token + 0.5 for token in tokens}))
    assert logits == [token + 1.5 if token in tokens else 1 for token in range(VOCAB_SIZE)]


@sparse_and_dense
def test_only_allowed_tokens_keep_their_logits(tokens):
    logits = edited(compiled(allowed=tokens))
    assert logits == [1 if token in tokens else -torch.inf for token in range(VOCAB_SIZE)]


@sparse_and_dense
def test_bad_words_of_one_token_are_banned_and_unknown_ids_are_ignored(tokens):
    words = [[token] for token in (*tokens, -2, VOCAB_SIZE)]
    assert banned(edited(compiled(bad_words=words))) == tokens


@pytest.mark.parametrize(
    ("prompt", "output", "drafts", "expected"),
    [
        ([0], [4, 5], [], [6, 7]),
        ([0], [4], [5], [6, 7]),
        ([0], [9, 5], [], [7]),
        ([0], [5, 4], [], []),
        # The prompt is not searched for bad words.
        ([4], [5], [], [7]),
        ([4, 5], [], [], []),
    ],
)
def test_a_bad_words_last_token_is_banned_after_its_prefix(prompt, output, drafts, expected):
    constraints = compiled(bad_words=[[4, 5, 6], [5, 7]])
    assert banned(edited(constraints, prompt, output, drafts)) == expected


@sparse_and_dense
def test_stop_tokens_are_banned_until_min_tokens(tokens):
    constraints = compiled(stops=set(tokens))
    assert banned(edited(constraints, output=[1], min_tokens=2)) == tokens
    assert banned(edited(constraints, output=[1], drafts=[1], min_tokens=2)) == []


def test_only_a_request_with_a_grammar_may_stop_early_when_nothing_else_is_allowed():
    constraints = compiled(allowed=[3], stops={3})
    assert edited(constraints, min_tokens=2, has_grammar=True)[3] == 1
    assert edited(constraints, min_tokens=2)[3] == -torch.inf


def test_each_row_gets_the_constraints_of_its_own_request():
    first, second = compiled(bad_words=[[1]]), compiled(bad_words=[[2]])
    requests = [make_request([0], constraints=x) for x in (first, first, None, second, first)]
    logits = torch.ones(5, VOCAB_SIZE)
    apply_constraints(logits, [SamplePoint(request, 0, ()) for request in requests], {})
    assert list(map(banned, logits.tolist())) == [[1], [1], [], [2], [1]]


def test_bit_i_of_a_grammar_bitmask_allows_token_i():
    logits, bitmask = torch.arange(40.0)[None], np.array([[-(2**31) + 0b10, 0b100]], np.int32)
    apply_grammars(logits, [SamplePoint(make_request([0]), 0, ())], {"a": bitmask}, [])
    assert logits[logits > -torch.inf].tolist() == [1, 31, 34]
