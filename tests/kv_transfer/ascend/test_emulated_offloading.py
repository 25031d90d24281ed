"""`--kv-offloading-size` on the emulation of Ascend."""

import pytest

from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.npu import DTYPES, fresh_npu, on_npus  # noqa: F401
from tests.support.oracle import Oracle, all_tokens, assert_within_twice_its_own_error
from tests.support.stores import cached, counted, from_store
from vllm_piton.selftest import checkpoints

pytestmark = pytest.mark.ascend


@pytest.mark.parametrize(
    ("family", "chip", "options"),
    [
        ("dense", "A2", {"tp": 2}),
        pytest.param("deepseek", "A3", {}, marks=pytest.mark.full),
        pytest.param("windowed", "A2", {}, marks=pytest.mark.full),
        pytest.param("dense", "310P", {}, marks=pytest.mark.full),
    ],
)
def test_emulated_npus_load_prompts_and_answers(tmp_path, family, chip, options):
    model = write_checkpoint(getattr(checkpoints, family)(), tmp_path)
    prompts = random_prompts(150)
    with on_npus(model, chip, kv_offloading_size=0.05, **options) as ranks:
        (answer,) = ranks.generate(prompts, max_tokens=11)
        chats = [all_tokens(answer) + [5] * 20]
        outputs = from_store(ranks, prompts, max_tokens=11) + from_store(ranks, chats)
        assert counted(ranks, "hits", "memory") == 2
    assert cached(outputs) == [149, 160]
    assert_within_twice_its_own_error(outputs, Oracle(model), Oracle(model, DTYPES[chip]))
