"""KV cache blocks that one request has left invalid serve no other request, on any server."""

import time
from copy import deepcopy

import pytest
from vllm import SamplingParams
from vllm.v1.core.sched.interface import PauseState

from tests.plugin.forward.test_independence import scaled_rope_model
from tests.support.checkpoints import random_prompts
from tests.support.disaggregation import TransportSetup, with_transfer_params
from tests.support.engines import core_of, engine, generate, tokens_of, worker_of
from tests.support.families import checkpoint, images
from tests.support.oracle import FLOAT32_BOUND

pytestmark = pytest.mark.full
TCP = TransportSetup({"transport": "tcp", "lease": 60, "timeout": 20}, {})
ONE_STEP = images.OPTIONS | {"max_num_batched_tokens": 512}


def image_and_text():
    return images.image_prompt("qwen3_vl", "Look: {}" + " it?" * 20, images.random_image(300, 200))


def fail_encoder_once(llm):
    """Make the vision encoder's next call raise, as if it had run out of memory."""

    def embed(**_):
        del model.embed_multimodal
        raise RuntimeError("out of memory")

    model = worker_of(llm).model
    model.embed_multimodal = embed


def run_until_decoded(prefill, decode):
    """Step both engines until the decode engine's one request ends, and return its outputs."""
    end = time.monotonic() + 120
    while time.monotonic() < end:
        prefill.llm_engine.step()
        if outputs := decode.llm_engine.step():
            return outputs
    raise TimeoutError


@pytest.mark.parametrize("steps_apart", [0, 1])
def test_a_request_that_shares_blocks_with_a_failed_image_computes_its_own(steps_apart):
    params = SamplingParams(temperature=0, max_tokens=8, **images.TEXT_TOKENS_ONLY)
    with engine(images.checkpoint("qwen3_vl"), **ONE_STEP) as llm:
        expected = tokens_of(generate(llm, [image_and_text()], params))
        llm.reset_prefix_cache()
        llm.llm_engine.reset_encoder_cache()
        fail_encoder_once(llm)
        llm.enqueue(image_and_text(), deepcopy(params))
        for _ in range(steps_apart):
            assert not llm.llm_engine.step()
        failed, second = generate(llm, [image_and_text()], params)

    assert "out of memory" in failed.outputs[0].stop_reason
    assert tokens_of([second]) == expected


def test_a_prefill_server_sends_nothing_of_a_prompt_whose_image_has_failed():
    model = images.checkpoint("qwen3_vl")
    with (
        engine(model, **ONE_STEP | TCP.role("kv_producer")) as prefill,
        engine(model, **ONE_STEP | TCP.role("kv_consumer", timeout=3)) as decode,
    ):
        options = images.TEXT_TOKENS_ONLY | {"max_tokens": 8}
        expected = tokens_of(generate(decode, [image_and_text()], **options))
        decode.reset_prefix_cache()
        fail_encoder_once(prefill)
        remote = {
            "do_remote_prefill": True,
            "remote_engine_id": worker_of(prefill).kv_engine_token(),
        }
        decode.enqueue(
            image_and_text(), with_transfer_params(remote | {"transfer_id": "t"}, **options)
        )
        for _ in range(5):
            decode.llm_engine.step()
        prefill_params = with_transfer_params(
            {"do_remote_decode": True, "transfer_id": "t"}, max_tokens=1
        )
        prefill.enqueue(image_and_text(), prefill_params)
        assert tokens_of(run_until_decoded(prefill, decode)) == expected


def test_a_prompt_keeps_longropes_short_factors_when_prefill_decodes_past_them():
    (model, oracle), (prompt,) = scaled_rope_model("qwen3", "longrope"), random_prompts(120)
    with (
        engine(model, **TCP.role("kv_producer")) as prefill,
        engine(model, **TCP.role("kv_consumer", "fail")) as decode,
    ):
        (answer,) = generate(
            prefill, [prompt], with_transfer_params({"do_remote_decode": True}, max_tokens=20)
        )
        decode.enqueue(
            {"prompt_token_ids": prompt},
            with_transfer_params(answer.kv_transfer_params, max_tokens=4),
        )
        assert oracle.worst_error(run_until_decoded(prefill, decode)) < FLOAT32_BOUND


def test_an_idle_session_without_blocks_does_not_hide_a_running_request_from_a_pause():
    with engine(checkpoint("qwen3_next")) as llm:
        inputs, core = llm.llm_engine.input_processor, llm.llm_engine.engine_core
        (prompt,) = random_prompts(40)
        stop = tokens_of(generate(llm, [prompt], max_tokens=3))[0][-1:]
        for name, params in (
            ("session", SamplingParams(temperature=0, stop_token_ids=stop)),
            ("running", SamplingParams(max_tokens=150, ignore_eos=True)),
        ):
            arguments = name, {"type": "token", "prompt_token_ids": prompt}, params, ("generate",)
            core.add_request(inputs.process_inputs(*arguments, resumable=name == "session"))
        for _ in range(14):
            core.get_output()
        scheduler = core_of(llm).scheduler
        scheduler.set_pause_state(PauseState.PAUSED_NEW)
        assert scheduler.num_waiting_for_streaming_input == 1
        assert scheduler.get_num_unfinished_requests() == 1
