"""Fixtures and helpers for tests that run on the emulated Ascend NPU."""

import gc
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from unittest import mock

import pytest
import torch
import torch_npu  # noqa: F401  # It makes npu a device of torch.

from tests.support.ascend import streams
from tests.support.ascend.state import SOC_VERSIONS, NpuState, npu_state
from tests.support.cluster import cluster
from vllm_piton import ops
from vllm_piton.devices import open_device
from vllm_piton.settings import parse_settings

OPERATORS = [op for op in vars(ops).values() if isinstance(op, ops.Operator)]
DTYPES = dict.fromkeys(SOC_VERSIONS, torch.bfloat16) | {"310P": torch.float16}


@pytest.fixture(autouse=True)
def fresh_npu():
    """Reset the emulated NPU around each test. Import this into a test module to activate it."""
    npu_state.reset_counters()
    yield
    # A test of a race may have left these behind.
    streams.device.copies.clear()
    streams.device.main.stalled = streams.device.updating = None
    for field in fields(NpuState):
        if field.name in ("soc_version", "count", "memory", "max_graphs"):
            setattr(npu_state, field.name, field.default)


def use_chip(name):
    """Make the emulated NPU report the chip `name`."""
    npu_state.soc_version = SOC_VERSIONS[name]


def npu(chip="A2", **settings):
    """Return an initialized Ascend device on the emulated `chip`, with these Piton settings."""
    use_chip(chip)
    device = open_device("ascend", parse_settings({"enable_cpu_binding": False} | settings))
    device.claim()
    return device


def vendor_calls():
    """Return the names of the vendor operators that have run, without the `npu_` prefix."""
    names = {name.partition("npu_")[2] for name in +npu_state.calls}
    return {name for name in names if name and not name.endswith("workspace")}


@contextmanager
def no_references():
    """Fail the test if any operator falls back to its reference."""
    patches = [
        mock.patch.object(
            operator, "reference", side_effect=AssertionError(f"{operator.name} fell back")
        )
        for operator in OPERATORS
    ]
    for patch in patches:
        patch.start()
    try:
        yield
    finally:
        for patch in patches:
            patch.stop()


def live_graphs():
    """Return the ACL graphs that survive garbage collection."""
    gc.collect()
    return list(streams.alive)


@contextmanager
def on_npus(model, chip="A2", settings=(), **options):
    """Yield a `Cluster` whose ranks run on emulated NPUs, with step recording on."""
    defaults = {
        "dtype": DTYPES[chip],
        "block_size": None,
        "max_num_batched_tokens": 100,
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 8 << 20,
        "settings": {"enable_cpu_binding": False, **dict(settings)},
        "prepare": partial(use_chip, chip),
    }
    with cluster(model, **defaults | options) as ranks:
        ranks.ask("record")
        yield ranks
