"""MoE and MLA models agree with transformers."""

import pytest
import torch

from tests.support.checkpoints import EXPERT_CONFIGS, random_prompts
from tests.support.engines import engine, generate, worker_of
from tests.support.oracle import (
    FLOAT32_BOUND,
    Oracle,
    assert_agrees_in_every_situation,
    assert_within_twice_its_own_error,
    reported,
)
from vllm_piton import ops

full = pytest.mark.full
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUICK = {("deepseek_v2", True), ("deepseek_v3", False), ("gpt_oss", False)}
LENGTHS = (1, 31, 64, 101, 150)


def replayed_op_names(llm):
    """Return the names of the graph's nodes, and of those that run in torch on the host.

    Fails unless every step is replayed.
    """
    graph = worker_of(llm).runner.forward.graphs["backbone"]
    assert graph.why_eager is None
    return {node.name for node in graph.replay.replay_nodes}, {
        node.name for node in graph.host_nodes
    }


@pytest.mark.parametrize(
    ("family", "eager"),
    [
        pytest.param(family, eager, marks=() if (family, eager) in QUICK else full)
        for family in EXPERT_CONFIGS
        for eager in (False, True)
    ],
)
def test_tiny_moe_models_agree(tiny, family, eager):
    options = {"num_gpu_blocks_override": 18 if family == "gpt_oss" else 11, "enforce_eager": eager}
    with engine(tiny(family), **options) as llm:
        prompts, crowd = random_prompts(*LENGTHS), random_prompts(*[20] * 6, seed=1)
        assert_agrees_in_every_situation(llm, Oracle(tiny(family)), prompts, crowd)
        if not eager:
            names, on_host = replayed_op_names(llm)
            assert {"piton::moe_route", "piton::moe_experts"} <= names
            assert on_host == set()


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=full)])
def test_long_chunks_take_expanded_mla_at_deepseeks_head_sizes(tiny, eager):
    model, prompts = tiny("deepseek_v3_wide"), random_prompts(430, 180, 9)
    options = {"max_model_len": 512, "max_num_batched_tokens": 200, "enforce_eager": eager}
    assert ops.mla_expand_threshold(512, 128, 128) < 180
    with engine(model, **options) as llm:
        outputs = generate(llm, prompts, prompt_logprobs=2)
        generate(llm, [prompts[1]])
        (after_prefix,) = generate(llm, [prompts[1] + prompts[0][:190]])
        pool = worker_of(llm).runner.kv_cache
    assert after_prefix.num_cached_tokens == 160
    assert Oracle(model).worst_error([*outputs, after_prefix]) < FLOAT32_BOUND

    for kv_c, k_pe, *_ in pool.layers.values():
        assert (kv_c.shape[-1], k_pe.shape[-1]) == (512, 64)
        for view in (kv_c, k_pe):
            assert (
                view.untyped_storage().data_ptr()
                == pool.allocations[0].untyped_storage().data_ptr()
            )
            assert view.data_ptr() % 64 == view.stride(0) * view.itemsize % 64 == 0
            assert not view[0].any()
            assert view[1].any()


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("deepseek_v3", "bfloat16"),
        pytest.param("deepseek_v3", "float16", marks=full),
        pytest.param("deepseek_v2", "bfloat16", marks=full),
        pytest.param("mixtral", "float16", marks=full),
        pytest.param("glm4_moe", "float16", marks=full),
        pytest.param("qwen3_moe", "bfloat16", marks=full),
        pytest.param("gpt_oss", "bfloat16", marks=full),
    ],
)
def test_half_precision_is_within_twice_the_oracles_own_error(tiny, family, dtype):
    with engine(tiny(family), dtype=dtype) as llm:
        outputs = generate(llm, random_prompts(*LENGTHS), prompt_logprobs=2)
    exact, rounded = Oracle(tiny(family)), Oracle(tiny(family), getattr(torch, dtype))
    assert_within_twice_its_own_error(outputs, exact, rounded)


def test_batch_invariance_takes_absorbed_mla_for_every_token(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    prompt, *others = random_prompts(150, 7, 90, 33)
    # Without batch invariance, chunks of 50 tokens would take the expanded form.
    assert ops.mla_expand_threshold(72, 16, 24) < 50
    with engine(tiny("deepseek_v3"), dtype="bfloat16") as llm:
        (alone,) = generate(llm, [prompt])
        (cached,) = generate(llm, [prompt])
        llm.reset_prefix_cache()
        crowded = generate(llm, [*others, prompt])[-1]
    assert (cached.num_cached_tokens, crowded.num_cached_tokens) == (128, 0)
    assert torch.equal(reported(cached), reported(alone))
    assert torch.equal(reported(crowded), reported(alone))


@full
@pytest.mark.parametrize("eager", [False, True])
def test_the_real_granite_agrees(eager):
    with engine(GRANITE, enforce_eager=eager) as llm:
        prompts = ["The capital of France is", "def fibonacci(n):\n" * 12]
        outputs = generate(llm, prompts, prompt_logprobs=1)
        assert eager or replayed_op_names(llm)[1] == set()
    assert "Paris" in outputs[0].outputs[0].text
    assert Oracle(GRANITE).worst_error(outputs) < FLOAT32_BOUND
