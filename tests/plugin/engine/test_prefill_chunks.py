"""Beside a decoding request, a long prompt is prefilled in short chunks."""

import pytest
from vllm import SamplingParams

from tests.support.checkpoints import random_prompts
from tests.support.engines import core_of, engine, generate, tokens_of, worker_of
from tests.support.self_drafting import bits_of

(LONG,) = random_prompts(250)


def chunks_of_long_prompt(llm, beside_stream):
    """Return the size of each chunk in which `LONG` is prefilled, and its tokens."""
    scheduler, chunks = core_of(llm).scheduler, []
    llm.reset_prefix_cache()
    if beside_stream:
        params = SamplingParams(max_tokens=30, ignore_eos=True)
        llm.llm_engine.add_request("0", {"prompt_token_ids": [5]}, params)
        # By then, a model that self-drafts has asked for draft slots.
        for _ in range(3):
            llm.llm_engine.step()

    def schedule(*args, **kwargs):
        scheduled = type(scheduler).schedule(scheduler, *args, **kwargs)
        counts, drafts = scheduled.num_scheduled_tokens, scheduled.scheduled_spec_decode_tokens
        chunks.extend(n for name, n in counts.items() if n > 1 and name not in drafts)
        return scheduled

    scheduler.schedule = schedule
    outputs = [x for x in generate(llm, [LONG], max_tokens=3) if x.prompt_token_ids == LONG]
    del scheduler.schedule
    return chunks, tokens_of(outputs)


def test_a_prompt_is_cut_only_while_another_request_decodes(tiny):
    with engine(tiny("llama"), max_num_batched_tokens=None, max_model_len=512) as llm:
        size = worker_of(llm).hardware.saturating_tokens
        whole, expected = chunks_of_long_prompt(llm, beside_stream=False)
        chunks, tokens = chunks_of_long_prompt(llm, beside_stream=True)
    assert whole == [250] and tokens == expected
    assert sum(chunks) == 250 and chunks[0] == min(size, 250)
    assert chunks == sorted(set(chunks), reverse=True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [199, 51]),
        ({"self_drafting": True}, [199, 51]),
        ({"prefill_tokens_beside_decode": 120}, [120, 99, 31]),
    ],
)
def test_a_users_step_size_keeps_its_meaning(tiny, caplog_vllm, settings, expected):
    with engine(tiny("llama"), max_num_batched_tokens=200, additional_config=settings) as llm:
        assert chunks_of_long_prompt(llm, beside_stream=True)[0] == expected
    limit = settings.get("prefill_tokens_beside_decode", 200)
    assert f"prefills up to {limit} tokens" in caplog_vllm.text


@pytest.mark.full
def test_a_prompt_ahead_in_the_queue_does_not_take_a_streams_turn(tiny):
    settings = {"prefill_tokens_beside_decode": 20}
    with engine(tiny("llama"), additional_config=settings, long_prefill_token_threshold=40) as llm:
        params = SamplingParams(max_tokens=30, ignore_eos=True)
        for name, prompt in ("long", LONG), ("stream", [5]):
            llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, params)
        names = []
        while "long" not in names:
            names += [output.request_id for output in llm.llm_engine.step()]
    assert names.count("stream") >= len(LONG) // 40


def test_the_last_layer_attends_only_for_the_tokens_that_are_sampled(tiny):
    prompts = random_prompts(1, 140, 33, 70)
    with engine(tiny("gemma3"), max_num_batched_tokens=100) as llm:
        replay = next(iter(worker_of(llm).runner.forward.graphs.values())).replay
        assert replay.plan.graph.nodes[replay._tail.start].name == "piton::paged_attention"
        skipped = generate(llm, prompts)
        llm.reset_prefix_cache()
        assert bits_of(skipped) == bits_of(generate(llm, prompts, prompt_logprobs=1))
