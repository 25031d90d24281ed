"""Builds the null CANN, and gives the environment in which the real wheel runs on it.

`python -m tests.support.null_cann.build CHIP COMMAND...` runs a command in that environment.
"""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.ascend import wheel

HERE = Path(__file__).resolve().parent
SOC_NAMES = {
    "A2": "Ascend910B3",
    "A3": "Ascend910_9391",
    "A5": "Ascend950PR_9599",
    "310P": "Ascend310P3",
}
_SOURCES = sorted(HERE.glob("*.cpp"))
_INPUTS = b"".join(file.read_bytes() for file in (*_SOURCES, HERE / "trace.h", HERE / "build.py"))
FOLDER = wheel.FOLDER / f"null-cann-{hashlib.sha256(_INPUTS + bytes(wheel.TORCH)).hexdigest()[:8]}"
_LIBRARY = FOLDER / "libnull_cann.so"
# The wheel opens these by name at run time, beside those that it links.
_OPENED = "libopapi.so", "libnnopbase.so", "libhcomm.so", "libatb.so", "libmsprofiler.so"
_COLLECTIVE = re.compile("Hccl(All|Reduce|Broadcast|Send|Recv|Batch)")


def environment(chip):
    """Return the variables with which a new process finds an NPU of `chip`."""
    wheel.prepare()
    with (wheel.FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (FOLDER / "built").exists():
            _build()
    return {
        "LD_LIBRARY_PATH": str(FOLDER),
        "LD_PRELOAD": str(_LIBRARY),
        "PYTHONPATH": os.pathsep.join(map(str, (FOLDER, wheel.REAL, wheel.ROOT))),
        "PITON_DEVICE": "ascend",
        "NULL_CANN_SOC": SOC_NAMES[chip],
        # Without the wheel's launch thread, the log is in the order of Piton's calls.
        "TASK_QUEUE_ENABLE": "0",
    }


def activate():
    """Have the processes that this one starts run on the null CANN. This one stays on the CPU."""
    os.environ.update(environment("A2"), PITON_DEVICE="cpu")


def add_wheel_to_path():
    """A `prepare` hook, since multiprocessing gives a new process its parent's `sys.path`."""
    sys.path.append(str(wheel.REAL))


def _entry_point(name):
    """Return a C++ definition of `name` that succeeds, and logs it if it is work for the NPU."""
    body = "0"
    if name.startswith("aclnn") and not name.endswith(("WorkspaceSize", "Init", "Finalize")):
        body = f'null_cann_launch("{name}")'
    elif _COLLECTIVE.match(name):
        body = f'null_cann_record("collective", "{name}")'
    # Weak, so that a definition in the sources wins.
    return f"__attribute__((weak)) long {name}() {{ return {body}; }}"


def _generated_source(linked):
    """Define each symbol that the wheel links, and each that it may look up by name."""
    text = b"".join(binary.read_bytes() for binary in wheel.binaries())
    names = {name.decode() for name in re.findall(rb"(?<=\0)(?:acl|Hccl)[a-zA-Z]\w+(?=\0)", text)}
    kernels = {re.sub("Get(Max)?WorkspaceSize$", "", x) for x in names if x.startswith("aclnn")}
    suffixes = "", "GetWorkspaceSize", "GetMaxWorkspaceSize"
    names |= {kernel + suffix for kernel in kernels for suffix in suffixes}
    names |= {"aclDestroyFloatArray"} | {x for x in linked if not x.startswith("_ZN7c10")}
    declarations = [
        "long null_cann_launch(const char*);",
        "long null_cann_record(const char*, const char*);",
    ]
    keys = wheel.FRESH_KEYS if wheel.IS_CUDA_BUILD else ""
    return "\n".join([keys, 'extern "C" {', *declarations, *map(_entry_point, sorted(names)), "}"])


def _build():
    FOLDER.mkdir(exist_ok=True)
    symbols, libraries = wheel.missing_from_cann()
    (generated := FOLDER / "entry_points.cpp").write_text(_generated_source(symbols))
    compiler = [os.environ.get("CXX", "g++"), "-shared", "-fPIC", "-std=c++20"]
    soname = f"-Wl,-soname,{_LIBRARY.name}"
    subprocess.run([*compiler, *_SOURCES, generated, soname, "-o", _LIBRARY], check=True)
    for name in {*libraries, *_OPENED}:
        link = ["-Wl,--no-as-needed", _LIBRARY, f"-Wl,-soname,{name}", "-o", FOLDER / name]
        subprocess.run([*compiler, *link], check=True)
    if wheel.IS_CUDA_BUILD:
        shutil.copy(wheel.HERE / "cpu_build.py", FOLDER / "sitecustomize.py")
    (FOLDER / "built").touch()


if __name__ == "__main__":
    _, chip_name, *command = sys.argv
    os.execvpe(command[0], command, os.environ | environment(chip_name))
