"""Reading safetensors files: values, resident memory, and errors that name the file."""

import re
import resource
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

from vllm_piton.errors import StartupError
from vllm_piton.quant import safetensors_reader
from vllm_piton.quant.safetensors_reader import SafetensorsReader, read_header

MIB = 2**20
both_back_ends = pytest.mark.parametrize("max_mapped", [2**40, 0], ids=["mmap", "pread"])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def save_and_open(tensors, file, max_mapped=2**40):
    save_file(tensors, file)
    reader = SafetensorsReader(max_mapped)
    return reader, reader.add(file)


def resident_bytes(file):
    return sum(x.rss for x in psutil.Process().memory_maps() if Path(x.path) == file)


@both_back_ends
def test_tensors_read_the_same_after_a_release(file, max_mapped):
    tensors = {
        "matrix": torch.randn(3000, 2000).bfloat16(),
        "mask": torch.tensor([True, False, True]),
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 4),
    }
    reader, infos = save_and_open(tensors, file, max_mapped)
    views = {name: reader.view(info) for name, info in infos.items()}
    for name, info in infos.items():
        reader.release(info)
        assert info.nbytes == tensors[name].nbytes
        for tensor in (views[name], reader.view(info), reader.copy(info)):
            torch.testing.assert_close(tensor, tensors[name], rtol=0, atol=0)


def test_released_tensors_do_not_stay_resident(file):
    reader, infos = save_and_open({str(i): torch.ones(MIB // 4) for i in range(64)}, file)
    resident = []
    for info in infos.values():
        assert reader.view(info).all()
        resident.append(resident_bytes(file))
        reader.release(info)
    assert MIB <= max(resident) <= 16 * MIB
    reader.close()
    assert not resident_bytes(file)


def test_a_file_of_many_small_tensors_is_mapped_once(file, monkeypatch):
    reader, infos = save_and_open({str(i): torch.ones(1024) for i in range(4000)}, file)
    opened, open_file = [], safetensors_reader._open
    monkeypatch.setattr(safetensors_reader, "_open", lambda *x: opened.append(x) or open_file(*x))
    for info in infos.values():
        reader.view(info)
        reader.release(info)
    assert len(opened) == 1


@both_back_ends
def test_a_file_that_is_overwritten_during_a_load_is_refused(file, max_mapped):
    reader, infos = save_and_open({"a": torch.ones(4)}, file, max_mapped)
    save_file({"a": torch.ones(2)}, file)
    for late_call in (lambda: reader.view(infos["a"]), reader.close):
        with pytest.raises(StartupError, match=f"{file} changed while it was being loaded"):
            late_call()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is cut short: .* the tensor b ends"),
        (lambda data: data[:-17], "is cut short: .* the tensor a ends"),
        (lambda data: data[:20], "is cut short within its header"),
        (lambda data: b"", "is cut short within its header"),
        (lambda data: data.replace(b"F32", b"X32"), "is damaged"),
        (lambda data: data.replace(b"{", b"?"), "is damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_refused_by_name(file, damage, message):
    save_file({"a": torch.ones(4), "b": torch.ones(4)}, file)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(StartupError, match=f"{re.escape(str(file))} {message}"):
        read_header(file)


def test_a_file_larger_than_the_address_space_names_the_limit(file):
    file.touch()
    with file.open("r+b") as stream:
        stream.truncate(2**32)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, limits[1]))
    try:
        with pytest.raises(StartupError, match=r"takes 4\.00 GiB of address space.* ulimit -v"):
            read_header(file)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
