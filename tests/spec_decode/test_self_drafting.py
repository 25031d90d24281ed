"""Self-drafting changes no bit of an answer, is on by default, and says why it is off."""

from unittest import mock

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.support.checkpoints import EXPERT_CONFIGS, random_prompts
from tests.support.engines import SMOL, core_of, engine, generate, preemptions, worker_of
from tests.support.self_drafting import bits_of, drafts_seem_to_pay, exact_weights_as_copy
from vllm_piton.sampling.sampler import Sampler

PROMPTS = random_prompts(1, 31, 62, 150)
_COMMON = {"max_tokens": 70, "logprobs": 3, "ignore_eos": True}
PARAMS = [
    SamplingParams(temperature=0, **_COMMON),
    SamplingParams(temperature=0.8, top_p=0.95, repetition_penalty=1.1, seed=5, **_COMMON),
    SamplingParams(temperature=0.7, min_p=0.05, logit_bias={7: 2.0}, seed=6, **_COMMON),
]

# Lookups find matches in its output, of which about half are right.
TWO_TOKENS = SamplingParams(allowed_token_ids=[5, 6], temperature=2, seed=7, **_COMMON)


def answers(llm, prompts):
    """Return the bits of each prompt alone, and of batches in which the parameters differ."""
    alone = [
        generate(llm, [prompt], params) for prompt, params in zip(prompts, PARAMS, strict=False)
    ]
    llm.reset_prefix_cache()
    together = generate(llm, prompts, (PARAMS * 2)[: len(prompts)])
    return list(map(bits_of, (*alone, together)))


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {"dtype": "bfloat16"}),
        full("llama", {"async_scheduling": False}),
        full("qwen3_moe", {}),
        full("deepseek_v3", {"dtype": "bfloat16"}),
        full("mistral", {"dtype": "float16", "enable_prefix_caching": False}),
        full("qwen3", {"dtype": "bfloat16", "kv_cache_dtype": "int8_per_token_head"}),
    ],
)
def test_drafts_change_no_bit(tiny, monkeypatch, family, options):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(family == "deepseek_v3")))
    with engine(tiny(family), additional_config={"self_drafting": True}, **options) as llm:
        with drafts_seem_to_pay():
            drafted = answers(llm, PROMPTS)
            # These run into max_model_len, and into max_tokens in the middle of their drafts.
            ends = generate(llm, random_prompts(230), max_tokens=99) + generate(llm, [[5]])
            repeated = bits_of(generate(llm, [[5, 6]], TWO_TOKENS))
        worker_of(llm).runner.self_drafter = None
        llm.reset_prefix_cache()
        assert drafted == answers(llm, PROMPTS)
        plain = generate(llm, random_prompts(230), max_tokens=99) + generate(llm, [[5]])
        assert bits_of(ends) == bits_of(plain)
        assert repeated == bits_of(generate(llm, [[5, 6]], TWO_TOKENS))
        counts = worker_of(llm).runner.draft_counts[
            "lookup" if family in EXPERT_CONFIGS else "copy"
        ]
    assert counts["rejected"] and counts["accepted"] > (0 if family in EXPERT_CONFIGS else 100)


def test_passes_on_the_exact_weights_draft_exactly_what_is_then_sampled(tiny):
    settings = {"self_drafting": True, "weight_cache_gib": 0}
    params = [PARAMS[0], SamplingParams(temperature=0.8, top_p=0.9, seed=5, **_COMMON)] * 2
    with (
        exact_weights_as_copy(),
        engine(tiny("gemma3"), additional_config=settings) as llm,
        drafts_seem_to_pay(),
    ):
        generate(llm, PROMPTS, params)
        counts = worker_of(llm).runner.draft_counts["copy"]
    assert counts["accepted"] > 50 and not counts["rejected"]


def test_a_failed_request_and_a_reload_in_mid_decode_leave_drafting_intact(tiny):
    several = SamplingParams(n=3, seed=1, prompt_logprobs=1, **_COMMON)
    with engine(tiny("llama"), additional_config={"self_drafting": True}) as llm:
        with mock.patch.object(
            Sampler, "_sample_tokens", lambda _, x, p: torch.full((len(p),), -1)
        ):
            (failed,) = generate(llm, PROMPTS[:1])
        assert failed.outputs[0].finish_reason == "error"
        llm.llm_engine.add_request("0", {"prompt_token_ids": PROMPTS[1]}, PARAMS[0])
        for _ in range(4):
            llm.llm_engine.step()
        llm.collective_rpc("reload_weights")
        drafted = bits_of(generate(llm, PROMPTS[2:3], several))
        worker_of(llm).runner.self_drafter = None
        assert drafted[1:] == bits_of(generate(llm, PROMPTS[2:3], several))


