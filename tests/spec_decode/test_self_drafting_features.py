"""Self-drafting changes no bit beside LoRA, images and P/D disaggregation."""

import pytest
from vllm import SamplingParams

from tests.support.checkpoints import random_prompts
from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.engines import engine, generate, worker_of
from tests.support.families import images
from tests.support.families.adapters import make_lora
from tests.support.oracle import Oracle
from tests.support.self_drafting import (
    bits_of,
    drafts_seem_to_pay,
    exact_weights_as_copy,
    make_drafts_seem_to_pay,
)

full = pytest.mark.full
DRAFTING = {"self_drafting": True, "weight_cache_gib": 0}
GREEDY = {"temperature": 0, "max_tokens": 50, "logprobs": 2, "ignore_eos": True}


def assert_drafts_change_no_bit(llm, run):
    with drafts_seem_to_pay():
        drafted = bits_of(run())
    runner = worker_of(llm).runner
    runner.self_drafter = None
    llm.reset_prefix_cache()
    assert drafted == bits_of(run())
    # On the exact weights, a draft is wrong only if its pass has missed an adapter or a position.
    counts = runner.draft_counts["copy"]
    assert counts["accepted"] > 50 and not counts["rejected"]


def test_each_request_drafts_with_its_own_adapter(tiny):
    base = Oracle(tiny("llama"))
    adapters = [make_lora(base, seed=1).request, None, make_lora(base, seed=2).request]
    prompts = [{"prompt_token_ids": x} for x in random_prompts(9, 40, 70)]
    # The first request ends early, so the others move up in the batch.
    params = [SamplingParams(**GREEDY | {"max_tokens": n}) for n in (10, 50, 70)]
    options = {"enable_lora": True, "max_loras": 2, "additional_config": DRAFTING}
    with exact_weights_as_copy(), engine(tiny("llama"), **options) as llm:
        assert_drafts_change_no_bit(
            llm, lambda: llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)
        )


@pytest.mark.parametrize(
    "family", ["qwen3_vl", *(pytest.param(x, marks=full) for x in ("smolvlm", "qwen2_5_vl"))]
)
def test_a_model_drafts_after_images(family):
    options = images.options_for(family) | {"additional_config": DRAFTING}
    with exact_weights_as_copy(), engine(images.checkpoint(family), **options) as llm:
        prompts, params = images.prompts(family), GREEDY
        assert_drafts_change_no_bit(llm, lambda: generate(llm, prompts, **params))


@full
@pytest.mark.parametrize("role", ["kv_consumer", "kv_both"])
def test_the_decode_side_drafts_in_the_kv_cache_that_it_has_received(tiny, role):
    prompts = random_prompts(1, 33, 101)
    options = {"prepare": make_drafts_seem_to_pay, "settings": DRAFTING}
    with (
        transport_setup("tcp") as setup,
        pd_pair(tiny("llama"), setup, {}, options | setup.role(role, "fail")) as pd,
    ):
        drafted = pd.generate_concurrently(prompts, **GREEDY)
        pd.wait_until_drained()
        assert bits_of(drafted) == bits_of(pd.prefill.generate(prompts, **GREEDY))
        assert pd.decode.ask("draft_counts")[0]["copy"]["accepted"] > 20
