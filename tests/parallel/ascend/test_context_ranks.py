"""PCP and DCP on emulated NPUs, through FIA's log-sum-exp and `npu_attention_update`."""

import pytest

from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.contexts import Boundaries, in_every_situation
from tests.support.formats import dequantized_model, quantized_checkpoint
from tests.support.npu import DTYPES, on_npus
from tests.support.oracle import Oracle, assert_within_twice_its_own_error
from vllm_piton.selftest import checkpoints

pytestmark = pytest.mark.ascend
full = pytest.mark.full
PROMPTS = random_prompts(1, 2, 31, 123, 150)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    def write(family):
        config = getattr(checkpoints, family)()
        config.max_position_embeddings = 1024
        return write_checkpoint(config, tmp_path_factory.mktemp(family))

    return {family: write(family) for family in ("dense", "deepseek", "windowed")}.get


def assert_agrees(outputs, model, chip):
    assert_within_twice_its_own_error(outputs, Oracle(model), Oracle(model, DTYPES[chip]))


@pytest.mark.parametrize(
    ("family", "chip", "options"),
    [
        ("dense", "A3", {"pcp": 2, "dcp": 2}),
        *(
            pytest.param(*value, marks=full)
            for value in (
                ("dense", "A2", {"pcp": 2, "dcp": 2, "cp_kv_cache_interleave_size": 128}),
                ("deepseek", "A3", {"pcp": 2, "dcp": 2}),
                ("dense", "A3", {"pcp": 3, "dcp": 3}),
                ("dense", "A5", {"pcp": 4, "dcp": 4}),
                ("dense", "A2", {"pcp": 3}),
                ("dense", "A2", {"tp": 4, "dcp": 2}),
                ("deepseek", "A2", {"pcp": 3, "dcp": 3, "ep": True}),
                ("deepseek", "A5", {"pcp": 4, "dcp": 4, "cp_kv_cache_interleave_size": 128}),
                ("deepseek", "A2", {"pcp": 2}),
                ("deepseek", "A2", {"tp": 2, "dcp": 2}),
                ("deepseek", "A2", {"tp": 2, "pcp": 2, "dcp": 4, "enforce_eager": True}),
            )
        ),
    ],
)
def test_context_parallelism_matches_transformers_in_every_situation(
    model_of, family, chip, options
):
    boundaries = Boundaries(128 * options.get("dcp", 1), 60)
    with on_npus(model_of(family), chip, **options, **boundaries.options) as ranks:
        outputs = in_every_situation(ranks, boundaries, 128)
        facts, npus = ranks.ask("facts"), ranks.ask("emulated_npu")
    assert_agrees(outputs, model_of(family), chip)
    for rank_facts, npu in zip(facts, npus, strict=True):
        assert not rank_facts.on_host and npu.calls["npu_attention_update"]
        assert npu.replays >= 10 or "enforce_eager" in options
        assert npu.aside["hccl_all_to_all_v"] == npu.calls["hccl_all_to_all_v"]
        assert bool(npu.aside["hccl_all_to_all_v"]) == ("pcp" in options)


@full
@pytest.mark.parametrize(
    ("family", "chip", "options"),
    [
        ("deepseek", "A2", {"pcp": 2, "dcp": 2}),
        ("dense", "A2", {"pcp": 2, "dcp": 2, "kv_cache_dtype": "int8_per_token_head"}),
        ("dense", "310P", {"pcp": 2}),
        ("deepseek", "A2", {"dp": 2, "pcp": 2, "dcp": 2, "ep": True}),
        ("windowed", "A2", {"pcp": 3}),
    ],
)
def test_other_kv_cache_types_and_layouts_match_transformers(model_of, family, chip, options):
    with on_npus(model_of(family), chip, **options) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
        assert all(npu.replays >= 10 for npu in ranks.ask("emulated_npu"))
    assert_agrees(outputs, model_of(family), chip)


@full
def test_a_w8a8_deepseek_with_tensor_sequence_and_expert_parallelism():
    name, settings = "modelslim-published-deepseek-mc2", {"enable_flashcomm1": True}
    with on_npus(quantized_checkpoint(name), "A3", settings, tp=2, pcp=2, dcp=4, ep=True) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
        npus = ranks.ask("emulated_npu")
    exact = Oracle(dequantized_model(name, round_activations=False))
    assert_within_twice_its_own_error(outputs, exact, Oracle(dequantized_model(name, DTYPES["A3"])))
    assert all(npu.replays >= 10 and npu.calls["npu_moe_distribute_combine_v2"] for npu in npus)


@full
def test_a_310p_refuses_dcp(model_of, capsys):
    with pytest.raises(RuntimeError), on_npus(model_of("dense"), "310P", pcp=2, dcp=2):
        pass
    assert "with the Ascend 310P, whose attention gives no log-sum-exp" in capsys.readouterr().out
