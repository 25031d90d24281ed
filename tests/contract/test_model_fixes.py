"""Each fix in `plugin/compat/model_fixes.py` whose cause shows in vLLM's source is still needed."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

MODEL_EXECUTOR = Path(find_spec("vllm").origin).parent / "model_executor"


@pytest.mark.parametrize(
    ("file", "fault"),
    [
        ("models/phimoe.py", r"self\.logits_processor\(self\.lm_head, hidden_states\)"),
        ("models/qwen3_vl.py", r"triton_pos_embed_interpolate if HAS_TRITON"),
        ("models/apertus.py", r"XIELU\(\)"),
        ("models/commandr.py", r"config\.sliding_window \+ 1"),
        ("models/cohere2_moe.py", r"config\.sliding_window \+ 1"),
        ("layers/mamba/mamba_mixer2.py", r'dt_limit=\(0\.0, float\("inf"\)\)'),
        ("models/deepseek_v2.py", r'getattr\(config, "scoring_func", "softmax"\)'),
        ("models/deepseek_v2.py", r'getattr\(config, "index_topk_pattern", None\)'),
        ("models/deepseek_v2.py", r"use_grouped_topk=True"),
        ("models/afmoe.py", r"config\.score_func"),
        ("models/config.py", r"q_replicate=True"),
    ],
)
def test_vllm_still_has_the_fault_that_piton_fixes(file, fault):
    assert re.search(fault, (MODEL_EXECUTOR / file).read_text()), "the fix may be obsolete"
