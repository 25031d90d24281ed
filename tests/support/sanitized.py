"""Runs the kernel tests on the extension in a given folder, as `make sanitize` builds it."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

(library,) = Path(sys.argv[1]).glob("_native.*.so")
spec = importlib.util.spec_from_file_location("vllm_piton.devices.cpu._native", library)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])

from vllm_piton.devices.cpu import device, memory  # noqa: E402

assert Path(device._native.__file__).samefile(library)
# The sanitizer guards the ends of what malloc returns, not of what is cut from a mapping.
memory.WeightMemory.empty = lambda _, shape, dtype: torch.empty(shape, dtype=dtype)
sys.exit(pytest.main(["--quiet", "--capture=sys", "tests/devices/cpu"]))
