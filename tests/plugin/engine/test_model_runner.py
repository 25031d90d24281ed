"""The model runner on hand-made scheduler outputs, for cases that are hard to provoke."""

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.v1.core.sched.output import (
    CachedRequestData,
    GrammarOutput,
    NewRequestData,
    SchedulerOutput,
)

from tests.support.checkpoints import VOCAB_SIZE, random_prompts
from tests.support.engines import core_of, engine, generate, worker_of

(PROMPT,) = random_prompts(29)
PARAMS = SamplingParams(seed=4, frequency_penalty=1.5, logprobs=1, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny):
    with engine(tiny("llama"), enable_prefix_caching=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def plain(llm):
    return generate(llm, [PROMPT], PARAMS)[0].outputs[0]


def run(llm, new=None, drafts=None, grammar=None, **fields):
    """Run one step of the request "r": its prefill if `new`, or a decode with `drafts`."""
    scheduled = SchedulerOutput.make_empty()
    if new:
        scheduled.scheduled_new_reqs = [new]
        scheduled.num_scheduled_tokens = {"r": len(new.prefill_token_ids) - new.num_computed_tokens}
    if drafts is not None:
        scheduled.scheduled_cached_reqs = CachedRequestData(["r"], [], [None], [0], [0])
        scheduled.scheduled_spec_decode_tokens = {"r": [-1] * 3}
        scheduled.num_scheduled_tokens = {"r": 4}
        worker_of(llm).runner.requests["r"].draft_state.drafts = drafts
    scheduled.total_num_scheduled_tokens = sum(scheduled.num_scheduled_tokens.values())
    vars(scheduled).update(fields)
    return worker_of(llm).runner.step(scheduled)(grammar)()


def new_request(prompt=PROMPT, blocks=(3, 1), computed=0):
    return NewRequestData("r", prompt, [], PARAMS, None, ([*blocks],), computed, None, prompt)


def test_drafts_give_the_tokens_and_logprobs_of_plain_decoding(llm, plain):
    tokens = list(plain.token_ids)
    wrong = (tokens[6] + 1) % VOCAB_SIZE
    steps = [
        run(llm, new_request()),
        run(llm, drafts=tokens[1:4]),
        run(llm, drafts=[tokens[5], wrong, tokens[7]]),
        run(llm, drafts=[tokens[7]]),
        run(llm, drafts=[]),
    ]
    sampled = [step.sampled_token_ids[0] for step in steps]
    assert sampled == [tokens[:1], tokens[1:5], tokens[5:7], tokens[7:9], tokens[9:10]]
    logprobs = [
        step.logprobs.slice_request(0, len(accepted)).logprobs[:, 0]
        for step, accepted in zip(steps, sampled, strict=True)
    ]
    expected = [row[token].logprob for token, row in zip(tokens[:10], plain.logprobs, strict=False)]
    assert np.concatenate(logprobs).tolist() == expected


def test_each_draft_position_uses_its_own_grammar_bitmask(llm):
    run(llm, new_request())
    bitmasks = np.zeros((3, -(-VOCAB_SIZE // 32)), np.int32)
    bitmasks[0, 0], bitmasks[1, 1], bitmasks[2, 2] = 1 << 5, 1, -(2**31)
    step = run(llm, drafts=[5, 32], grammar=GrammarOutput(["r"], bitmasks))
    assert step.sampled_token_ids == [[5, 32, 95]]


def test_blocks_are_copied_and_zeroed_before_the_step(llm):
    def first_logprob(*arguments, **fields):
        return run(llm, *arguments, **fields).logprobs.logprobs[0, 0]

    expected = first_logprob(new_request(blocks=[3]))
    resumed = new_request(blocks=[7], computed=20)
    assert first_logprob(resumed, kv_cache_block_copies=[(3, 7)]) == expected
    assert first_logprob(resumed, new_block_ids_to_zero=[7]) != expected


def test_a_token_that_only_the_tokenizer_knows_fails_its_request(llm):
    step = run(llm, new_request([5, VOCAB_SIZE]))
    assert step.sampled_token_ids == [[]]
    assert step.errors["r"].code == "validation_error"


def test_a_finished_request_leaves_the_request_table(llm):
    run(llm, new_request())
    generate(llm, [PROMPT])
    run(llm, finished_req_ids={"r", *core_of(llm).scheduler.finished_req_ids})
    assert len(worker_of(llm).runner.requests) == 0


def test_the_health_probe_runs_the_model(llm, monkeypatch):
    worker = worker_of(llm)
    assert worker.probe_forward() is None
    monkeypatch.setattr(worker.runner.forward.graphs["backbone"].replay, "run", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in worker.probe_forward()


def test_async_scheduling_returns_a_token_before_it_computes_the_next(llm):
    request_id = llm.llm_engine.add_request("first", {"prompt_token_ids": PROMPT}, SamplingParams())
    while not llm.llm_engine.step():
        pass
    assert len(worker_of(llm).runner.requests[request_id].tokens) == len(PROMPT) + 1
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
