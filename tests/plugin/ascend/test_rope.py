"""Dynamic NTK RoPE, which depends on the sequence length, on the emulated NPU with ACL graphs."""

import pytest
import torch

from tests.plugin.ascend.test_engine import on_npu
from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.engines import generate
from tests.support.npu import fresh_npu, vendor_calls  # noqa: F401
from tests.support.oracle import mean_error, reported
from tests.support.rope import DynamicOracle
from vllm_piton.selftest import checkpoints

pytestmark = [pytest.mark.ascend, pytest.mark.full]


def test_dynamic_ntk_matches_transformers_generate_for_each_request(tmp_path):
    config = checkpoints.dense()
    config.max_position_embeddings = 64
    config.rope_parameters.update(rope_type="dynamic", factor=4.0)
    model = write_checkpoint(config, tmp_path)
    with on_npu(model) as llm:
        outputs = generate(llm, random_prompts(150, 20, 60), prompt_logprobs=1)
        assert "qkv_rms_norm_rope_cache" in vendor_calls()
    exact, rounded = DynamicOracle(model), DynamicOracle(model, torch.bfloat16)
    for output in outputs:
        bound = 2 * mean_error(rounded.expected, exact, [output])
        assert mean_error(reported, exact, [output]) < bound
