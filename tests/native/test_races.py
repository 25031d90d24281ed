"""The thread pool and the collectives in shared memory, under ThreadSanitizer."""

import os
import subprocess
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"
SOURCES = "runtime/link", "runtime/runtime", "runtime/thread_pool", "kernels/collectives"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    program = tmp_path_factory.mktemp("races") / "races"
    flags = "-std=c++20 -O1 -g -fsanitize=thread -DPITON_ISA=portable -Wl,--wrap=mmap,--wrap=munmap"
    sources = [Path(__file__).with_name("races.cpp"), *(CSRC / f"{x}.cpp" for x in SOURCES)]
    compiler = os.environ.get("CXX", "g++")
    subprocess.run([compiler, *flags.split(), f"-I{CSRC}", *sources, "-o", program], check=True)
    # The sanitizer cannot place its memory among the random addresses of newer kernels.
    command = "setarch", "--addr-no-randomize", program
    return lambda *given: subprocess.run([*command, *given], capture_output=True, text=True)


def test_no_race_is_found(run):
    result = run()
    assert (result.returncode, result.stderr) == (0, "")


def test_a_race_between_ranks_would_be_found(run):
    assert "ThreadSanitizer: data race" in run("--race").stderr
