"""MC2 dispatch and combine on sixteen emulated NPUs, the fewest that hierarchical MC2 takes."""

from functools import partial

import pytest

from tests.support.moe_all_to_all import RANKS, error_on, fused_errors
from tests.support.npu import fresh_npu, npu  # noqa: F401
from tests.support.ranks import on_ranks
from vllm_piton.devices.ascend.profile import AscendProfile
from vllm_piton.devices.interface.collectives import MoEShape

pytestmark = pytest.mark.ascend
full = pytest.mark.full


@pytest.mark.parametrize(
    ("chip", "hierarchical", "format", "algorithm"),
    [
        ("A2", True, "W8A8", "hierarchy"),
        pytest.param("A2", False, "W8A8 static", "fullmesh", marks=full),
        pytest.param("A3", True, "W8A16", "hierarchy", marks=full),
        pytest.param("A3", False, "W8A8", "", marks=full),
        pytest.param("A5", False, "W8A8", "", marks=full),
    ],
)
def test_sixteen_ranks_agree_with_one_that_has_all_experts(chip, hierarchical, format, algorithm):
    max_num_tokens = 0 if hierarchical else 6
    for error, calls in on_ranks(
        RANKS, partial(error_on, chip, hierarchical, format, max_num_tokens)
    ):
        assert error < 0.04 and f"mc2 {algorithm}" in calls
        is_fused = format == "W8A8" and chip != "A5"
        assert ("npu_grouped_matmul_swiglu_quant_v2" in calls) == is_fused


@pytest.mark.parametrize(
    ("chip", "moe_shape", "megabytes", "max_num_tokens"),
    [
        ("A2", MoEShape(16, 16, 8, 7168), "", 24),
        ("A2", MoEShape(16, 16, 8, 7168), "4096", 256),
        ("A3", MoEShape(2, 128, 8, 7168), "8192", 512),
        ("A2", MoEShape(8, 32, 8, 7168), "", 0),
        ("A3", MoEShape(16, 16, 8, 512), "", 0),
        ("A3", MoEShape(16, 16, 17, 7168), "", 0),
        ("310P", MoEShape(16, 16, 8, 7168), "", 0),
    ],
)
def test_mc2_takes_as_many_tokens_as_its_limits_allow(
    monkeypatch, chip, moe_shape, megabytes, max_num_tokens
):
    monkeypatch.setenv("HCCL_BUFFSIZE", megabytes)
    assert len(npu(chip).collectives.all_to_all_token_range(moe_shape)) == max_num_tokens


@pytest.mark.parametrize(
    ("ranks", "message"), [(8, "does not have it for 8 ranks"), (16, "HCCL_BUFFSIZE is only 200")]
)
def test_unavailable_hierarchical_mc2_has_a_reason(ranks, message):
    assert message in AscendProfile("A3").why_no_hierarchical_mc2(MoEShape(ranks, 16, 8, 7168))


def test_fused_mc2_agrees_with_one_rank_that_has_all_experts():
    for passed, errors, calls in on_ranks(8, fused_errors):
        assert passed and max(errors) < 0.02
        # The self-test, a step in one chunk and one in two. The last step is too small.
        assert calls == 4
