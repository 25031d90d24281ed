"""Constraints from vLLM's `SamplingParams`: their effect on logits, and their cost."""

import sys
import tracemalloc
from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.kernels import cpu
from tests.support.requests import LARGE_VOCAB_SIZE, admit, params_with
from vllm_piton import ops
from vllm_piton.batch.step import Step
from vllm_piton.devices.cpu.copies import CpuCopies
from vllm_piton.plugin.forward.request_table import RequestTable
from vllm_piton.sampling.arguments import SamplingTensors
from vllm_piton.sampling.sampler import Sampler
from vllm_piton.sampling.thinking import ThinkingMarkers

SMALL_VOCAB_SIZE = 100
MARKERS = ThinkingMarkers(start=[1, 2], natural_end=[3], forced_end=[4, 3, 5])


def generate(requests, tokens):
    for request in requests:
        request.tokens.extend(tokens)
        request.num_computed_tokens = len(request.tokens) - 1


def sample(logits, step, grammars=(), as_drafter=False):
    sampler = Sampler(SamplingTensors(len(logits)), CpuCopies(), thinking=MARKERS)
    with ops.use_kernels(cpu().kernels):
        if as_drafter:
            return sampler.sample_drafts(logits, step.sample_points)
        return sampler.sample(logits, step, dict(grammars)).result().tokens


def expected_row(row, params, prompt, output, grammar):
    """Return the edited logits, computed token by token from the parameters' definitions."""
    row, sequence = row.tolist(), prompt + output
    for token in range(len(row)):
        row[token] += (params.logit_bias or {}).get(token, 0)
        ends = [*output, token]
        if (
            (params.allowed_token_ids and token not in params.allowed_token_ids)
            or any(ends[-len(word) :] == word for word in params.bad_words_token_ids)
            or (grammar is not None and token not in grammar)
        ):
            row[token] = -np.inf
    if len(output) < params.min_tokens:
        without_stops = [
            -np.inf if t in params.all_stop_token_ids else x for t, x in enumerate(row)
        ]
        row = without_stops if grammar is None or max(without_stops) > -np.inf else row
    for token in set(sequence):
        row[token] *= params.repetition_penalty ** (-1 if row[token] > 0 else 1)
    for token in set(output):
        row[token] -= params.frequency_penalty * output.count(token) + params.presence_penalty

    def after_last(marker):
        stops = range(len(marker), len(sequence) + 1)
        return max(
            (stop for stop in stops if sequence[stop - len(marker) : stop] == marker), default=0
        )

    start, budget = after_last(MARKERS.start), params.thinking_token_budget
    if budget is not None and after_last(MARKERS.natural_end) < start <= len(sequence) - budget:
        forced = 3 if sequence[-1] == 4 else 4
        row = [0 if token == forced else -np.inf for token in range(len(row))]
    return row


small_ints = st.integers(0, 5)
# Short lists are stored sparse, and long ones dense.
ids = st.lists(small_ints, max_size=3) | st.lists(
    st.integers(0, SMALL_VOCAB_SIZE - 1), min_size=8, max_size=30
)
# A tokenizer may have more tokens than the model.
maybe_unknown_ids = small_ints | st.just(SMALL_VOCAB_SIZE + 3)
any_params = st.builds(
    params_with,
    allowed_token_ids=ids.map(lambda tokens: tokens or None),
    logit_bias=ids.map(lambda tokens: {token: token % 9 - 4.5 for token in tokens}),
    bad_words=st.lists(st.lists(maybe_unknown_ids, min_size=1, max_size=3), max_size=12),
    stops=st.tuples(ids, st.lists(maybe_unknown_ids, max_size=1)).map(
        lambda both: both[0] + both[1]
    ),
    min_tokens=small_ints,
    repetition_penalty=st.sampled_from([1.0, 1.5]),
    frequency_penalty=st.sampled_from([0.0, 0.25]),
    presence_penalty=st.sampled_from([0.0, -0.5]),
    thinking_token_budget=st.none() | small_ints,
)
texts = st.lists(st.sampled_from([[0], [1], [2], [1, 2], [3], [4], [5]]), max_size=3).map(
    lambda pieces: [token for piece in pieces for token in piece]
)


@pytest.mark.parametrize("as_drafter", [False, True])
@given(
    st.lists(st.tuples(any_params, st.integers(1, 2), st.none() | ids), min_size=1, max_size=3),
    texts,
    st.lists(st.tuples(texts, texts), min_size=2, max_size=4),
)
def test_the_edited_logits_match_a_token_by_token_reference(as_drafter, batch, prompt, turns):
    prompt, output = [0, *prompt], []
    cases = [(params, None if as_drafter else g) for params, n, g in batch for _ in range(n)]
    requests = admit([params for params, _ in cases], prompt, SMALL_VOCAB_SIZE)
    for accepted, drafts in turns:
        generate(requests, accepted)
        output += accepted
        step, grammars = Step((request, 1, drafts) for request in requests), {}
        for request, (_, grammar) in zip(requests, cases, strict=True):
            if grammar is not None:
                mask = np.packbits(np.isin(np.arange(128), grammar), bitorder="little")
                grammars[request.id] = np.tile(mask.view(np.int32), (len(drafts) + 1, 1))
        logits = torch.randn(
            len(step.sample_points), SMALL_VOCAB_SIZE, generator=torch.Generator().manual_seed(0)
        )
        rows = iter(logits.clone())
        expected = [
            expected_row(next(rows), params, prompt, output + drafts[:count], grammar)
            for params, grammar in cases
            for count in range(len(drafts) + 1)
        ]
        sample(logits, step, grammars, as_drafter)
        torch.testing.assert_close(logits, torch.tensor(expected, dtype=torch.float32))
        for request in requests:
            request.failure = None


