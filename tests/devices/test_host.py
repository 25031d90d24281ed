"""Thread counts and memory limits from cgroups, ulimits and NUMA, on a fake /proc and /sys."""

import os
from unittest import mock

import pytest

from vllm_piton.devices.cpu import binding
from vllm_piton.devices.cpu.rank_resources import RankResources
from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import LocalPlacement
from vllm_piton.kv_cache.budget import MemoryInfo
from vllm_piton.settings import Settings

GIB = 2**30
V1 = "4:memory:/pod/app\n1:cpu,cpuacct:/pod/app\n0::/"
V2 = "0::/pod/app"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Build a fake host with 64 GiB, on which this process may use 8 CPUs."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))

    def build(groups, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {
            "proc/self/cgroup": groups,
            "proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable: {40 * 2**20} kB",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return Host(tmp_path)

    return build


@pytest.mark.parametrize(
    ("groups", "files", "threads"),
    [
        (V2, {}, 8),
        (V2, {"pod/app/cpu.max": "max 100000"}, 8),
        (V2, {"pod/app/cpu.max": "350000 100000"}, 3),
        (V2, {"pod/app/cpu.max": "600000 100000", "pod/cpu.max": "100000 50000"}, 2),
        (V2, {"cpu.max": "50000 100000"}, 1),
        (V2, {"cpu.max": "9900000 100000"}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
    ],
)
def test_threads_follow_the_tightest_quota(host, groups, files, threads):
    assert host(groups, files).threads() == threads


def test_two_threads_of_one_core_count_once(host, tmp_path):
    for cpu in range(8):
        topology = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 5},{cpu % 5 + 5}\n")
    assert host(V2, {}).threads() == 5


def test_threads_follow_the_real_affinity():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert Host().threads() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("groups", "files", "total", "available"),
    [
        (V2, {"pod/app/memory.max": "max"}, 64, 40),
        (
            V2,
            {
                "pod/memory.max": 8 * GIB,
                "pod/memory.current": 6 * GIB,
                "pod/memory.stat": f"anon {3 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
            },
            8,
            5,
        ),
        (
            V2,
            {"pod/memory.max": 8 * GIB, "pod/memory.high": 4 * GIB, "pod/memory.current": GIB},
            4,
            3,
        ),
        (V2, {"pod/app/memory.max": "max", "pod/app/memory.high": 2 * GIB}, 2, 2),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64, 40),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": 4 * GIB,
                "memory/memory.usage_in_bytes": 3 * GIB,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
            },
            4,
            2,
        ),
    ],
)
def test_memory_is_within_the_containers_limit(host, groups, files, total, available):
    assert host(groups, files).memory() == MemoryInfo(total * GIB, available * GIB)


def limit_process(root, line, size):
    (root / "proc/self/limits").write_text(f"{line}   {size}   unlimited   bytes")
    (root / "proc/self/status").write_text(f"VmSize: {9 << 20} kB\nVmData: {2 << 20} kB")


@pytest.mark.parametrize(
    ("line", "name", "left"),
    [("Max address space", "ulimit -v", 3), ("Max data size", "ulimit -d", 10)],
)
def test_memory_is_within_the_limits_of_the_process(host, tmp_path, line, name, left):
    limited = host(V2, {})
    limit_process(tmp_path, line, 12 * GIB)
    assert (limited.memory().available, limited.memory().limit) == (left * GIB, name)
    # The limit is per process, so each rank gets all of it.
    assert RankResources(limited, LocalPlacement(0, 2)).memory().available == left * GIB
    limit_process(tmp_path, line, "unlimited")
    assert (limited.memory().available, limited.memory().limit) == (40 * GIB, None)


def test_memory_is_within_what_strict_overcommit_allows(host, tmp_path):
    strict = host(V2, {})
    (tmp_path / "proc/sys/vm").mkdir(parents=True)
    (tmp_path / "proc/sys/vm/overcommit_memory").write_text("2\n")
    with (tmp_path / "proc/meminfo").open("a") as file:
        file.write(f"CommitLimit: {32 << 20} kB\nCommitted_AS: {27 << 20} kB")
    assert strict.memory().available == 5 * GIB


@pytest.mark.parametrize(
    ("count", "cpus", "gibibytes"),
    [
        (2, [{0, 2, 4, 6}, {1, 3, 5, 7}], [16, 20]),
        (4, [{0, 4}, {2, 6}, {1, 5}, {3, 7}], [8, 8, 10, 10]),
        (8, [{0, 4}, {0, 4}, {2, 6}, {2, 6}, {1, 5}, {1, 5}, {3, 7}, {3, 7}], [5] * 8),
    ],
)
def test_ranks_share_the_cores_and_the_memory_by_numa_node(host, tmp_path, count, cpus, gibibytes):
    system = tmp_path / "sys/devices/system"
    for cpu in range(8):
        for folder in ("topology", f"node{cpu % 2}"):
            (system / f"cpu/cpu{cpu}" / folder).mkdir(parents=True)
        (system / f"cpu/cpu{cpu}/topology/thread_siblings_list").write_text(
            f"{cpu % 4},{cpu % 4 + 4}"
        )
    for node, size in enumerate((16, 48)):
        (system / f"node/node{node}").mkdir(parents=True)
        (system / f"node/node{node}/meminfo").write_text(f"Node {node} MemTotal: {size << 20} kB")
    shares = [RankResources(host(V2, {}), LocalPlacement(index, count)) for index in range(count)]
    placements, bound = (LocalPlacement(index, count) for index in range(count)), []
    with mock.patch.object(os, "sched_setaffinity", lambda _, cpu_set: bound.append(cpu_set)):
        threads = [
            binding.bind(host(V2, {}), Settings(), placement, share.cores)
            for placement, share in zip(placements, shares, strict=True)
        ]
    assert (bound, threads) == (cpus, [len(cpu_set) // 2 for cpu_set in cpus])
    assert [share.memory().available / GIB for share in shares] == gibibytes

    (tmp_path / "proc/self/status").write_text(f"RssAnon: {1 << 20} kB")
    assert shares[0].memory().available / GIB == gibibytes[0] - 1
