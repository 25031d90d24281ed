"""Runs the kernel tests on another build of the extension: kernels.py FOLDER [pytest's flags]."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

(library,) = Path(sys.argv[1]).glob("_native.*.so")
spec = importlib.util.spec_from_file_location("vllm_piton.devices.cpu._native", library)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])


def _without_modes(function, types, args, kwargs):
    with torch._C.DisableTorchFunction():
        return function(*args, **kwargs)


# The Arm lane's torch is older. The self-test needs this only to see an NPU's operators.
vars(torch.overrides).setdefault("redispatch_function", _without_modes)

from vllm_piton.devices.cpu import device, memory  # noqa: E402

assert Path(device._native.__file__).samefile(library)
# A sanitizer guards the ends of what malloc returns, not of what is cut from a mapping.
memory.WeightMemory.empty = lambda _, shape, dtype: torch.empty(shape, dtype=dtype)
sys.exit(pytest.main(["--quiet", "--capture=sys", "tests/devices/cpu", *sys.argv[2:]]))
