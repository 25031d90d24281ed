"""The budgets of a decode step hold for each kind of model, and on each chip."""

import pytest

from tests.support import families
from tests.support.families import minimax_m3
from tests.support.formats import quantized_checkpoint
from tests.support.null_cann import budgets
from tests.support.null_cann.engines import on_null_cann

pytestmark = pytest.mark.null_cann
MOE = "modelslim-w8a8-dynamic-qwen3moe-wide"
QUICK = {("qwen3_next", "A5"), ("deepseek_v32", "A3"), (MOE, "310P")}
CASES = [
    *(
        (name, chip)
        for name in ("qwen3_next", "deepseek_v32", MOE)
        for chip in ("A2", "A3", "A5", "310P")
    ),
    *((name, "A2") for name in ("nemotron_h", "mamba2", "deepseek_v4", "glm5_next", "minimax_m3")),
]


def checkpoint_of(name):
    if name == "minimax_m3":
        return minimax_m3.language_model(block_size=128, top_k=16)
    return quantized_checkpoint(name) if name.startswith("modelslim") else families.checkpoint(name)


@pytest.mark.parametrize(
    ("name", "chip"),
    [pytest.param(*x, marks=() if x in QUICK else pytest.mark.full) for x in CASES],
)
def test_a_family_keeps_the_budgets(name, chip):
    model = checkpoint_of(name)
    sizes = {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 256}
    dtype = "float16" if chip == "310P" else "bfloat16"
    with on_null_cann(model, chip, dtype=dtype, kv_cache_memory_bytes=64 << 20, **sizes) as engine:
        cases = budgets.OPTIONS["greedy"], budgets.EVERY_FEATURE
        decodes = [engine.decode(7, **options) for options in cases]
        (prefills,) = engine.run([100, 30, 7], max_tokens=1)
    budgets.assert_all_on_ai_cores(engine, [prefills, *(steps for (steps,) in decodes)])
    assert not any(step.count("blocking copy") for step in prefills)
    for by_rank in decodes:
        budgets.assert_decode_budgets(engine, by_rank)


@pytest.mark.full
@pytest.mark.parametrize("chip", ["A3", "310P"])
def test_eplb_counts_the_load_on_the_ai_cores(chip):
    options = {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 256}
    options |= {"dtype": "float16", "kv_cache_memory_bytes": 64 << 20, "enable_eplb": True}
    options["eplb_config"] = {"window_size": 1000, "step_interval": 1000}
    with on_null_cann(quantized_checkpoint(MOE), chip, tp=2, ep=True, **options) as engine:
        budgets.assert_decode_budgets(engine, by_rank := engine.decode(7, temperature=0))
    assert by_rank[0][1].named("IndexAdd")
