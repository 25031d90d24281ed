"""The committed _native.pyi is current, and the native methods have the operators' signatures."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_piton import ops
from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.kernels import COLLECTIVE_LAUNCHES, LAUNCHES

ROOT = Path(__file__).parents[2]
STUB = ROOT / "src/vllm_piton/devices/cpu/_native.pyi"


def test_the_committed_stub_is_what_stubgen_generates(tmp_path):
    generated, patterns = tmp_path / "_native.pyi", ROOT / "csrc/bindings/stub_patterns.txt"
    options = "-q", "-m", "_native", "-i", Path(_native.__file__).parent, "-p", patterns
    subprocess.run(
        [sys.executable, "-m", "nanobind.stubgen", *options, "-o", generated], check=True
    )
    assert STUB.read_text() == generated.read_text(), "run `make setup`, and commit _native.pyi"


@pytest.mark.parametrize("operator", [*LAUNCHES, *COLLECTIVE_LAUNCHES], ids=lambda op: op.name)
def test_a_native_method_ends_with_its_operators_parameters(operator):
    (method,) = (
        node
        for node in ast.walk(ast.parse(STUB.read_text()))
        if isinstance(node, ast.FunctionDef) and node.name == operator.name
    )
    num_leading = 1 + (operator in ops.COLLECTIVES) + len(operator.overload._schema.returns)
    names = [argument.arg for argument in method.args.args[num_leading:]]
    assert names == list(inspect.signature(operator.reference).parameters)
