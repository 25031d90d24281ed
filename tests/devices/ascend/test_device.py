"""The Ascend device: initialization, memory, KV cache allocation and CPU binding."""

import os
import re
from pathlib import Path

import pytest
import torch

from tests.support.ascend.state import SOC_VERSIONS, npu_state
from tests.support.ascend.wheel import CANN
from tests.support.npu import fresh_npu, npu  # noqa: F401
from vllm_piton.devices import open_device
from vllm_piton.devices.ascend import affinity, chips
from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.device import LocalPlacement
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import MemoryDemand, kv_cache_bytes
from vllm_piton.kv_cache.spec import KVBlockShape, LayerRegion
from vllm_piton.settings import Settings

pytestmark = pytest.mark.ascend
ROOT = Path(__file__).parents[3]
BLOCK_SHAPE = KVBlockShape(128, 2, 128, 128, torch.float16)
# The last two NPUs share a NUMA node, and the driver's order differs from the PCI order.
NPUS = {"0000:C1:00.0": "0-7", "0000:01:00.0": "8-15,40-47", "0000:02:00.0": "8-15,40-47"}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Fake the sysfs and `npu-smi` of a host with three NPUs."""
    for address, cpus in NPUS.items():
        folder = tmp_path / "sys/bus/pci/devices" / address.lower()
        folder.mkdir(parents=True)
        files = {"vendor": "0x19e5", "device": "0xd500", "class": "0x120000", "local_cpulist": cpus}
        for name, text in files.items():
            (folder / name).write_text(f"{text}\n")
    rows = "".join(f"echo '| 0   | {address}  | 0   0 / 0   3161 / 65536 |'\n" for address in NPUS)
    (tmp_path / "npu-smi").write_text(f"#!/bin/sh\necho '| Chip | Bus-Id | AICore(%) |'\n{rows}")
    (tmp_path / "npu-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("vllm_piton.devices.ascend.device.Host", lambda: Host(tmp_path))
    return Host(tmp_path)


@pytest.mark.parametrize("chip", SOC_VERSIONS)
def test_the_chip_is_identified_by_its_soc_version(chip):
    assert npu(chip).describe()["device"].startswith(f"Ascend {chip}")


def test_only_chips_py_names_a_chip():
    for file in (ROOT / "src").rglob("*.py"):
        if file.name != "chips.py":
            assert not re.search(r"\b(310P|A2|A3|A5)\b|chip\.name ==", file.read_text()), file


def test_the_docs_match_the_chip_table():
    page = (ROOT / "docs/guides/ascend.md").read_text()
    for chip in chips.CHIPS:
        types = ", ".join(str(dtype).removeprefix("torch.") for dtype in chip.dtypes)
        sizes = ", ".join(map(str, chip.block_sizes))
        format = {2: "ND", 29: "NZ"}[chip.cache_format]
        cells = chip.name, types, sizes, format, f"`{chip.attention}`"
        assert f"| {' | '.join(cells)} |" in page


def test_no_npu_is_initialized_before_it_is_claimed(monkeypatch, server):
    monkeypatch.setattr(npu_state, "opened", None)
    device = open_device("ascend", Settings(enable_cpu_binding=False))
    assert (device.dtypes, device.graph_sizes(4), npu_state.opened) == (
        [torch.float16],
        [1, 2, 4],
        None,
    )

    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "5,6")
    with pytest.raises(StartupError, match=r"needs NPU 2, but 2 are visible, with ASCEND_RT.* 5,6"):
        device.claim(LocalPlacement(local_rank=2))
    with pytest.raises(StartupError, match="given NPU 4, which ASCEND_RT_VISIBLE_DEVICES hides"):
        device.claim(LocalPlacement(npu_id=4))
    for placement in (LocalPlacement(local_rank=1), LocalPlacement(npu_id=6)):
        npu_state.opened = None
        device.claim(placement)
        assert npu_state.opened == 1


def test_an_unknown_chip_is_refused():
    npu_state.soc_version = 104
    with pytest.raises(StartupError, match=r"SoC version is 104\. It knows A2, A3, A5, 310P"):
        open_device("ascend", Settings()).claim()


def test_a_driver_mismatch_is_reported(monkeypatch):
    def set_device(device):
        raise RuntimeError("NPU function error: aclInit, error code is 507008")

    monkeypatch.setattr(torch.npu, "set_device", set_device)
    with pytest.raises(StartupError, match=r"driver and firmware do not match CANN.*507008"):
        npu()


def test_a_torch_npu_version_mismatch_is_reported(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.0+cpu")
    with pytest.raises(StartupError, match=r"torch-npu 2\.14\.0 does not match torch 2\.9\.0"):
        npu()


def test_batch_invariance_is_refused():
    with pytest.raises(StartupError, match="Unset VLLM_BATCH_INVARIANT"):
        open_device("ascend", Settings(), batch_invariant=True)


@pytest.mark.parametrize(
    ("visible", "index", "allowed", "expected"),
    [
        ("", 0, range(64), range(8)),
        ("", 1, range(64), range(8, 16)),
        ("2,0", 0, range(64), range(40, 48)),
        # Too few to split.
        ("", 2, range(12, 16), range(12, 16)),
        ("", 0, range(20, 30), []),
        ("7", 0, range(64), []),
    ],
)
def test_npus_split_the_cpus_of_their_numa_node(
    monkeypatch, server, visible, index, allowed, expected
):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    assert affinity.cpus_for(index, server, set(allowed)) == list(expected)


def test_claiming_binds_the_process(server):
    before = os.sched_getaffinity(0)
    (server.root / "sys/bus/pci/devices/0000:c1:00.0/local_cpulist").write_text(str(max(before)))
    try:
        assert not npu(enable_cpu_binding=True).advice()
        assert os.sched_getaffinity(0) == {max(before)}
    finally:
        affinity.bind_process(before)


def test_a_worker_that_cannot_be_bound_says_so():
    assert "not bound to the cores" in npu(enable_cpu_binding=True).advice()[0]


def test_a_task_queue_mode_that_prevents_acl_graphs_is_reported(monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    assert npu().advice() == ["TASK_QUEUE_ENABLE=2 rules out NPU graphs. Unset it."]


def test_another_hccl_is_refused_once_torch_has_loaded_its_own(monkeypatch):
    monkeypatch.setenv("HCCL_SO_PATH", str(CANN / "libhccl.so"))
    with pytest.raises(StartupError, match="Set TORCH_DEVICE_BACKEND_AUTOLOAD=0"):
        npu()


def test_the_kv_cache_takes_most_of_the_npu_memory(server):
    device = npu("310P")
    memory = device.memory.info()
    assert (memory.total, memory.available) == (
        npu_state.memory,
        npu_state.memory - npu_state.allocated,
    )
    assert (
        kv_cache_bytes(memory, MemoryDemand(0, 1 << 30, 1))
        == memory.available - (1 << 30) - npu_state.memory // 10
    )


def test_a_310p_that_is_no_pci_device_shares_host_memory():
    shared, dedicated = npu("310P").memory.info(), npu("A2").memory.info()
    assert (shared.total, shared.dedicated) == (Host().memory().total, False)
    assert (dedicated.total, dedicated.dedicated) == (npu_state.memory, True)


def test_the_largest_step_is_measured_at_its_full_size():
    def run(num_tokens):
        return torch.zeros(num_tokens, num_tokens, device="npu").sum()

    assert 4_000_000 <= npu().memory.measure_peak_bytes(run, 1000) < 4_001_000
    with pytest.raises(StartupError, match="Lower --max-num-batched-tokens"):
        npu_state.memory = npu_state.allocated + 1_000_000 + (4 << 20)
        npu().memory.measure_peak_bytes(run, 2000)


@pytest.mark.parametrize(("chip", "scaled_by"), [("A2", None), ("A2", "token"), ("310P", None)])
def test_kv_blocks_are_zeroed_and_copied_without_touching_others(chip, scaled_by):
    device, shape = npu(chip), KVBlockShape(128, 2, 32, 32, torch.float16, scaled_by=scaled_by)
    page_size_bytes = device.kv_cache.page_size_bytes(shape)
    regions = {
        name: LayerRegion(3 * page_size_bytes * (name == "c"), page_size_bytes, shape)
        for name in "abc"
    }
    pool = device.kv_cache.allocate(6 * page_size_bytes, 3, regions)
    for view in pool.layers["c"].views:
        view[1].fill_(7)
    pool.copy_blocks([(1, 2)])
    pool.zero_blocks([1])
    for name, expected in (("a", [0, 0, 0]), ("c", [0, 0, 7])):
        for view in pool.layers[name].views:
            assert view.cpu().flatten(1).unique(dim=1)[:, 0].tolist() == expected
    for view in (view for layer in pool.layers.values() for view in layer.views):
        view.fill_(7)
    pool.zero_blocks(range(3))
    assert sum(tensor.nbytes for tensor in pool.allocations) == 6 * page_size_bytes
    assert not any(tensor.cpu().any() for tensor in pool.allocations)


def test_layers_with_different_block_layouts_cannot_share_memory():
    device, other = npu(), KVBlockShape(128, 2, 192, 64, torch.float16)
    page_size_bytes = device.kv_cache.page_size_bytes(BLOCK_SHAPE)
    with pytest.raises(StartupError, match="--disable-hybrid-kv-cache-manager"):
        device.kv_cache.allocate(
            3 * page_size_bytes,
            3,
            {
                "a": LayerRegion(0, page_size_bytes, BLOCK_SHAPE),
                "b": LayerRegion(0, page_size_bytes, other),
            },
        )
