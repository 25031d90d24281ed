"""The KV cache takes memory as it is written, and the host's servers know of what it may take."""

import gc
import os
import secrets

import psutil
import pytest
import torch

from vllm_piton.devices.cpu.device_memory import CpuMemory
from vllm_piton.devices.cpu.weight_files import CpuWeightFiles
from vllm_piton.devices.host import Host
from vllm_piton.kv_cache.budget import MemoryInfo

MIB, GIB = 2**20, 2**30


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def memory_in(cgroup):
    """Return a device's memory, in a cgroup with a limit, which other tests' engines are not in."""

    class Contained(Host):
        def cgroup(self):
            return cgroup

        def memory(self):
            return MemoryInfo(8 * GIB, 4 * GIB, limit="the container's memory.max")

    return CpuMemory(Contained(), None, 1)


def test_the_kv_cache_takes_memory_only_where_it_is_written_also_after_a_sleep():
    memory, before = CpuMemory(Host(), None, 1), resident()
    cache = memory.reserve(GIB)[100:-100]
    assert resident() - before < 16 * MIB
    cache[: 64 * MIB], cache[-1] = 1, 1
    assert 56 * MIB < resident() - before < 80 * MIB
    memory.release([cache], None)()
    assert resident() - before < 16 * MIB
    assert not cache[: 64 * MIB].any() and not cache[-1]


def test_a_kv_cache_is_reserved_for_other_servers_until_it_is_freed():
    cgroup = secrets.token_hex()
    first, second, elsewhere = map(memory_in, (cgroup, cgroup, "another"))
    cache = first.reserve(GIB)
    assert [x.info().reserved for x in (first, second, elsewhere)] == [0, GIB, 0]
    # Without a limit of its own, a server competes with the whole host.
    assert CpuMemory(Host(), None, 1).info().reserved >= GIB or Host().memory().limit
    del cache
    assert second.info().reserved == 0


def test_mapped_weights_count_as_used_and_once_for_all_that_share_them(tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(MIB))
    *sharing, other = map(memory_in, [secrets.token_hex()] * 3)
    with path.open("rb") as file:
        mapped = [CpuWeightFiles(x, "", True).map(file, str(path)) for x in sharing]
    assert [(x.info().available, x.info().reserved) for x in sharing] == [(4 * GIB - MIB, 0)] * 2
    assert (other.info().available, other.info().reserved) == (4 * GIB, MIB)
    mapped.clear()
    assert (sharing[0].info().available, other.info().reserved) == (4 * GIB, 0)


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
