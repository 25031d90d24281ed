"""Runs each quantization tool once, and caches its checkpoints under build/formats/."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from tests.support.formats.cases import CASES, TOOLS
from tests.support.formats.sources import write_source

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parents[2]
_CACHE = _ROOT / "build" / "formats"
# Used in a test lane too, since the tools may not work with the lane's packages.
_PYTHON = _ROOT / ".venv/bin/python"


def quantized_checkpoint(case):
    """Return the folder of a case's checkpoint. It is shared, so copy it before changing it."""
    return case_folder(case) / "checkpoint"


def case_folder(case):
    """Return the folder with a case's source/, checkpoint/ and any dequantized.safetensors."""
    return _written(CASES[case].tool, CASES[case].batch) / case


@cache
def _written(tool, batch):
    folder = _CACHE / f"{batch}-{_fingerprint(tool)}"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / f"{batch}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = _CACHE / f"{batch}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            _write(tool, batch, partial)
            partial.rename(folder)
    return folder


def _fingerprint(tool):
    """Hash every file that affects a tool's output, so that any edit rewrites its checkpoints."""
    modules = ["cases", "plain", "sources", "writers/__main__", "writers/files"]
    modules += [f"writers/{writer}" for writer in TOOLS[tool]]
    files = [_HERE / f"{module}.py" for module in modules]
    files += [_HERE / "tools" / f"{tool}.txt", _ROOT / "constraints.txt"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _write(tool, batch, folder):
    packages = _ROOT / "build" / "tools" / tool
    stamp = packages / "installed"
    if not stamp.exists() or stamp.read_text() != (_HERE / "tools" / f"{tool}.txt").read_text():
        raise RuntimeError(f"{packages} is missing or out of date: run `make quantizers`.")
    names = [name for name, case in CASES.items() if case.batch == batch]
    for name in names:
        write_source(CASES[name].family, CASES[name].dtype, folder / name / "source")
    result = subprocess.run(
        [_PYTHON, "-m", "tests.support.formats.writers", *names],
        cwd=folder,
        env=os.environ
        | {
            "PYTHONPATH": os.pathsep.join([str(packages), str(_ROOT)]),
            "HF_HUB_OFFLINE": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "TORCHDYNAMO_DISABLE": "1",
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode:
        raise RuntimeError(f"The {tool} writers failed:\n{result.stdout[-6000:]}")