@pytest.mark.parametrize(
    "options",
    [{}, {"logit_bias": {7: 9.0}}, {"repetition_penalty": 2.0}, {"thinking_token_budget": 0}],
    ids=str,
)
def test_raw_logprobs_are_from_before_any_edit(options):
    (request,) = admit(
        [params_with(logprob_token_ids=[7, 1, 7], **options)], [1, 2], SMALL_VOCAB_SIZE
    )
    logits = torch.randn(1, SMALL_VOCAB_SIZE)
    expected = logits.log_softmax(-1)[:, [7, 1, 7]]
    sampler = Sampler(SamplingTensors(1), CpuCopies(), thinking=MARKERS)
    logprobs = sampler.sample(logits, Step([(request, 1, [])]), {}).result().logprobs
    assert torch.equal(logprobs.values[:, 1:], expected)


def test_lists_that_the_caller_has_changed_are_read_again():
    model = SimpleNamespace(
        get_vocab_size=lambda: SMALL_VOCAB_SIZE,
        max_model_len=99,
        seed=0,
        enable_prompt_embeds=False,
    )
    requests, params = RequestTable(model, lambda: 0), params_with(allowed_token_ids=[7])
    for token in (7, 8):
        params.allowed_token_ids[0] = token
        (request,) = admit([params], [0], requests=requests)
        assert sample(torch.zeros(1, SMALL_VOCAB_SIZE), Step([(request, 1, [])])) == [token]


class Work(TorchDispatchMode):
    """Counts torch's operator calls, the indices among their arguments, and Python lines.

    A table with an entry for each token holds no index, whether it has floats or bits.
    """

    calls = integers = lines = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        self.calls += 1
        indices = (x for x in tensors if x.shape[1:] != (-(-LARGE_VOCAB_SIZE // 32),))
        if op is not torch.ops.aten.lift_fresh.default:
            self.integers += sum(x.numel() for x in indices if not x.is_floating_point())
        return op(*args, **kwargs or {})

    def _trace(self, frame, event, argument):
        self.lines += event == "line"
        return self._trace if "vllm_piton" in frame.f_code.co_filename else None

    @classmethod
    def of(cls, requests, as_drafter=False):
        logits = torch.zeros(len(requests), LARGE_VOCAB_SIZE)
        step = Step((request, 1, []) for request in requests)
        before = sys.gettrace()
        with cls() as work:
            sys.settrace(work._trace)
            try:
                sample(logits, step, as_drafter=as_drafter)
            finally:
                sys.settrace(before)
        return work


@contextmanager
def traced():
    """Yield a function that returns the current and peak bytes of Python's and numpy's memory."""
    tracemalloc.start()
    try:
        yield tracemalloc.get_traced_memory
    finally:
        tracemalloc.stop()


LONG_LISTS = {
    "allowed": lambda: {"allowed_token_ids": list(range(100_000))},
    "duplicates": lambda: {"allowed_token_ids": [7, 8] * 50_000},
    "biases": lambda: {"logit_bias": dict.fromkeys(range(25_000), 1.0)},
    "stops": lambda: {"stops": range(50_000), "min_tokens": 99},
    "bad tokens": lambda: {"bad_words": [[token] for token in range(5_000)]},
    "bad words": lambda: {"bad_words": [[9] * (1 + token % 3) + [token] for token in range(999)]},
}


@pytest.mark.parametrize("as_drafter", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", LONG_LISTS)
def test_long_lists_add_a_few_operator_calls_to_a_step_for_all_children(kind, as_drafter):
    def work(**options):
        requests = admit([params_with(**options)] * 64, [0])
        generate(requests, [9, 8])
        return Work.of(requests, as_drafter)

    plain, constrained = work(), work(**LONG_LISTS[kind]())
    assert constrained.calls <= plain.calls + 8
    assert constrained.integers <= plain.integers + 64
    assert constrained.lines <= plain.lines + 64 * 25


@pytest.mark.parametrize("kind", ["allowed", "duplicates", "stops"])
def test_children_share_one_compiled_copy_of_their_lists(kind):
    # An engine in another process deserializes a copy for every child.
    params = params_with(**LONG_LISTS[kind]())
    children = [params, deepcopy(params)] * 32
    with traced() as memory:
        requests = admit(children, [0])
        retained, peak = memory()
    assert len(requests) == 64
    assert retained < 6 << 20 and peak < 10 << 20


@pytest.mark.parametrize(
    "options",
    [{"thinking_token_budget": 10**6}, {"repetition_penalty": 1.2}, {"bad_words": [[1, 2, 3]]}],
    ids=str,
)
def test_a_step_does_not_read_a_long_prompt_again(options):
    (request,) = admit([params_with(**options)], [1, 2, 9, 8] * 25_000, SMALL_VOCAB_SIZE)
    sample(logits := torch.zeros(1, SMALL_VOCAB_SIZE), Step([(request, 1, [])]))
    generate([request], [7])
    step = Step([(request, 1, [])])
    with traced() as memory:
        sample(logits, step)
        _, peak = memory()
    assert peak < len(request.tokens)
