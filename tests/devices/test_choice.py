import pytest

from vllm_piton.devices import choose_device, open_device
from vllm_piton.devices.cpu import _native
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
def test_the_choice(monkeypatch, tmp_path, variable, files, gpu, expected):
    monkeypatch.setenv("PITON_DEVICE", variable)
    for name in files:
        (tmp_path / name).touch()
    assert choose_device(lambda: gpu, tmp_path) == expected


@pytest.mark.parametrize(
    ("name", "message"), [("ascend", "not built yet"), ("npu", "one of: cpu, ascend, off")]
)
def test_a_device_that_cannot_open_says_why(name, message):
    with pytest.raises(StartupError, match=message):
        open_device(name, Settings())


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(_native, "instruction_sets", lambda: ["avx2", "portable"])
    with pytest.raises(StartupError, match="one of: avx2, portable"):
        open_device("cpu", Settings(cpu_instruction_set="avx512"))