@pytest.mark.full
def test_a_full_kv_cache_preempts_no_more_and_changes_no_bit(tiny):
    options = {"num_gpu_blocks_override": 12, "additional_config": {"self_drafting": True}}
    with engine(tiny("llama"), **options) as llm:
        with drafts_seem_to_pay():
            drafted = generate(llm, PROMPTS, PARAMS[0])
        worker_of(llm).runner.self_drafter = None
        llm.reset_prefix_cache()
        plain = generate(llm, PROMPTS, PARAMS[0])
        assert core_of(llm).scheduler.kv_cache_manager.usage == 0
    assert bits_of(drafted) == bits_of(plain)
    assert 0 < preemptions(drafted) <= preemptions(plain)


def test_a_real_model_drafts_by_default_from_a_copy_of_under_5_bits(caplog_vllm):
    text = "The ferry to the islands runs twice a day, and stays in port when the wind is strong. "
    prompts = [f"Copy this.\n{text}\nCopy:\nThe ferry", "Why is the sky blue? Because"]
    grammar = StructuredOutputsParams(regex=r"( [a-z]{2,5}){9}")
    special = [
        SamplingParams(temperature=0, max_tokens=40, logprobs=1, stop=["port"]),
        SamplingParams(temperature=0, max_tokens=40, logprobs=1, structured_outputs=grammar),
    ]
    with engine(SMOL, dtype="bfloat16") as llm:
        with drafts_seem_to_pay():
            drafted = answers(llm, prompts), bits_of(generate(llm, prompts, special))
        worker_of(llm).runner.self_drafter = None
        assert drafted == (answers(llm, prompts), bits_of(generate(llm, prompts, special)))
        counts = worker_of(llm).runner.draft_counts
    (line,) = (x for x in caplog_vllm.messages if "self-drafts" in x)
    copy = float(line.split("copy of ")[1].split(" MiB")[0]) * 2**20
    assert 4 < 8 * copy / 134_515_008 < 5
    accepted, rejected = counts["copy"].values()
    assert accepted > (accepted + rejected) / 2 > 20, counts
    assert counts["lookup"]["accepted"] > 0, counts


@pytest.mark.full
def test_bfloat16_weights_and_their_copy_take_at_most_17_bits_each(caplog_vllm):
    with engine("HuggingFaceTB/SmolLM2-1.7B-Instruct", dtype="bfloat16") as llm:
        worker = worker_of(llm)
        exact = sum(weight.nbytes for weight in worker.models.weights())
        nbytes = exact + worker.runner.self_drafter.passes.copy_bytes
    assert 16 < 8 * nbytes / 1_711_376_384 <= 17


@pytest.mark.parametrize(
    ("family", "options", "line"),
    [
        ("llama", {}, "does not self-draft, since the model is too small"),
        full("llama", {"enforce_eager": True}, "does not self-draft, since that needs graph mode"),
        full("deepseek_v3", {}, "does not self-draft, since MLA rounds"),
        full("cohere", {}, "does not self-draft, since torch computes"),
        full(
            "llama",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "--speculative-config replaces that",
        ),
        full(
            "llama",
            {"quantization": "int8", "additional_config": {"self_drafting": True}},
            "only by lookups in the context, since the weights are quantized",
        ),
        full(
            "llama",
            {
                "gpu_memory_utilization": 0.1,
                "kv_cache_memory_bytes": None,
                "additional_config": {"self_drafting": True},
            },
            "only by lookups in the context, since the KV cache takes all",
        ),
    ],
)
def test_one_line_says_what_is_off_and_why(tiny, caplog_vllm, family, options, line):
    with engine(tiny(family), **options) as llm:
        drafter = worker_of(llm).runner.self_drafter
        assert (drafter is None) == ("lookups" not in line) and not (drafter and drafter.passes)
    (logged,) = (x for x in caplog_vllm.messages if "self-draft" in x)
    assert line in logged
