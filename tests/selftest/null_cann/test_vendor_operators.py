"""Under the real torch-npu wheel, the self-test calls every vendor operator that Piton can call."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.selftest.null_cann.vendor_operators import kernels_by_operator, named_in_source
from tests.selftest.report import CHECK_NAMES, results_in
from tests.support.null_cann import build, log
from vllm_piton.devices.ascend.chips import CHIPS

pytestmark = pytest.mark.null_cann

NUM_RANKS = 2
# The wheel serves these with no kernel: by a size query, on the host, and by a cache instruction.
WITHOUT_KERNEL = {
    "_npu_fused_infer_attention_score_v2_get_max_workspace",
    "npu_convert_weight_to_int4pack",
    "npu_prefetch",
}


def can_call(chip, name):
    """Whether Piton can call the operator `name` on `chip`.

    That is `chip.has(name)`, except for those behind another condition of the chip. So an operator
    that is new in the source is required at once, and a wrong condition here fails the test too.
    """
    has_fia = chip.has_fused_attention
    conditions = {
        "fused_infer_attention": has_fia,
        "scatter_pa_kv_cache": has_fia,
        "attention_update": has_fia,
        "transpose_batchmatmul": has_fia,
        "kv_rmsnorm_rope_cache": has_fia,
        "interleave_rope": has_fia,
        "paged_attention": not has_fia,
        "reshape_and_cache": not has_fia,
        "prompt_flash_attention": not has_fia,
        "add_rms_norm_dynamic_quant": chip.has("npu_add_rms_norm_quant"),
        "lightning_indexer": chip.has("npu_lightning_indexer"),
        "sparse_flash_attention": chip.has("npu_sparse_flash_attention"),
        "mhc_": chip.has("npu_mhc_pre"),
        "moe_distribute": chip.mc2 and NUM_RANKS in chip.mc2.ep_sizes,
        "alltoallv": NUM_RANKS in chip.fused_mc2_ep_sizes,
    }
    return chip.has(name) and all(holds for part, holds in conditions.items() if part in name)


def test_some_chip_is_checked_for_each_operator():
    # Fused MC2 takes more ranks, and counts that are not zero. The emulation runs its check.
    names = {name for name in named_in_source() if "alltoallv" not in name}
    assert (
        {name for name in names for chip in CHIPS if can_call(chip, name)}
        == names
        > {*WITHOUT_KERNEL}
    )


@pytest.mark.parametrize(
    "chip",
    [pytest.param(x, id=x.name, marks=[] if x.name == "A3" else pytest.mark.full) for x in CHIPS],
)
def test_the_selftest_calls_each_operator_although_its_checks_fail(tmp_path, chip):
    command = [sys.executable, "-P", Path(__file__).with_name("marked_piton.py"), "doctor"]
    variables = build.environment(chip.name) | {"NULL_CANN_LOGS": tmp_path, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [*command, "--selftest", f"--tensor-parallel-size={NUM_RANKS}"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    report, logs = result.stdout, [log.read(file) for file in tmp_path.iterdir()]
    assert list(results_in(report)) == CHECK_NAMES, report + result.stderr
    assert result.returncode == 1
    # All values read as zeros, so the bandwidth is refused. No other check may raise an error.
    raised = [line for line in report.splitlines() if " raised " in line]
    assert [line.partition("  ")[0] for line in raised] == ["decode step"], report

    kernels = kernels_by_operator(logs)
    assert set(kernels) == {name for name in named_in_source() if can_call(chip, name)}
    assert {name for name in kernels if not kernels[name]} <= WITHOUT_KERNEL
    # The report names each operator under a failed check. Only a capture calls the others.
    for name in kernels:
        assert name in report or name.endswith((".out", "_get_max_workspace"))

    by_rank = [calls for calls in logs if log.of_kind(calls, "collective")]
    assert len(by_rank) == NUM_RANKS
    for calls in by_rank:
        for phase in ("direct", "capture"):
            names = {call.name for call in log.of_kind(calls, "collective", phase)}
            assert names >= {"HcclAllReduce", "HcclAllGather", "HcclReduceScatter"}
