"""The KV cache takes memory as it is written, and the host's servers know of what it may take."""

import gc
import os
import secrets
import time
from pathlib import Path

import psutil
import pytest
import torch

from vllm_piton.devices.cpu import device_memory, kv_reservation
from vllm_piton.devices.cpu.device_memory import CpuMemory
from vllm_piton.devices.cpu.weight_files import CpuWeightFiles
from vllm_piton.devices.host import Host
from vllm_piton.kv_cache.budget import MemoryInfo

PAGE, MIB, GIB = 4096, 2**20, 2**30


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def host_in(cgroup, root):
    """Return a host whose cgroup has 4 GiB, with this machine's sockets and ample memory."""
    files = {
        "proc/meminfo": f"MemTotal: {2**40} kB\nMemAvailable: {2**40} kB",
        "proc/self/cgroup": f"0::/{cgroup}",
        "sys/fs/cgroup/memory.max": str(4 * GIB),
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "proc/net").symlink_to("/proc/self/net")
    return Host(root)


def test_the_kv_cache_takes_memory_only_where_it_is_written_also_after_a_sleep():
    memory, before = CpuMemory(Host(), None, 1), resident()
    cache = memory.reserve(GIB)[100:-100]
    assert resident() - before < 16 * MIB
    cache[: 64 * MIB], cache[-1] = 1, 1
    assert 56 * MIB < resident() - before < 80 * MIB
    memory.release([cache], None)()
    assert resident() - before < 16 * MIB
    assert not cache[: 64 * MIB].any() and not cache[-1]


def test_the_unwritten_part_of_a_kv_cache_is_not_available_while_its_engine_is_awake(
    tmp_path, monkeypatch
):
    def reserved(host):
        return host.memory().total - host.memory().available

    monkeypatch.setattr(kv_reservation, "_REFRESH_SECONDS", 0.01)
    host, elsewhere = (host_in(secrets.token_hex(), tmp_path / x) for x in "ab")
    cache = (memory := CpuMemory(host, None, 1)).reserve(256 * MIB)
    assert (reserved(host), reserved(elsewhere)) == (256 * MIB, 0)
    # Without a limit of its own, a server competes with the whole host.
    (elsewhere.root / "sys/fs/cgroup/memory.max").unlink()
    assert reserved(elsewhere) >= 256 * MIB

    cache[: 64 * MIB] = 1
    while reserved(host) > 192 * MIB:
        time.sleep(0.01)
    assert reserved(host) == 192 * MIB
    restore = memory.release([cache], None)
    assert reserved(host) == 0
    restore()
    assert reserved(host) == 256 * MIB
    del cache, restore
    assert reserved(host) == 0


@pytest.mark.parametrize("may_lock", [False, True])
def test_mapped_weights_count_as_used_and_once_for_all_that_share_them(
    may_lock, tmp_path, monkeypatch
):
    if not may_lock:
        monkeypatch.setattr(device_memory, "lock_pages", lambda _: False)
    # Linux itself counts locked pages as used.
    available = 4 * GIB if may_lock else 4 * GIB - PAGE
    (path := tmp_path / "weights").write_bytes(bytes(PAGE))
    host = host_in(secrets.token_hex(), tmp_path)
    devices = [CpuWeightFiles(CpuMemory(host, None, 1), "", True) for _ in range(2)]
    with path.open("rb") as file:
        mapped = [device.map(file, str(path)) for device in devices]
    for _ in devices:
        assert host.memory() == MemoryInfo(4 * GIB, available, shared_weights=PAGE)
        mapped.pop()
    assert host.memory() == MemoryInfo(4 * GIB, 4 * GIB)


def test_a_file_that_cannot_be_mapped_is_left_to_be_read():
    with Path("/sys/devices/system/cpu/online").open("rb") as file:
        assert CpuWeightFiles(CpuMemory(Host(), None, 1), "", True).map(file, "") is None


@pytest.mark.parametrize("always_share", [False, True])
def test_a_file_that_gets_no_huge_pages_is_shared_only_on_request(
    always_share, tmp_path, monkeypatch
):
    monkeypatch.setattr(Host, "has_huge_pages", lambda _: True)
    monkeypatch.setattr(Host, "huge_file_bytes", lambda *_: 0)
    (path := tmp_path / "weights").write_bytes(content := os.urandom(5 * MIB))
    files = CpuWeightFiles(CpuMemory(Host(), None, 1), "", always_share)
    with path.open("rb") as file:
        mapped = files.map(file, str(path))
        assert (mapped is not None) == always_share
        assert (mapped if always_share else files.read(file)).numpy().tobytes() == content


def test_a_file_that_was_read_into_small_pages_is_shared_as_if_it_had_not(tmp_path):
    files, shared = CpuWeightFiles(CpuMemory(Host(), None, 1), "", False), []
    for name in "on the disk only", "read by a backup":
        with (tmp_path / name).open("w+b", buffering=0) as file:
            file.write(bytes(8 * MIB))
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            for offset in range(0, 8 * MIB, 4096) if "backup" in name else ():
                os.pread(file.fileno(), 4096, offset)
            shared.append(isinstance(files.map(file, name), torch.Tensor))
    assert shared[0] == shared[1]
