"""`piton doctor` on the CPU."""

import re
import subprocess
from importlib import metadata

import pytest

from tests.selftest.report import CHECK_NAMES, DECODE_STEP, results_in
from tests.support.kernels import INSTRUCTION_SETS
from tests.support.server import COMMANDS
from vllm_piton.cli.main import main


def test_doctor_reports_the_versions_and_the_device():
    result = subprocess.run(
        [COMMANDS / "piton", "doctor"], capture_output=True, text=True, check=True
    )
    for line in (
        rf"vllm +{re.escape(metadata.version('vllm'))}",
        r"device +cpu",
        rf"instruction set +{INSTRUCTION_SETS[0]}",
        r"threads +\d+ .*",
        r"memory +[\d.]+ GiB available of .*",
        r"No problems found\.",
    ):
        assert re.search(f"^{line}$", result.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("variables", "settings", "status", "fix"),
    [
        ({"VLLM_TARGET_DEVICE": "cpu"}, "{}", 1, "Unset it"),
        ({"VLLM_PLUGINS": "other"}, "{}", 1, "Add 'piton'"),
        ({"PITON_DEVICE": "ascend"}, "{}", 1, "with its extra, [ascend]"),
        ({"PITON_DEVICE": "off"}, "{}", 0, "set PITON_DEVICE=cpu"),
        ({}, '{"threads": 1}', 1, "Did you mean 'cpu_threads'"),
        ({}, '{"cpu_instruction_set": "sse"}', 1, "'neon' or 'portable'"),
        ({}, '{"cpu_threads": 1024}', 0, "Leave the setting out"),
    ],
)
def test_doctor_says_how_to_fix_a_problem(monkeypatch, capsys, variables, settings, status, fix):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["doctor", "--additional-config", settings]) == status
    assert fix in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--selftest", "--tensor-parallel-size=0"], "not a positive number: '0'"),
        (["--selftest", "--tensor-parallel-size=two"], "not a positive number: 'two'"),
        (["--tensor-parallel-size=2"], "needs --selftest"),
    ],
)
def test_a_bad_tensor_parallel_size_is_a_usage_error(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", *flags])
    assert message in capsys.readouterr().err


def test_more_ranks_than_cores_are_refused_before_any_check(capsys):
    assert main(["doctor", "--selftest", "--tensor-parallel-size=100000"]) == 1
    report = capsys.readouterr().out
    assert "is 100000, but this process has" in report and not results_in(report)


@pytest.mark.full
def test_the_selftest_passes():
    command = [COMMANDS / "piton", "doctor", "--selftest", "--tensor-parallel-size=2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert list(results_in(result.stdout)) == CHECK_NAMES
    assert re.search(f"^{DECODE_STEP}$", result.stdout, re.MULTILINE)
