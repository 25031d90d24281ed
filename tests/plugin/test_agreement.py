"""The logprobs of dense models agree with transformers."""

import pytest
import torch

from tests.support.checkpoints import CONFIGS, WINDOW, random_prompts, write_checkpoint
from tests.support.cluster import cluster
from tests.support.engines import SMOL, core_of, engine, generate, tokens_of, worker_of
from tests.support.kernels import INSTRUCTION_SETS
from tests.support.oracle import (
    FLOAT32_BOUND,
    Oracle,
    assert_agrees_in_every_situation,
    errors_of_faults,
)
from vllm_piton.errors import StartupError

full = pytest.mark.full
QUICK = {"llama", "qwen3", "gemma3", "bloom"}
LENGTHS = (1, 31, 64, 101, 150)
TEXT = (
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age "
    "of foolishness, it was the epoch of belief, it was the epoch of incredulity, it was the "
    "season of Light, it was the season of Darkness, it was the spring of hope, it was the "
    "winter of despair, we had everything before us, we had nothing before us, we were all going "
    "direct to Heaven, we were all going direct the other way"
)


@pytest.mark.parametrize("asynchronous", [True, pytest.param(False, marks=full)])
@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=() if x in QUICK else full) for x in CONFIGS]
)
def test_tiny_models_agree(tiny, family, asynchronous):
    groups = 2 if family.startswith("gemma") else 1
    options = {"num_gpu_blocks_override": 4 + 7 * groups, "async_scheduling": asynchronous}
    with engine(tiny(family), **options) as llm:
        assert len(core_of(llm).scheduler.kv_cache_config.kv_cache_groups) == groups
        prompts, crowd = random_prompts(*LENGTHS), random_prompts(*[20] * 6, seed=1)
        assert_agrees_in_every_situation(llm, Oracle(tiny(family)), prompts, crowd)


@pytest.mark.parametrize(
    ("model", "asynchronous"),
    [(SMOL, False), pytest.param("openai-community/gpt2", True, marks=pytest.mark.full)],
)
def test_real_models_agree(model, asynchronous):
    with engine(model, num_gpu_blocks_override=10, async_scheduling=asynchronous) as llm:
        crowd = [TEXT[start : start + 80] for start in range(0, 320, 80)]
        assert_agrees_in_every_situation(llm, Oracle(model), ["Paris is", TEXT], crowd)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        pytest.param(family, dtype, marks=() if (family, dtype) in quick else full)
        for quick in [{("gemma3", "bfloat16"), ("qwen3", "float16")}]
        for family in ("llama", "qwen2", "qwen3", "mistral", "gemma3")
        for dtype in ("bfloat16", "float16")
        if (family, dtype) != ("gemma3", "float16")  # vLLM refuses it.
    ],
)
def test_half_precision_is_within_twice_the_oracles_own_error(tiny, family, dtype):
    with engine(tiny(family), dtype=dtype) as llm:
        outputs = generate(llm, random_prompts(*LENGTHS), prompt_logprobs=2)
    exact, rounded = Oracle(tiny(family)), Oracle(tiny(family), getattr(torch, dtype))
    bound = 2 * max((rounded.expected(x) - exact.expected(x)).abs().max() for x in outputs)
    assert exact.worst_error(outputs) < bound

    assert all(errors.max() > bound for errors in errors_of_faults(exact, outputs[-1]))


@full
def test_a_real_model_stays_close_in_bfloat16():
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    with engine(model, dtype="bfloat16") as llm:
        outputs = generate(llm, ["Paris is", "def fibonacci(n):", TEXT], max_tokens=32, logprobs=0)
    *short, long = outputs
    exact, rounded = Oracle(model), Oracle(model, torch.bfloat16)
    assert exact.worst_error(short) < 0.12
    # After this text, vLLM's CPU back end and transformers in bfloat16 are both beyond 0.12.
    assert (
        exact.worst_error([long]) < 2 * (rounded.expected(long) - exact.expected(long)).abs().max()
    )


@pytest.mark.parametrize(
    "instruction_set",
    [pytest.param(name, marks=full) for name in INSTRUCTION_SETS[:-1]] + ["portable"],
)
def test_a_forced_instruction_set_agrees(tiny, instruction_set):
    settings = {"cpu_instruction_set": instruction_set, "cpu_threads": 3}
    with engine(tiny("qwen3"), additional_config=settings) as llm:
        facts = worker_of(llm).hardware.describe()
        outputs = generate(llm, random_prompts(*LENGTHS))
    assert facts["instruction set"] == instruction_set
    assert facts["threads"].startswith("3 ")
    assert Oracle(tiny("qwen3")).worst_error(outputs) < FLOAT32_BOUND


@full
def test_two_engines_in_one_process_do_not_disturb_each_other(tiny):
    prompts, other = random_prompts(*LENGTHS), tiny("qwen3_moe")
    with engine(tiny("llama"), enforce_eager=True) as first:
        alone = tokens_of(generate(first, prompts))
        with engine(other, additional_config={"cpu_instruction_set": "portable"}) as second:
            assert tokens_of(generate(first, prompts)) == alone
            assert Oracle(other).worst_error(generate(second, prompts)) < FLOAT32_BOUND
        assert tokens_of(generate(first, prompts)) == alone


def test_a_model_that_ignores_its_layer_types_is_refused_and_the_suggested_flag_works(tmp_path):
    overrides = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
    config = CONFIGS["qwen3"]()
    mixed = type(config).from_dict(config.to_dict() | overrides | {"sliding_window": WINDOW})
    folder = write_checkpoint(mixed, tmp_path)
    with pytest.raises(StartupError, match="Pass --model-impl transformers"), engine(folder):
        pass
    # In a process of its own, since the older vLLM alters transformers' classes.
    with cluster(folder, model_impl="transformers") as ranks:
        assert Oracle(folder).worst_error(ranks.generate(random_prompts(100))) < FLOAT32_BOUND
