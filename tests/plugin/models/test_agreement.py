"""SSM hybrids, DSA models and DeepSeek V4 agree with their oracles."""

import pytest
import torch

from tests.support.checkpoints import random_prompts
from tests.support.engines import engine, generate, preemptions, quantized_bytes_of, worker_of
from tests.support.families import (
    DSA_FAMILIES,
    SSM_FAMILIES,
    assert_rounds_within_bound,
    caches_only_at_prompt_end,
    checkpoint,
    oracle,
)
from tests.support.families.quantized import V4_FLASH_WIDTHS, quantized_and_dequantized
from tests.support.families.spellings import stored_quantized_bytes
from tests.support.families.ties import DSAOracle
from tests.support.inspection import host_work
from tests.support.oracle import (
    FLOAT32_BOUND,
    all_tokens,
)

full = pytest.mark.full
LENGTHS = 1, 31, 64, 101, 150
QUICK = "qwen3_next", "nemotron_3", "bailing", "kimi_k3", "glm_dsa", "deepseek_v4", "glm5_next"
NUM_BLOCKS = {"mamba2": 8, "glm5_next": 26, "deepseek_v4": 150}
OPTIONS = {"trust_remote_code": True, "enable_prefix_caching": True}


@pytest.mark.parametrize(
    ("family", "eager"),
    [
        pytest.param(family, eager, marks=() if family in QUICK and not eager else full)
        for family in (*SSM_FAMILIES, *DSA_FAMILIES)
        for eager in (False, True)
    ],
)
def test_a_family_agrees_in_chunks_after_a_prefix_and_after_preemption(family, eager):
    prompts = random_prompts(*LENGTHS)
    with engine(
        checkpoint(family),
        enforce_eager=eager,
        num_gpu_blocks_override=NUM_BLOCKS.get(family, 20),
        **OPTIONS,
    ) as llm:
        assert not any(host_work(worker_of(llm)).values())
        fresh = generate(llm, prompts, prompt_logprobs=2)
        generate(llm, prompts[-1:])
        (repeated,) = generate(llm, prompts[-1:])
        (begun,) = generate(llm, prompts[3:4], max_tokens=40)
        (continued,) = generate(llm, [all_tokens(begun)])
        crowded = generate(llm, random_prompts(*[20] * 8, seed=1), max_tokens=90)

    assert repeated.num_cached_tokens == 128
    assert continued.num_cached_tokens == (96 if caches_only_at_prompt_end(family) else 128)
    assert preemptions(crowded) > 0
    assert oracle(family).worst_error([*fresh, repeated, continued, *crowded]) < FLOAT32_BOUND


@pytest.mark.parametrize(
    "family",
    [pytest.param(x, marks=() if x == "qwen3_5" else full) for x in (*SSM_FAMILIES, *DSA_FAMILIES)],
)
def test_bfloat16_is_within_twice_the_oracles_own_error(family):
    with engine(checkpoint(family), dtype="bfloat16", trust_remote_code=True) as llm:
        assert not any(host_work(worker_of(llm)).values())
        outputs = generate(llm, random_prompts(*LENGTHS), prompt_logprobs=2)

    assert_rounds_within_bound(outputs, family, torch.bfloat16)


@full
@pytest.mark.parametrize(
    ("family", "widths"),
    [("deepseek_v4", {}), ("deepseek_v32", {}), ("deepseek_v4", V4_FLASH_WIDTHS)],
    ids=["v4", "v3.2", "v4 at published widths"],
)
def test_the_published_fp8_and_fp4_formats_and_config_agree(family, widths):
    quantized, dequantized = quantized_and_dequantized(family, widths)
    with engine(quantized, kv_cache_memory_bytes=512 << 20) as llm:
        assert not any(host_work(worker_of(llm)).values())
        if widths:
            assert quantized_bytes_of(llm) <= 1.1 * stored_quantized_bytes(quantized)
        outputs = generate(llm, random_prompts(*LENGTHS), prompt_logprobs=2)
    assert DSAOracle(dequantized).worst_error(outputs) < FLOAT32_BOUND
