"""A build that holds only some instruction sets says so, and names the rebuild."""

import pytest

from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.errors import StartupError
from vllm_piton.settings import Settings


def pretend(monkeypatch, built, on_cpu):
    monkeypatch.setattr(_native, "built_instruction_sets", lambda: built)
    monkeypatch.setattr(_native, "cpu_instruction_sets", lambda: on_cpu)
    monkeypatch.setattr(_native, "instruction_sets", lambda: [x for x in built if x in on_cpu])


def test_the_usable_sets_are_those_both_built_and_on_this_cpu():
    built = _native.built_instruction_sets()
    assert _native.instruction_sets() == [x for x in _native.cpu_instruction_sets() if x in built]


def test_a_native_build_on_an_older_cpu_is_refused(monkeypatch):
    pretend(monkeypatch, built=["avx512"], on_cpu=["avx2", "portable"])
    with pytest.raises(StartupError, match=r"built only for avx512.*PITON_INSTRUCTION_SETS"):
        CpuDevice(Settings())


def test_a_set_that_was_not_built_is_refused(monkeypatch):
    pretend(monkeypatch, built=["avx2"], on_cpu=["avx2", "portable"])
    with pytest.raises(StartupError, match=r"not built for.*one of: avx2.*PITON_INSTRUCTION_SETS"):
        CpuDevice(Settings(cpu_instruction_set="portable"))
