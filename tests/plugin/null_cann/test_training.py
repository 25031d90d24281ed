"""What prompt embeddings and routed experts cost on the real wheel, at DeepSeek V3's widths."""

import pytest
import torch

from benchmarks.sizing import V3
from tests.support.null_cann import budgets
from tests.support.null_cann.engines import on_null_cann
from tests.support.null_cann.models import write_deepseek
from tests.support.training import EMBEDS, ROUTED, embedded

pytestmark = [pytest.mark.null_cann, pytest.mark.full]


def test_neither_makes_a_blocking_copy_or_runs_on_the_aicpu(tmp_path):
    model = write_deepseek(tmp_path, num_hidden_layers=2)
    with on_null_cann(model, "A2", enable_prefix_caching=True, **EMBEDS | ROUTED) as engine:
        # One wait is for the tokens, and one for the routed experts.
        budgets.assert_decode_budgets(engine, engine.decode(**budgets.SAMPLED), max_syncs=2)
        engine.ranks.generate(embedded(200, width=V3.hidden_size, dtype=torch.bfloat16))
        by_rank = engine.steps()
        assert not any(step.count("blocking copy") for step in by_rank[0])
        budgets.assert_all_on_ai_cores(engine, by_rank)
