"""The `piton` and `vllm serve` commands on the emulated NPU, each in its own process."""

import os
import re
import subprocess

import pytest

from tests.selftest.report import CHECK_NAMES, DECODE_STEP, results_in
from tests.support.ascend import wheel
from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.server import COMMANDS, serve
from vllm_piton.selftest import checkpoints

pytestmark = pytest.mark.ascend
full = pytest.mark.full


def piton(*arguments, **variables):
    command = [COMMANDS / "piton", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("chip", "num_ranks"),
    [("A3", 2), pytest.param("A2", 4, marks=full), pytest.param("310P", 2, marks=full)],
)
def test_the_selftest_passes_and_downloads_nothing(tmp_path, chip, num_ranks):
    flags = "--selftest", f"--tensor-parallel-size={num_ranks}"
    offline = {"HF_HOME": tmp_path, "HF_HUB_OFFLINE": "1"}
    result = piton("doctor", *flags, EMULATED_CHIP=chip, OMP_NUM_THREADS="1", **offline)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(f"^device +Ascend {chip} ", result.stdout, re.MULTILINE)
    verdicts = results_in(result.stdout)
    assert list(verdicts) == CHECK_NAMES
    lacking = {name for name in verdicts if verdicts[name] == "none"}
    if chip != "310P":
        # An A2 has MC2 only from 16 ranks on, and an A3 has fused MC2 from 8 on.
        of_a2 = {name for name in verdicts if chip == "A2" and "EP all-to-all" in name}
        assert lacking == of_a2 | {"EP all-to-all, fused"}
    for line in (
        r"dense model, replayed +ok .* device graphs for 1, 2, 4, 8 tokens",
        r"all-reduce, replayed +ok .* as all_reduce_in_place",
        DECODE_STEP,
    ):
        assert re.search(f"^{line}$", result.stdout, re.MULTILINE)


def test_more_ranks_than_visible_npus_are_refused_before_any_check():
    result = piton("doctor", "--selftest", "-tp", "3", ASCEND_RT_VISIBLE_DEVICES="4,5")
    assert result.returncode == 1 and not results_in(result.stdout)
    assert "is 3, but 2 NPUs are visible, with ASCEND_RT_VISIBLE_DEVICES 4,5" in result.stdout


@pytest.mark.parametrize(
    ("path", "variables", "message"),
    [
        ([], {}, "is built for a GPU, and torch-npu needs the CPU build"),
        (
            [wheel.STAND_IN],
            {},
            r"CANN is missing or not set up \(libhccl.so.*source its set_env.sh",
        ),
        ([wheel.STAND_IN], {"HCCL_SO_PATH": "/nowhere/libhccl.so"}, "HCCL_SO_PATH does not load"),
        # The error names the next library, which shows that HCCL_SO_PATH was loaded.
        (
            [wheel.STAND_IN],
            {"HCCL_SO_PATH": wheel.CANN / "libhccl.so"},
            r"not set up \(libascendcl",
        ),
    ],
)
def test_the_real_wheel_without_cann_gives_a_clear_error(path, variables, message):
    result = piton("doctor", PYTHONPATH=":".join(map(str, [wheel.REAL, *path])), **variables)
    assert result.returncode == 1
    assert re.search(f"^Problem: .*{message}", result.stdout, re.MULTILINE)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_checkpoint(checkpoints.dense(), tmp_path_factory.mktemp("dense"))


@full
def test_vllm_serve_starts_on_its_defaults(dense, tmp_path):
    flags = "--skip-tokenizer-init", "--max-num-seqs=16", "--kv-cache-memory-bytes=16M"
    with serve(dense, *flags, log=tmp_path / "log", VLLM_ASCEND_ENABLE_NZ="2") as server:
        answer = server.client.completions.create(
            model=dense, prompt=random_prompts(9), max_tokens=5
        )
        log = server.log.read_text()
    assert answer.usage.completion_tokens == 5
    assert "device: Ascend A2" in log and "device graphs for 1, 2, 4, 8, 16 tokens" in log
    assert "Unknown vLLM environment variable" not in log


@full
def test_explain_names_the_operators_that_run_as_references(tiny):
    flags = "--skip-tokenizer-init", "--max-num-seqs=2", "--kv-cache-memory-bytes=16M"
    result = piton("explain", tiny("gemma2"), "--context=40", *flags)
    assert result.returncode == 0, result.stderr
    assert (
        "paged_attention: it runs as its reference, since the fused attention has no soft cap"
        in result.stdout
    )
