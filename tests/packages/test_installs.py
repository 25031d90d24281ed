"""Each way to install Piton serves a real model, in a fresh environment outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engines import SMOL
from tests.support.server import COMMANDS, Server, free_port, running, wait_for

# These compile every instruction set, and run kernels under qemu.
pytestmark = [pytest.mark.full, pytest.mark.timeout(3 * 3600)]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def built():
    subprocess.run(["make", "dist"], cwd=ROOT, check=True)
    (wheel,), (sdist,) = (list(ROOT.glob(f"dist/*.{kind}")) for kind in ("whl", "tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}


def installed(source, folder, *flags, **environment):
    """Install `source` into a new environment in `folder`, and return its `bin` folder."""
    uv, python = COMMANDS / "uv", folder / "env/bin/python"
    subprocess.run(
        [uv, "venv", "--quiet", f"--python={sys.executable}", folder / "env"], check=True
    )
    flags = "--quiet", f"--python={python}", f"--constraint={ROOT / 'constraints.txt'}", *flags
    command = [uv, "pip", "install", *flags, source]
    subprocess.run(command, cwd=folder, env=os.environ | environment, check=True)
    return python.parent


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_vllm_serve_answers(built, tmp_path, monkeypatch, kind):
    # Neither installing the wheel nor serving may need a compiler.
    bare = {"PATH": str(tmp_path / "env/bin"), "CC": "absent", "CXX": "absent"}
    commands = installed(built[kind], tmp_path, **bare if kind == "wheel" else {})
    monkeypatch.chdir(tmp_path)
    port, log = free_port(), tmp_path / "log"
    flags = "--host=127.0.0.1", f"--port={port}", "--kv-cache-memory-bytes=256M"
    with running([commands / "vllm", "serve", SMOL, *flags], log, **bare, PYTHONPATH="") as process:
        wait_for((server := Server(process, port, log)).is_up, 900)
        request = {"prompt": "The capital of France is", "max_tokens": 3, "temperature": 0}
        assert "Paris" in server.client.completions.create(model=SMOL, **request).choices[0].text
        (library,) = (x.path for x in server.engine().memory_maps() if "cpu/_native" in x.path)
    assert Path(library).is_relative_to(tmp_path)


@pytest.mark.parametrize(
    ("cpu", "sets"), [("qemu64", "portable"), ("Nehalem", "portable"), ("Haswell", "avx2 portable")]
)
def test_the_wheel_runs_on_an_older_cpu(built, tmp_path, cpu, sets):
    commands = installed(built["wheel"], tmp_path, "--no-deps")
    (library,) = commands.parent.glob("lib/*/site-packages/vllm_piton/devices/cpu/_native*.so")
    python, folder = ["qemu-x86_64", "-cpu", cpu, sys.executable], library.parent
    script = "import _native as n; n.Runtime('portable', 2); print(*n.instruction_sets())"
    result = subprocess.run([*python, "-c", script], cwd=folder, stdout=subprocess.PIPE, text=True)
    assert result.stdout.strip() == sets
    # NumPy does not run on qemu64, and AVX2's kernels are tested without qemu.
    if cpu == "Nehalem":
        subprocess.run([*python, "-m", "tests.lanes.kernels", folder], cwd=ROOT, check=True)
