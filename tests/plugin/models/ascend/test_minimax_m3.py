"""MiniMax M3 on the emulated NPU, where a token attends to 2 blocks of 128 tokens."""

import pytest
import torch

from tests.support.checkpoints import random_prompts
from tests.support.drafters.checks import DRAFTED, FIXED_DRAFT_LENGTH
from tests.support.families import minimax_m3 as m3
from tests.support.families.minimax_m3 import M3Oracle
from tests.support.npu import on_npus
from tests.support.oracle import assert_within_twice_its_own_error, errors_of_faults, reported

pytestmark = pytest.mark.ascend
full = pytest.mark.full
# The second prompt's answer begins the third block, where the indexer begins to choose.
PROMPTS = random_prompts(1, 253, 390)
OPTIONS = {
    "language_model_only": True,
    "enable_prefix_caching": True,
    "max_model_len": 512,
    "max_num_batched_tokens": 200,
    "kv_cache_memory_bytes": 16 << 20,
}


def checkpoint():
    return m3.checkpoint(block_size=128, top_k=2)


def replayed_calls(ranks):
    npu = ranks.ask("emulated_npu")[0]
    assert npu.replays > 0 and not any(ranks.ask("host_work")[0].values())
    return set(npu.calls)


def assert_agrees(outputs, model, rounding=lambda oracle: oracle):
    """The bound must also be too tight for an indexer that selects the worst blocks."""
    wrong = M3Oracle(model)
    for indexer in wrong.indexers:
        indexer.q_norm.register_forward_hook(lambda _, inputs, normed: -normed)

    def faults(exact, output):
        generated = sum(map(len, output.outputs[0].logprobs))
        of_selection = (wrong.expected(output) - reported(output))[-generated:].abs()
        return [of_selection, errors_of_faults(exact, output)[0]]

    rounded = rounding(M3Oracle(model, torch.bfloat16))
    assert_within_twice_its_own_error(outputs, M3Oracle(model), rounded, faults)


@pytest.mark.parametrize("chip", ["A2", pytest.param("A5", marks=full)])
def test_it_agrees_in_chunks_and_after_a_prefix(chip):
    with on_npus(checkpoint(), chip, **OPTIONS) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2) + ranks.generate(PROMPTS[-1:])
        assert "npu_lightning_indexer" in replayed_calls(ranks)
    assert outputs[-1].num_cached_tokens == 384
    assert_agrees(outputs, checkpoint())


@full
def test_it_agrees_on_int8_caches():
    int8 = {
        "kv_cache_dtype": "int8_per_token_head",
        "attention_config": {"indexer_kv_dtype": "int8"},
    }
    with on_npus(checkpoint(), **OPTIONS | int8) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
        assert "npu_quant_lightning_indexer" in replayed_calls(ranks)
    assert_agrees(outputs, checkpoint())


@full
def test_w8a8_agrees_with_eagle3_and_the_parallelism_of_vllm_ascends_tutorial():
    model, dequantized = m3.in_w8a8(checkpoint())
    keys = "multistream_overlap_shared_expert", "enable_shared_expert_dp", "enable_flashcomm1"
    settings = FIXED_DRAFT_LENGTH | dict.fromkeys(keys, True) | {"weight_nz_mode": 2}
    options = OPTIONS | m3.VISION_OPTIONS | {"language_model_only": False}
    options["speculative_config"] = m3.with_eagle3(dequantized).config
    with on_npus(model, "A3", settings, tp=2, dp=2, ep=True, **options) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
        assert ranks.metric(DRAFTED) > 20 and "npu_lightning_indexer" in replayed_calls(ranks)
    assert_agrees(outputs, dequantized, m3.with_int8_activations)


@full
def test_images_and_a_video_agree():
    prompts, inputs = m3.vision_prompts()
    with on_npus(checkpoint(), **m3.VISION_OPTIONS) as ranks:
        outputs = ranks.generate(prompts, **m3.TEXT_TOKENS_ONLY)
    assert not [x for x in outputs if isinstance(x, str)]
    exact, rounded = (M3Oracle(checkpoint(), x) for x in (torch.float32, torch.bfloat16))
    for output, pixels in zip(outputs, inputs, strict=True):
        truth, theirs = (oracle.expected(output, **pixels) for oracle in (exact, rounded))
        assert (reported(output) - truth).abs().mean() < 2 * (theirs - truth).abs().mean()


@full
def test_a_310p_is_refused(capsys):
    with pytest.raises(RuntimeError), on_npus(checkpoint(), "310P", **OPTIONS):
        pass
    assert "The Ascend 310P cannot run block-sparse attention" in capsys.readouterr().out
