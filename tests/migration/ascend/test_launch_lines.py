"""Launch lines in vllm-ascend's words serve on the emulated NPU, and their settings take effect."""

import pytest
import torch
from vllm import EngineArgs

from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.npu import fresh_npu, on_npus, use_chip  # noqa: F401
from tests.support.oracle import Oracle, assert_within_twice_its_own_error
from vllm_piton.devices.host import Host
from vllm_piton.selftest import checkpoints
from vllm_piton.settings import NOTES, parse_settings

pytestmark = pytest.mark.ascend
PCI_IDS = {"A2": 0xD802, "A3": 0xD803}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    config = checkpoints.deepseek()
    config.update({"hidden_size": 1024, "n_routed_experts": 16})
    return write_checkpoint(config, tmp_path_factory.mktemp("deepseek"))


@pytest.mark.parametrize(
    ("chip", "num_ranks", "hierarchical", "fused"),
    [("A2", 16, True, False), ("A2", 8, False, False), ("A3", 8, False, True)],
)
def test_mc2s_variables_apply_where_the_chip_has_their_form(
    deepseek, monkeypatch, chip, num_ranks, hierarchical, fused
):
    monkeypatch.setattr(Host, "npu_ids", lambda _: [PCI_IDS[chip]])
    monkeypatch.setenv("HCCL_INTRA_PCIE_ENABLE", "1")
    monkeypatch.setenv("HCCL_INTRA_ROCE_ENABLE", "0")
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_FUSED_MC2", "1")
    options = {"data_parallel_size": num_ranks, "enable_expert_parallel": True, "block_size": 32}
    config = EngineArgs(deepseek, **options).create_engine_config()
    settings, notes = parse_settings(config.additional_config), config.additional_config[NOTES]
    assert (settings.enable_mc2_hierarchy_comm, settings.enable_fused_mc2) == (hierarchical, fused)
    assert any("enable_mc2_hierarchy_comm has no effect" in x for x in notes) != hierarchical
    assert any("FUSED_MC2 (enable_fused_mc2) has no effect" in x for x in notes) != fused
    assert config.cache_config.block_size == 128


@pytest.mark.parametrize(
    ("max_num_tokens", "syncs"), [(100, False), pytest.param(600, True, marks=pytest.mark.full)]
)
def test_dp_ranks_exchange_token_counts_only_if_a_step_may_exceed_mc2(
    deepseek, max_num_tokens, syncs
):
    settings = {
        "ascend_compilation_config": {"enable_npugraph_ex": True},
        "scheduler_config": {"recompute_scheduler_enable": True},
        "enable_shared_expert_dp": "True",
        "weight_nz_mode": True,
    }
    options = {"dp": 2, "ep": True, "max_num_batched_tokens": max_num_tokens}
    with on_npus(deepseek, "A3", settings, **options) as ranks:
        outputs = ranks.generate(random_prompts(70), engines=[1], prompt_logprobs=1)
        outputs += ranks.generate(random_prompts(1, 31, 150), prompt_logprobs=1)
        assert [rank.syncs_num_tokens for rank in ranks.ask("facts")] == [syncs] * 2
    assert_within_twice_its_own_error(outputs, Oracle(deepseek), Oracle(deepseek, torch.bfloat16))


@pytest.mark.full
def test_a_long_prefill_on_eight_ranks_uses_fused_mc2(tmp_path):
    config = checkpoints.deepseek()
    sizes = {"hidden_size": 4096, "n_routed_experts": 8, "num_experts_per_tok": 8}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "max_position_embeddings": 1024}
    config.update(sizes | heads | {"n_group": 1, "topk_group": 1})
    model = write_checkpoint(config, tmp_path)
    options = {"tp": 8, "ep": True, "max_num_batched_tokens": 800, "max_model_len": 800}
    with on_npus(model, "A3", {"enable_fused_mc2": 1}, max_num_seqs=1, **options) as ranks:
        outputs = ranks.generate(random_prompts(700), max_tokens=4, prompt_logprobs=1)
        assert all(npu.calls["npu_gmm_alltoallv"] for npu in ranks.ask("emulated_npu"))
    assert_within_twice_its_own_error(outputs, Oracle(model), Oracle(model, torch.bfloat16))
