"""Downloads the real torch-npu wheel once, and makes the emulation importable as `torch_npu`."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
REQUIREMENT = re.search(r"torch-npu==[\w.]+", (ROOT / "pyproject.toml").read_text())[0]
_SOURCES = b"".join(
    (HERE / name).read_bytes() for name in ("wheel.py", "survey.py", "cpu_build.py")
)
FOLDER = (
    ROOT / "build" / f"torch-npu-{hashlib.sha256(REQUIREMENT.encode() + _SOURCES).hexdigest()[:8]}"
)
# The wheel stays off `sys.path`: without CANN, its autoload hook breaks `import torch`.
REAL, STAND_IN, SURVEY = FOLDER / "real", FOLDER / "stand-in", FOLDER / "survey.json"
CANN = FOLDER / "cann"
TORCH = Path(find_spec("torch").origin).parent
# PyPI has only the CUDA build of torch, which is made to pass for the CPU build.
IS_CUDA_BUILD = (TORCH / "lib/libtorch_cuda.so").exists()

# A CUDA build of torch has already registered the allocator config keys that the wheel registers,
# and would abort. This C++ override lets it register them in an empty set instead.
FRESH_KEYS = """
#include <string>
#include <unordered_set>
using Keys = std::unordered_set<std::string>;
namespace c10::CachingAllocator {
struct AcceleratorAllocatorConfig {
  static Keys& getMutableKeys();
  static const Keys& getKeys();
};
const Keys& AcceleratorAllocatorConfig::getKeys() {
  static const auto* generic = new Keys{"expandable_segments", "max_split_size_mb"};
  return *generic;
}
Keys& AcceleratorAllocatorConfig::getMutableKeys() { return *new Keys; }
}
"""


def prepare():
    """Install the wheel and survey its interface into `FOLDER`, unless that is already done."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not SURVEY.exists():
            _install()
            _write_stand_in()
            _survey()


def activate():
    """Select the emulated Ascend device, in this process and in those that it starts."""
    prepare()
    import torch

    torch.version.cuda = None
    sys.path.insert(0, str(STAND_IN))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(STAND_IN), str(ROOT)])
    os.environ["PITON_DEVICE"] = "ascend"


def _install():
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
    command = [*install, "--no-deps", "--target", REAL, REQUIREMENT]
    subprocess.run(command, check=True, env={"UV_SYSTEM_CERTS": "1"} | os.environ)


def _write_stand_in():
    (info,) = REAL.glob("torch_npu-*.dist-info")
    (STAND_IN / info.name).mkdir(parents=True, exist_ok=True)
    shutil.copy(info / "METADATA", STAND_IN / info.name)
    shutil.copy(HERE / "cpu_build.py", STAND_IN / "sitecustomize.py")
    (STAND_IN / "torch_npu.py").write_text(
        "from tests.support.ascend.module import install\n\ninstall(__name__)\n"
    )


def binaries():
    """Return the real wheel's shared libraries."""
    return [*REAL.glob("torch_npu/_C.*.so"), *REAL.glob("torch_npu/lib/*.so")]


def missing_from_cann():
    """Return the symbols and the libraries that the real wheel links, and only CANN has."""
    # conda's torch has links there, to the folder that also holds the libraries that it needs.
    libraries = (TORCH / "lib/libtorch_cpu.so").resolve().parent
    environment = os.environ | {"LD_LIBRARY_PATH": str(libraries), "LD_PRELOAD": ""}
    report = subprocess.run(
        ["ldd", "-r", *binaries()], env=environment, capture_output=True, text=True
    )
    text = report.stdout + report.stderr
    symbols = re.findall(r"undefined symbol: ((?!_?Py)\w+)", text)
    return set(symbols), set(re.findall(r"(\S+) => not found", text))


def _link_stand_ins(folder):
    """Build stub libraries with CANN's names and symbols, so that the real wheel loads."""
    symbols, libraries = missing_from_cann()
    folder.mkdir(exist_ok=True)
    source = folder / "symbols.cpp"
    stubs = (f'extern "C" long {name}() {{ return 0; }}\n' for name in sorted(symbols))
    source.write_text(FRESH_KEYS * IS_CUDA_BUILD + "".join(stubs))
    compiler = [os.environ.get("CXX", "g++"), "-shared", "-fPIC"]
    subprocess.run([*compiler, "-c", source, "-o", folder / "symbols.o"], check=True)
    for library in libraries:
        link = [folder / "symbols.o", f"-Wl,-soname,{library}", "-o", folder / library]
        subprocess.run([*compiler, *link], check=True)


def _survey():
    _link_stand_ins(CANN)
    loading = {"LD_LIBRARY_PATH": str(CANN), "LD_PRELOAD": str(CANN / "libhccl.so")}
    environment = (
        os.environ | loading | {"PYTHONPATH": str(REAL), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    )
    result = subprocess.run(
        [sys.executable, "-P", HERE / "survey.py", SURVEY],
        env=environment,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise RuntimeError(f"The real torch_npu does not import:\n{result.stderr[-4000:]}")
