"""What Piton relies on in torch-npu's private names, on the real wheel."""

import os
import subprocess
import sys

import pytest

from tests.support.null_cann import build

pytestmark = pytest.mark.null_cann
PROGRAM = """
import torch, torch_npu
tensor = torch.empty(64, 1024, device="npu")[:, ::2]
weak = torch_npu._C._weak_ref_tensor(tensor)
assert (weak.data_ptr(), weak.shape, weak.stride()) == (tensor.data_ptr(), (64, 512), (1024, 2))
assert torch_npu.npu.memory_allocated()
del tensor
assert not torch_npu.npu.memory_allocated()
"""


def test_a_weak_reference_has_the_address_and_does_not_hold_the_memory():
    variables = os.environ | build.environment("A2")
    ran = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=variables, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
