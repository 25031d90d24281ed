"""GLM-5.3 on the emulated NPU, where its KDA states lie between the blocks of its DSA caches."""

import pytest
import torch

from tests.support.checkpoints import CONFIGS, random_prompts, write_checkpoint
from tests.support.drafters.checks import DRAFTED, FIXED_DRAFT_LENGTH
from tests.support.families import assert_rounds_within_bound, checkpoint, glm5_next
from tests.support.npu import on_npus

pytestmark = [pytest.mark.ascend, pytest.mark.full]
PROMPTS = random_prompts(1, 3, 123, 150)
OPTIONS = {"enable_prefix_caching": True, "kv_cache_memory_bytes": 32 << 20}


def test_it_drafts_on_two_npus_with_float32_states(tmp_path):
    mtp = glm5_next.MTPOracle(tmp_path)
    options = OPTIONS | {"speculative_config": mtp.config, "mamba_ssm_cache_dtype": "float32"}
    with on_npus(mtp.model, settings=FIXED_DRAFT_LENGTH, tp=2, ep=True, **options) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
        assert ranks.metric(DRAFTED) > 20 and not any(ranks.ask("host_work")[0].values())
    assert_rounds_within_bound(outputs, "glm5_next", torch.bfloat16)


def test_it_agrees_on_int8_caches():
    with on_npus(checkpoint("glm5_next"), kv_cache_dtype="int8_per_token_head", **OPTIONS) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
    assert_rounds_within_bound(outputs, "glm5_next", torch.bfloat16)


def test_a_drafter_with_dense_attention_is_refused(tmp_path, capsys):
    (config := CONFIGS["llama"]()).update({"num_hidden_layers": 1})
    drafter = {"method": "draft_model", "num_speculative_tokens": 2}
    drafter["model"] = write_checkpoint(config, tmp_path)
    options = OPTIONS | {"speculative_config": drafter}
    with pytest.raises(RuntimeError), on_npus(checkpoint("glm5_next"), **options):
        pass
    assert "a drafter with dense attention cannot share" in capsys.readouterr().out
