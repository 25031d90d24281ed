"""The stand-in for the torch_npu package. It defines only names that the real package has."""

import os
import runpy
import sys
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.support.ascend import aten, copies, hccl, operators, streams
from tests.support.ascend.memory import alias, allocation_of, uninitialised
from tests.support.ascend.state import ND, npu_state, survey
from tests.support.ascend.streams import device
from tests.support.ascend.wheel import REAL

_libraries = {name: torch.library.Library(name, "DEF") for name in ("npu", "atb")}


def device_count():
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return (
        sum(int(index) < npu_state.count for index in visible.split(","))
        if visible
        else npu_state.count
    )


def set_device(device):
    npu_state.opened = device.index or 0


def get_soc_version():
    npu_state.opened = npu_state.opened or 0
    return npu_state.soc_version


def reset_peak_memory_stats():
    npu_state.peak = npu_state.allocated


class _Options:
    def __setattr__(self, name, value):
        assert name == "allow_internal_format"
        npu_state.internal_formats = value


NPU = {
    "config": _Options(),
    "current_stream": lambda: device.stream,
    "device_count": device_count,
    "empty_cache": lambda: None,
    "get_device_name": lambda: "emulated",
    "get_soc_version": get_soc_version,
    "graph_pool_handle": object,
    "max_memory_allocated": lambda: npu_state.peak,
    "mem_get_info": lambda device: (npu_state.memory - npu_state.allocated, npu_state.memory),
    "memory_allocated": lambda: npu_state.allocated,
    "reset_peak_memory_stats": reset_peak_memory_stats,
    "set_compile_mode": lambda jit_compile: None,
    "set_device": set_device,
    "synchronize": device.synchronize,
    # For torch itself.
    "_is_in_bad_fork": lambda: False,
    "current_device": lambda: 0,
    "is_available": lambda: True,
    "is_initialized": lambda: npu_state.opened is not None,
    "manual_seed_all": lambda seed: None,
} | {
    name: getattr(streams, name)
    for name in (
        *("Event", "ExternalEvent", "NPUGraph", "Stream", "graph", "stream"),
        *(f"graph_task_{kind}_{edge}" for kind in ("group", "update") for edge in ("begin", "end")),
    )
}


def empty_with_format(size, dtype, device, acl_format):
    """Defined here: the dispatcher cannot route a call without tensors to a Python back end."""
    format = acl_format if npu_state.internal_formats else ND
    return uninitialised(torch.empty(size, dtype=dtype), format)


def _from_dlpack(stock, source):
    is_on_npu = isinstance(source, torch.Tensor) and not source.is_cpu
    return alias(source, whole=False) if is_on_npu else stock(source)


def _operator(name):
    if name not in survey["members"]:
        raise AttributeError(f"torch_npu has no {name}")
    return getattr(torch.ops.npu, name, None) or getattr(torch.ops.atb, name)


def _module(name, **members):
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(members)
    return module


def _load_shape_functions(package):
    codes = SimpleNamespace(VALUE=0, PARAM=0, TYPE=0, NOT_SUPPORT=0, INTERNAL=0, NOT_FOUND=0)
    version = {"get_cann_version": lambda module="CANN": "emulated"}
    package.utils = _module("torch_npu.utils", **version)
    package.npu.utils = _module(
        "torch_npu.npu.utils", **version, _is_gte_cann_version=lambda *_: True
    )
    _module("torch_npu.utils._error_code", ErrCode=codes, ops_error=lambda code: "")
    _module("torch_npu.npu._backends", get_soc_version=lambda: npu_state.soc_version)
    # Keep the globals: the registrations are dropped when they are garbage collected.
    package.shape_functions = runpy.run_path(
        REAL / "torch_npu/op_plugin/meta/_meta_registrations.py"
    )
    # The operator's schema makes p and k optional, but its shape function has no defaults.
    package.shape_functions["npu_top_k_top_p_meta"].__defaults__ = None, None


def install(name):
    """Populate the module `name` as torch_npu, and register the npu device with torch."""
    package = sys.modules[name]
    vars(package).update(survey["types"], __version__=survey["version"], __getattr__=_operator)
    package.empty_with_format = empty_with_format
    package.get_npu_format = lambda tensor: allocation_of(tensor).format
    c10d = SimpleNamespace(ProcessGroupHCCL=SimpleNamespace(Options=hccl.Options))
    package._C = SimpleNamespace(
        _distributed_c10d=c10d, _weak_ref_tensor=partial(alias, whole=True)
    )
    package.npu = _module("torch_npu.npu", **NPU)
    _setup_privateuseone_for_python_backend("npu", package.npu)
    aten.register()
    hccl.register()
    # These call the C++ allocator, which a Python back end does not have.
    torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None
    torch.accelerator.get_memory_info = lambda device=None: package.npu.mem_get_info(device)
    # `with torch.device(...)` knows the factory functions by this cached set of the originals.
    import_module("torch.utils._device")._device_constructors()
    torch.empty, torch.zeros = map(copies.with_pinning, (torch.empty, torch.zeros))
    torch.from_dlpack = partial(_from_dlpack, torch.from_dlpack)
    for schema in survey["schemas"]:
        namespace, _, signature = schema.partition("::")
        _libraries[namespace].define(signature)
    _load_shape_functions(package)
    operators.register(_libraries)
