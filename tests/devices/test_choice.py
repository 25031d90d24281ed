"""Device selection from PITON_DEVICE and the host's hardware, and the errors of opening one."""

import pytest

from vllm_piton.devices import choose_device, open_device
from vllm_piton.devices.cpu import _native
from vllm_piton.devices.host import Host
from vllm_piton.errors import StartupError
from vllm_piton.settings import Settings


@pytest.mark.parametrize(
    ("variable", "files", "gpu", "expected"),
    [
        ("", [], False, "cpu"),
        ("", [], True, "off"),
        ("", ["davinci3"], True, "ascend"),
        ("", ["davinci_manager"], False, "cpu"),
        (" CPU", ["davinci0"], True, "cpu"),
        ("off", ["davinci0"], False, "off"),
        ("ascend", [], False, "ascend"),
    ],
)
def test_the_device_follows_the_variable_and_then_the_hardware(
    monkeypatch, tmp_path, variable, files, gpu, expected
):
    monkeypatch.setenv("PITON_DEVICE", variable)
    for name in files:
        (tmp_path / name).touch()
    assert choose_device(lambda: gpu, tmp_path) == expected


def test_visible_npus_without_a_device_file_do_not_lead_to_the_cpu(monkeypatch, tmp_path):
    monkeypatch.delenv("PITON_DEVICE")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2")
    assert choose_device(lambda: False, tmp_path) == "ascend"


def test_the_cpu_says_when_it_serves_beside_npus_that_it_cannot_open(monkeypatch):
    monkeypatch.setattr(Host, "npu_ids", lambda host: [0xD802])
    assert not any("Ascend" in line for line in open_device("cpu", Settings()).advice())
    monkeypatch.delenv("PITON_DEVICE")
    assert any("has Ascend NPUs" in line for line in open_device("cpu", Settings()).advice())


@pytest.mark.parametrize(
    ("name", "message"),
    [("ascend", r"torch-npu is not installed.*\[ascend\]"), ("npu", "one of: cpu, ascend, off")],
)
def test_a_device_that_cannot_open_says_why(name, message):
    with pytest.raises(StartupError, match=message):
        open_device(name, Settings())


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(_native, "instruction_sets", lambda: ["avx2", "portable"])
    with pytest.raises(StartupError, match="one of: avx2, portable"):
        open_device("cpu", Settings(cpu_instruction_set="avx512"))
