"""One rank on several NUMA nodes, on hosts that a folder describes."""

import os
import threading
from pathlib import Path

import pytest
import torch

from tests.devices.cpu.test_threads import SPECS
from tests.support.kernels import assert_same_bits, cpu, normal, run_on
from tests.support.matrices import packed
from vllm_piton import ops
from vllm_piton.devices.cpu import _native, numa
from vllm_piton.devices.cpu import device as cpu_device
from vllm_piton.devices.cpu.layouts import advise_layout
from vllm_piton.devices.cpu.numa import Node, NumaLayout, spread_threads
from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.weights import Extent
from vllm_piton.settings import Settings

MIB = 2**20
CPUS = sorted(os.sched_getaffinity(0))
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="each node needs a CPU of its own")


def described(root, cores_by_node, gib=64, quota=None):
    """Return a host whose nodes have these cores, each a list of its logical CPUs."""
    files = {"proc/meminfo": "MemTotal: 67108864 kB\nMemAvailable: 67108864 kB"}
    if quota:
        files |= {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{quota}000 1000"}
    for node, cores in enumerate(cores_by_node):
        size = gib[node] if isinstance(gib, list) else gib
        files[f"sys/devices/system/node/node{node}/meminfo"] = f"MemTotal: {size << 20} kB"
        for core in cores:
            for folder in (f"sys/devices/system/cpu/cpu{x}" for x in core):
                files[f"{folder}/topology/thread_siblings_list"] = ",".join(map(str, core))
                files[f"{folder}/node{node}/cpulist"] = ""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Host(root)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A function from each node's number of cores to a host, numbered as Linux does with SMT."""

    def build(*counts, is_interleaved=False, **options):
        total, firsts = sum(counts), iter(range(sum(counts)))
        cores = [[[x := next(firsts), x + total] for _ in range(count)] for count in counts]
        if is_interleaved:
            cores = [[[x, x + total] for x in range(i, total, 2)] for i in range(2)]
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(2 * total)))
        return described(tmp_path, cores, **options)

    return build


@pytest.mark.parametrize(
    ("counts", "threads", "expected"),
    [
        ((48, 48), 96, [48, 48]),
        ((48, 48), 49, [25, 24]),
        ((24, 24, 24, 23), 95, [24, 24, 24, 23]),
        ((30, 10), 80, [60, 20]),
        ((48, 48), 48, []),
    ],
)
def test_threads_are_spread_by_each_nodes_cores(server, counts, threads, expected):
    nodes = spread_threads(server(*counts).physical_cores(), threads)
    assert [node.num_threads for node in nodes] == expected


def test_a_node_has_its_own_cpus_also_where_sockets_alternate(server):
    nodes = spread_threads(server(2, 2, is_interleaved=True).physical_cores(), 4)
    assert [sorted(node.cpus) for node in nodes] == [[0, 2, 4, 6], [1, 3, 5, 7]]


@pytest.mark.parametrize(
    ("counts", "options", "phrases"),
    [
        ((32,), {}, ["32 threads on one NUMA node"]),
        (
            (48, 48),
            {},
            ["96 threads on 2 NUMA", "parallel-size 2 for many", "parallel-size 2 for long"],
        ),
        ((3, 1), {}, ["4 threads", 'cpu_bind to "0,1,2|3"', "a node's 64.00 GiB", "--tensor"]),
        ((8, 8), {"gib": [64, 0]}, ["16 threads", "no memory"]),
        ((8, 8), {"quota": 12}, ["12 threads on 2 NUMA", "CPU quota"]),
        ((8, 8), {"quota": 6}, ["6 threads, which a cpuset would keep on one node"]),
    ],
)
def test_the_advice_suits_the_topology(server, counts, options, phrases):
    for line, phrase in zip(advise_layout(server(*counts, **options)), phrases, strict=True):
        assert phrase in line


def spans_of(threads, size, num_matrices):
    layout = NumaLayout([Node(count, []) for count in threads])
    return [(i, x.start / MIB, x.stop / MIB) for i, x in layout.spans(size * MIB, num_matrices)]


def test_each_half_of_a_matrix_is_divided_by_the_nodes_threads():
    assert spans_of((3, 1), 8, 1) == [(0, 0, 3), (1, 3, 4), (0, 4, 7), (1, 7, 8)]


