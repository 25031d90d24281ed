"""The `piton` and `vllm serve` commands on the emulated NPU, each in its own process."""

import os
import re
import subprocess

import pytest

from tests.support.ascend import wheel
from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.server import COMMANDS, serve
from vllm_piton.selftest import checkpoints
from vllm_piton.selftest.suite import OPERATOR_CHECKS

pytestmark = pytest.mark.ascend
full = pytest.mark.full


def piton(*arguments, **variables):
    command = [COMMANDS / "piton", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize("chip", ["A3", pytest.param("310P", marks=full)])
def test_the_selftest_passes_and_downloads_nothing(tmp_path, chip):
    result = piton("doctor", "--selftest", EMULATED_CHIP=chip, HF_HOME=tmp_path, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(f"^device +Ascend {chip} ", result.stdout, re.MULTILINE)
    verdicts = dict(re.findall(r"^(.{27}) (ok|none) ", result.stdout, re.MULTILINE))
    assert len(verdicts) == len(OPERATOR_CHECKS) + 5
    assert ("none" in verdicts.values()) == (chip == "310P")
    assert re.search(
        "^dense model, replayed +ok .* device graphs for 1, 2, 4, 8", result.stdout, re.M
    )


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
