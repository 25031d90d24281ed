"""Shared by the tests that run on the emulation of Ascend."""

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

OPERATORS = [each for each in vars(ops).values() if isinstance(each, ops.Operator)]
DTYPES = dict.fromkeys(SOC_VERSIONS, torch.bfloat16) | {"310P": torch.float16}


@pytest.fixture(autouse=True)
def fresh_npu():
    """Import it into a test's module."""
    npu_state.reset_counters()
    yield
    for each in fields(NpuState):
        if each.name in ("soc_version", "count", "memory", "max_graphs"):
            setattr(npu_state, each.name, each.default)


def use_chip(name):
    npu_state.soc_version = SOC_VERSIONS[name]


def npu(chip="A2", **settings):
    use_chip(chip)
    device = open_device("ascend", parse_settings({"enable_cpu_binding": False} | settings))
    device.claim()
    return device


def vendor_calls():
    """The names of the vendor's operators that have run, without the prefix."""
    names = {name.partition("npu_")[2] for name in +npu_state.calls}
    return {name for name in names if name and not name.endswith("workspace")}


@contextmanager
def no_references():
    """Any operator that runs as its reference fails the test."""
    patches = [
        mock.patch.object(each, "reference", side_effect=AssertionError(f"{each.name} fell back"))
        for each in OPERATORS
    ]
    for patch in patches:
        patch.start()
    try:
        yield
    finally:
        for patch in patches:
            patch.stop()


def live_graphs():
    gc.collect()
    return list(streams.alive)


@contextmanager
def on_npus(model, chip="A2", settings=(), **options):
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
