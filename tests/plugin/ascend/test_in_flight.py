"""Requests stay right on the emulated NPU, which feeds a step's tokens to the next by itself."""

import pytest
from vllm import SamplingParams

from tests.support import checkpoints, in_flight
from tests.support.ascend.state import npu_state
from tests.support.engines import engine, generate, tokens_of, worker_of
from tests.support.npu import fresh_npu, on_npus  # noqa: F401
from vllm_piton.selftest.checkpoints import dense

pytestmark = pytest.mark.ascend


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    model = in_flight.write_model(tmp_path_factory.mktemp("model"))
    options = {"dtype": "bfloat16", "additional_config": {"enable_cpu_binding": False}}
    with engine(str(model), **in_flight.OPTIONS | options) as llm:
        assert worker_of(llm).runner.in_flight
        yield llm


@pytest.mark.parametrize("check", in_flight.CHECKS)
def test_with_a_step_in_flight(llm, check):
    check(llm)


def test_a_step_is_launched_before_the_host_waits_for_the_last(llm, monkeypatch):
    forward, syncs_at_launch = worker_of(llm).runner.forward, []
    run = forward.run
    monkeypatch.setattr(
        forward, "run", lambda *x: syncs_at_launch.append(npu_state.syncs) or run(*x)
    )
    generate(llm, in_flight.PROMPTS[:2], max_tokens=5)
    assert syncs_at_launch == [0, 0, 1, 2, 3]
    assert (npu_state.syncs, npu_state.calls["blocking copy"]) == (5, 0)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    model = checkpoints.write_checkpoint(dense(), tmp_path_factory.mktemp("two ranks"))
    with on_npus(model, tp=2) as ranks:
        yield ranks


def test_a_request_without_a_token_fails_alone_on_two_ranks(ranks):
    prompts = checkpoints.random_prompts(9, 4)
    plain = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    cornered = SamplingParams(allowed_token_ids=[50], _bad_words_token_ids=[[50, 50, 50]])
    failed, other = ranks.generate(prompts, [cornered, plain], together=True)
    assert "constraints rule out every one" in failed
    assert tokens_of([other]) == tokens_of(ranks.generate(prompts[1:], [plain]))


def test_streamed_input_on_two_ranks_continues_from_the_tokens_that_were_sent(ranks):
    first, second = checkpoints.random_prompts(9, 4)

    def greedy(**options):
        return SamplingParams(temperature=0, logprobs=0, ignore_eos=True, **options)

    (whole,) = tokens_of(ranks.generate([first], max_tokens=4))
    stopping = greedy(max_tokens=20, stop_token_ids=whole[-1:])
    kept = whole[: whole.index(whole[-1]) + 1]
    # The next turn leaves out a turn's last token.
    (expected,) = tokens_of(ranks.generate([first + kept[:-1] + second], max_tokens=5))
    for is_early in (False, True):
        answers = ranks.turns((first, stopping, is_early), (second, greedy(max_tokens=5), False))
        assert [[token for token, _ in answer] for answer in answers] == [kept, expected]