def test_large_experts_are_each_divided_and_small_ones_are_not():
    assert spans_of((1, 1), 32, 2) == [(i % 2, 4 * i, 4 * i + 4) for i in range(8)]
    assert spans_of((1, 1), 32, 8) == [(0, 0, 16), (1, 16, 32)]


def test_nodes_must_have_all_the_threads():
    with pytest.raises(ValueError, match="all the threads"):
        _native.Runtime(cpu().instruction_set, 3, [_native.Node(2, [])])


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    """A function that claims a device on a host with two nodes, which have a real CPU each."""
    host = described(tmp_path, [[[x] for x in CPUS[:1]], [[x] for x in CPUS[1:]]])
    monkeypatch.setattr(cpu_device, "Host", lambda: host)

    def claim(**settings):
        device = cpu_device.CpuDevice(Settings(cpu_threads=2 * len(CPUS), **settings))
        device.claim()
        return device

    return claim


@pytest.fixture
def first_writes(monkeypatch):
    """The addresses that placing has written to, with the CPUs of the thread that did it."""
    writes, write = [], numa._write_to_pages

    def noting(memory, span):
        assert threading.current_thread() is not threading.main_thread()
        writes.append((memory.data_ptr() + span.start, len(span), sorted(os.sched_getaffinity(0))))
        write(memory, span)

    monkeypatch.setattr(numa, "_write_to_pages", noting)
    return writes


def cpus_by_run(writes, tensor):
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    runs = sorted(x for x in writes if start <= x[0] < end)
    assert sum(size for _, size, _ in runs) == tensor.nbytes
    return [cpus for *_, cpus in runs]


def threads_started_by(start):
    before = set(Path("/proc/self/task").iterdir())
    start()
    return sorted(int(x.name) for x in set(Path("/proc/self/task").iterdir()) - before)


@needs_two_cpus
def test_the_pools_threads_are_pinned_to_their_nodes_and_the_caller_is_not(two_nodes):
    device = two_nodes()
    masks = [sorted(os.sched_getaffinity(x)) for x in threads_started_by(lambda: device.runtime)]
    assert sorted(masks) == [CPUS[:1]] + [CPUS[1:]] * (2 * len(CPUS) - 2)
    assert sorted(os.sched_getaffinity(0)) == CPUS
    assert f"by NUMA node: 2 + {2 * len(CPUS) - 2}" in device.describe()["threads"]


@needs_two_cpus
def test_nobind_pins_no_thread(two_nodes):
    device = two_nodes(cpu_bind="nobind")
    masks = {frozenset(os.sched_getaffinity(x)) for x in threads_started_by(lambda: device.runtime)}
    assert masks == {frozenset(CPUS)}


@needs_two_cpus
@pytest.mark.parametrize("format", ["bfloat16", "int8", "blocks"])
def test_each_node_first_writes_its_share_of_a_weight_also_after_a_sleep(
    two_nodes, first_writes, format, tmp_path
):
    device, generator, (n, k) = two_nodes(), torch.Generator(), (2048, 2048)
    x = normal(generator, 3, k, dtype=torch.bfloat16)
    matrix = (
        SPECS[format].matrix(generator, n, k)
        if format in SPECS
        else normal(generator, n, k, dtype=x.dtype)
    )
    expected = run_on(cpu(), ops.linear, x, packed(cpu(), matrix), None, n, x.dtype)
    weight = packed(device, matrix)
    for _ in "loaded", "woken":
        assert cpus_by_run(first_writes, weight.data) == [CPUS[:1], CPUS[1:]] * 2
        assert_same_bits(run_on(device, ops.linear, x, weight, None, n, x.dtype), expected)
        first_writes.clear()
        device.memory.release(weight.tensors(), tmp_path)()


@needs_two_cpus
def test_cached_weights_are_read_onto_their_nodes_and_not_mapped(two_nodes, first_writes, tmp_path):
    (path := tmp_path / "entry").write_bytes(content := os.urandom(5 * MIB))
    files = two_nodes().weights.files
    with path.open("rb") as file:
        assert files.map(file, "") is None
        read = files.read(file, [Extent(MIB, 5 * MIB, 4, 100)])
        assert cpus_by_run(first_writes, read[MIB:]) == [CPUS[:1], CPUS[1:]] * 2
        assert read.numpy().tobytes() == content
        damaged = [Extent(-9, 2**70, -1, -5), Extent(0, 4 * MIB, 2**70, 0)]
        assert files.read(file, damaged).numpy().tobytes() == content
