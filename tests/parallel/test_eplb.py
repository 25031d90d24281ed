"""EPLB moves experts to even out the load, without changing the output."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.engines import tokens_of
from tests.support.oracle import FLOAT32_BOUND, Oracle

PROMPTS = random_prompts(1, 2, 31, 101)
INTERVAL = 40


@pytest.fixture(scope="module")
def skewed(tiny, tmp_path_factory):
    """Write a model that routes every token to the first three of its twelve experts."""
    folder = shutil.copytree(tiny("deepseek_v3"), tmp_path_factory.mktemp("skewed") / "model")
    tensors = load_file(file := Path(folder, "model.safetensors"))
    for name in tensors:
        if "correction_bias" in name:
            tensors[name][:3] += 10
    save_file(tensors, file, {"format": "pt"})
    return str(folder)


def with_eplb(model, redundant, **options):
    schedule = {"num_redundant_experts": redundant, "step_interval": INTERVAL, "window_size": 30}
    options |= {"enable_eplb": True, "eplb_config": schedule, "enable_prefix_caching": False}
    return cluster(model, ep=True, **options)


@pytest.mark.full
def test_a_skewed_load_evens_out(skewed):
    with with_eplb(skewed, 4, dp=4, enforce_eager=True) as ranks:
        ranks.ask("count_expert_tokens")
        first, before = ranks.generate(PROMPTS), ranks.ask("take_expert_tokens")
        ranks.generate(PROMPTS, max_tokens=INTERVAL)
        ranks.ask("take_expert_tokens")
        second, after = ranks.generate(PROMPTS), ranks.ask("take_expert_tokens")
    assert sum(before) == sum(after) == 2 * 3 * (1 + 2 + 31 + 101 + 4 * 11)
    assert before[1] == before[2] == 0 and max(after) < 1.35 * sum(after) / 4
    assert tokens_of(first) == tokens_of(second)


@pytest.mark.parametrize(
    ("redundant", "options"),
    [
        (0, {"dp": 2}),
        pytest.param(4, {"dp": 2, "tp": 2}, marks=pytest.mark.full),
        pytest.param(2, {"tp": 2, "pp": 2}, marks=pytest.mark.full),
    ],
)
def test_the_output_is_unchanged_while_experts_move_in_graph_mode(skewed, redundant, options):
    with with_eplb(skewed, redundant, **options) as ranks:
        before = ranks.ask("expert_maps")
        outputs = ranks.generate(PROMPTS, max_tokens=2 * INTERVAL, prompt_logprobs=2)
        outputs += ranks.generate(PROMPTS, prompt_logprobs=2)
        after = ranks.ask("expert_maps")
    assert Oracle(skewed).worst_error(outputs) < FLOAT32_BOUND
    for old, new in zip(before, after, strict=True):
        assert all(
            set(now) == set(range(12)) and now != was for was, now in zip(old, new, strict=True)
        )


@pytest.mark.full
def test_redundant_experts_are_refused_for_a_model_that_lacks_them(tiny, capsys):
    with pytest.raises(RuntimeError), with_eplb(tiny("gpt_oss"), 2, tp=2):
        pass
    assert "needs num_redundant_experts 0, and ranks that divide its 6" in capsys.readouterr().out
