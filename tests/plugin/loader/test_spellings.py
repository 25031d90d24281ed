"""The FP8 and FP4 layouts of published checkpoints agree with transformers, and stay quantized."""

import shutil

import pytest

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.engines import (
    engine,
    generate,
    quantized_bytes_of,
    quantized_weights_of,
    worker_of,
)
from tests.support.families import spellings
from tests.support.inspection import host_work
from tests.support.oracle import FLOAT32_BOUND

full = pytest.mark.full
QUICK = "mistral_layout", "gpt_oss", "llama4"
PROMPTS = random_prompts(1, 31, 150)
OPTIONS = {"language_model_only": True, "kv_cache_memory_bytes": 512 << 20}


@pytest.mark.parametrize(
    ("name", "widths"),
    [
        pytest.param(name, widths, marks=() if name in QUICK and widths == "tiny" else full)
        for name in spellings.SPELLINGS
        for widths in ("tiny", "published")
    ],
)
def test_a_layout_agrees_and_replays_without_host_nodes(tmp_path, name, widths):
    folder, oracle, num_quantized = spellings.write(name, tmp_path, widths == "published")
    with engine(folder, **OPTIONS) as llm:
        assert not any(host_work(worker_of(llm)).values())
        assert quantized_weights_of(llm) >= num_quantized > 0
        outputs = generate(llm, PROMPTS, prompt_logprobs=2)
        if widths == "published":
            assert quantized_bytes_of(llm) <= 1.1 * spellings.stored_quantized_bytes(folder)
    assert oracle().worst_error(outputs) < FLOAT32_BOUND
    # At published widths, the files take gigabytes.
    shutil.rmtree(tmp_path)


@full
@pytest.mark.parametrize("experts", [{}, {"ep": True}], ids=str)
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_vl_moe", "llama4", "nemotron_3", "kimi_k3"])
def test_ranks_take_their_shards_of_quantized_experts(tmp_path, name, experts):
    folder, oracle, _ = spellings.write(name, tmp_path)
    with cluster(folder, tp=2, **OPTIONS | experts) as ranks:
        outputs = ranks.generate(PROMPTS)
    assert oracle().worst_error(outputs) < FLOAT32_BOUND


@full
def test_qwen3_vl_moe_loads_as_transformers_saves_it(tmp_path):
    _, oracle, _ = spellings.write("qwen3_vl_moe", tmp_path)
    with engine(str(tmp_path / "float"), **OPTIONS) as llm:
        outputs = generate(llm, PROMPTS)
    assert oracle().worst_error(outputs) < FLOAT32_BOUND
