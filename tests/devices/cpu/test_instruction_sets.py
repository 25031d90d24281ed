"""The choice of an instruction set: in a build that holds only some, and after its self-check."""

import pytest

from vllm_piton.devices.cpu import _native, self_check
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.devices.cpu.kernels import eager_kernels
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


CHECKED = [x for x in _native.instruction_sets() if x in self_check.PLAIN_SETS]


@pytest.mark.parametrize("name", CHECKED)
def test_a_checked_set_agrees_with_its_plain_one_and_is_kept(name):
    device = CpuDevice(Settings(cpu_instruction_set=name))
    device.claim()
    assert device.instruction_set == name
    assert not any("differs" in line for line in device.advice())


@pytest.mark.parametrize(
    ("kernel", "named"), [("linear", "bfloat16 GEMM"), ("dense_attention", "attention")]
)
def test_a_mismatch_falls_back_to_the_plain_set_with_a_warning(monkeypatch, kernel, named):
    best, plain = (_native.instruction_sets()[i] for i in (0, -1))
    monkeypatch.setattr(self_check, "PLAIN_SETS", {best: plain})
    runtimes = []

    def with_a_fault(runtime):
        kernels = eager_kernels(runtime)

        def faulty(*args):
            result = kernels[kernel](*args)
            (args[0] if result is None else result)[-1, -1] += 1
            return result

        runtimes.append(runtime)
        return kernels | {kernel: faulty} if len(runtimes) == 1 else kernels

    monkeypatch.setattr(self_check, "eager_kernels", with_a_fault)
    device = CpuDevice(Settings())
    device.claim()
    assert device.describe()["instruction set"] == plain
    (warning,) = (line for line in device.advice() if best in line)
    assert f"{best} {named} differs from the plain one, so Piton uses {plain}" in warning
