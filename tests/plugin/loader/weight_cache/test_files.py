"""The cache's entries and its folder: damage, kills, limits and the checkpoint's digests."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from vllm_piton.ops.weight import PackedPart, PackedWeight, flatten_weight
from vllm_piton.plugin.loader.weight_cache import digests, entry
from vllm_piton.plugin.loader.weight_cache.entry import DamagedEntryError, EntryWriter
from vllm_piton.plugin.loader.weight_cache.folder import CacheFolder, NotCachedError
from vllm_piton.plugin.loader.weight_cache.listing import list_entries

A, B, C, D = (letter * 32 for letter in "abcd")


@dataclass(frozen=True, eq=False)
class CachedInTest(PackedWeight):
    scales: torch.Tensor | None
    zeros: torch.Tensor | None
    group_size: int


@pytest.fixture
def folder(tmp_path):
    return CacheFolder(tmp_path / "cache")


def contents(size=77):
    data, scales = torch.arange(size).to(torch.uint8), torch.rand(5, 3).bfloat16().T
    return [
        [
            PackedPart(CachedInTest("int4", data, None, scales, 32), 40),
            PackedPart(CachedInTest("int8", torch.empty(0, 4), torch.tensor(2.5), None, 1), 7),
        ],
        [PackedPart(PackedWeight("table", torch.rand(3, 9)), 3)],
    ]


def add(folder, key, weights, model="model"):
    writer = EntryWriter(key, model, "float32", weights)
    folder.add(key, writer.size, 2**30, writer.write)
    assert folder.entry_path(key).stat().st_size == writer.size
    return torch.frombuffer(bytearray(folder.entry_path(key).read_bytes()), dtype=torch.uint8)


def read(content, key):
    entry.verify_checksum(content, 1)
    return entry.view_contents(content, key)


def plain(weights):
    flat = ((*flatten_weight(x.weight), x.out_features) for parts in weights for x in parts)
    return [
        (tag, [None if x is None else (x.dtype, x.shape, x.tolist()) for x in tensors], *rest)
        for tag, tensors, *rest in flat
    ]


def fill(folder, key, size, max_bytes=300):
    folder.add(key, size, max_bytes, lambda file: file.write(bytes(size)))


def keys(folder):
    return {x.path.stem for x in folder.entries()}


def test_an_entry_gives_back_its_weights_aligned_and_only_to_its_owner(folder, monkeypatch):
    # Tensors cross chunks, and the last chunk is full.
    monkeypatch.setattr(entry, "_CHUNK_BYTES", 64)
    content = add(folder, A, weights := contents(1000))
    stored = read(content, A)
    assert plain(stored) == plain(weights)
    tensors = [x for parts in stored for part in parts for x in part.weight.tensors() if x.numel()]
    assert {(x.data_ptr() - content.data_ptr()) % 64 for x in tensors} == {0}
    modes = [stat.S_IMODE(x.stat().st_mode) for x in (folder.path, folder.entry_path(A))]
    assert modes == [0o700, 0o600]


def test_a_flipped_bit_a_cut_or_another_name_is_found(folder):
    content = add(folder, A, contents())
    for index in (*range(0, len(content), 37), len(content) - 1):
        damaged = content.clone()
        damaged[index] ^= 4
        for each in damaged, content[: index or 1]:
            with pytest.raises(DamagedEntryError, match="checksum"):
                read(each, A)
    with pytest.raises(DamagedEntryError, match="another name"):
        read(content, B)


def test_an_entry_of_another_version_is_not_read_but_is_listed(folder, monkeypatch):
    content = add(folder, A, contents())
    monkeypatch.setattr(entry, "VERSION", entry.VERSION + 1)
    with pytest.raises(DamagedEntryError, match="version"):
        read(content, A)
    assert "Not usable" in list_entries(folder)[0].description


def test_a_listing_escapes_control_characters_and_is_no_use_of_an_entry(folder):
    add(folder, A, contents(), model="a\x1b[2J\nb")
    before = folder.entries()
    assert list_entries(folder)[0].description == r"'a\x1b[2J\nb (float32)'"
    assert folder.entries() == before


def test_a_killed_writer_leaves_no_entry_and_the_next_removes_its_file(folder):
    script = f"""
import os, pathlib, sys
from {CacheFolder.__module__} import CacheFolder
def write(file):
    file.write(bytes(100_000))
    os.kill(os.getpid(), 9)
CacheFolder(pathlib.Path(sys.argv[1])).add("{A}", 200_000, 2**30, write)
"""
    assert subprocess.run([sys.executable, "-c", script, folder.path]).returncode == -signal.SIGKILL
    assert list(folder.path.glob("*.partial")) and not folder.entries()
    fill(folder, B, 10)
    assert not list(folder.path.glob("*.partial"))


def test_the_least_recently_used_entries_go_first_and_never_one_in_use(folder):
    for key in A, B, C:
        fill(folder, key, 100)
    folder.open(A).close()
    fill(folder, D, 100)
    assert keys(folder) == {A, C, D}
    with folder.open(C):
        folder.open(A).close()
        with pytest.raises(NotCachedError, match="weight_cache_gib"):
            fill(folder, B, 201)
        assert keys(folder) == {A, C, D}
        fill(folder, B, 200)
        assert keys(folder) == {B, C}


def test_a_disk_that_is_full_or_fills_up_keeps_nothing(folder):
    def run_out(file):
        file.write(bytes(100_000))
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        folder.add(A, 10, 2**30, run_out)
    with pytest.raises(NotCachedError, match="free on its disk"):
        folder.add(A, shutil.disk_usage(folder.path).free * 2 // 3, 2**60, run_out)
    assert not list(folder.path.glob(f"{A}*"))


def test_the_default_folder_is_not_filled_on_tmpfs():
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as path,
        pytest.raises(NotCachedError, match="tmpfs"),
    ):
        fill(CacheFolder(Path(path), needs_disk=True), A, 10)


def test_code_that_was_replaced_after_its_import_names_no_entry(tmp_path):
    (library := tmp_path / "kernels.so").write_bytes(b"newer")
    with pytest.raises(NotCachedError, match="changed since"):
        digests.code_digest(library)


def test_clearing_leaves_the_users_own_files(folder):
    fill(folder, A, 10)
    folder.write_digest(B, b"digest")
    for name in (own := {"notes.txt", "my.weights", "upload.partial"}):
        (folder.path / name).touch()
    folder.clear()
    assert {x.name for x in folder.path.iterdir()} - {"piton.lock"} == own


def test_a_digest_follows_the_content_and_is_remembered_once_the_file_has_settled(
    folder, tmp_path, monkeypatch
):
    def digest_of(path):
        return digests.file_digests([path], folder, 1)[0]

    (path := tmp_path / "model.safetensors").write_bytes(bytes(2**20))
    first = digest_of(path)
    assert not list(folder.path.glob("*.digest"))
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", -1)
    assert digest_of(path) == first
    (record,) = folder.path.glob("*.digest")
    with monkeypatch.context() as unread:
        unread.delattr(digests.hashlib, "file_digest")
        assert digest_of(path) == first
    for damage in b"", bytes(32):
        record.write_bytes(damage)
        assert digest_of(path) == first
    assert digest_of(shutil.copy(path, tmp_path / "copy")) == first

    # A change between the samples, which keeps the size and the modification time.
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        time.sleep(0.01)
        path.write_bytes(bytes(5000) + b"1" + bytes(2**20 - 5001))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digest_of(path) != first
