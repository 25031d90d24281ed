"""ATen operators on the emulated NPU: torch's CPU kernels, with an NPU's restrictions enforced."""

from functools import partial

import torch

from tests.support.ascend.copies import copy
from tests.support.ascend.launching import launch, mapped, tensors_in
from tests.support.ascend.memory import allocation_of, on_host, point, storage_over, uninitialised
from tests.support.ascend.state import NZ, npu_state, require, survey
from tests.support.ascend.streams import device
from tests.support.products import run_in_float64

aten = torch.ops.aten
_CPU = torch._C.DispatchKey.CPU
_VENDORS = frozenset(survey["aten"])
_ONLY_METADATA = (
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "set_.source_Storage_storage_offset",
)
_READ_NZ = ("mm", "zero_", "fill_")
_TAKE_HOST_INDICES = ("index", "index_put_", "_index_put_impl_")
_WAIT_FOR_VALUES = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2")
library = torch.library.Library("aten", "IMPL")
everything = torch.library.Library("_", "IMPL")


def _empty(size, *, dtype=None, memory_format=None, **_):
    return uninitialised(torch.empty(size, dtype=dtype, memory_format=memory_format, device="cpu"))


def _empty_strided(size, stride, *, dtype=None, **_):
    return uninitialised(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _resize(tensor, size, *, memory_format=None):
    if tuple(tensor.shape) == tuple(size):
        return tensor
    return point(tensor, _empty(size, dtype=tensor.dtype).untyped_storage(), 0, size)


def _record_stream(tensor, stream):
    allocation_of(tensor).outlives_streams = True


def _rewrapped(value, argument):
    """Turn a scalar back into a tensor where the schema has one: Python receives it unwrapped."""
    is_number = isinstance(value, int | float) and isinstance(argument.type, torch.TensorType)
    return torch.tensor(value) if is_number else value


def _fallback(op, *args, **kwargs):
    name, schema = op.overloadpacket.__name__, op._schema
    require(op.namespace == "aten", f"{op} is not emulated")
    # A missing operator would fall back to the host in torch_npu. torch reaches some operators
    # through their `out` overload.
    require(_VENDORS & {op.name(), schema.name, f"{schema.name}.Tensor"}, f"the wheel has no {op}")
    require(name != "gelu" or kwargs.get("approximate") == "tanh", "torch's GELU is approximate")
    tensors = tensors_in((args, kwargs))
    indices = [x for x in args[1] if x is not None] if name in _TAKE_HOST_INDICES else []
    stray = [x for x in tensors if x.is_cpu and x.dim() and not any(x is i for i in indices)]
    if stray:
        raise RuntimeError(f"Expected all tensors of {op} to be on the same device")
    has_nz = any(not x.is_cpu and allocation_of(x).format == NZ for x in tensors)
    require(not has_nz or name in _READ_NZ, f"{op} would convert an NZ tensor")
    if name in _WAIT_FOR_VALUES or any(x.is_cpu or x.dtype == torch.bool for x in indices):
        device.stream.synchronize()

    if not torch._C._should_allow_numbers_as_tensors(name):
        args = tuple(map(_rewrapped, args, schema.arguments))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    named = dict(zip((item.name for item in schema.arguments), args, strict=False)) | kwargs
    outs = {a.name: named[a.name] for a in schema.arguments if a.is_out}
    if any(out.numel() == 0 for out in outs.values()):
        _size_results(op, args, kwargs, outs)
    written = tensors_in([named.get(item.name) for item in schema.arguments if item.is_write])
    if op is aten.mm.dtype:
        return launch(name, lambda host_args: _widening_mm(*host_args), args)
    return launch(name, lambda host_args: run_in_float64(op, *host_args), (args, kwargs), written)


def _widening_mm(x, matrix, out_dtype):
    """Emulate `mm` with a float32 output, for which torch has no CPU kernel."""
    require(not npu_state.is_310p, "a 310P rounds a product to its inputs' type")
    require(x.dtype == matrix.dtype and out_dtype == torch.float32, "16 bits into float32")
    return (x.double() @ matrix.double()).float()


def _size_results(op, args, kwargs, outs):
    """Resize empty `out` tensors up front, because the host alias cannot resize the original."""
    trial = {name: torch.empty(0, dtype=out.dtype) for name, out in outs.items()}
    host_args, named = mapped(lambda x: x if x.is_cpu else on_host(x), (args, kwargs))
    op(*host_args, **named | trial)
    for name, out in outs.items():
        if out.shape != trial[name].shape:
            host = trial[name]
            point(out, storage_over(host.untyped_storage()), 0, host.shape, host.stride())


def _metadata(op, *args, **kwargs):
    return op._op_dk(_CPU, *args, **kwargs)


def register():
    """Register the kernels and the fallback under torch's PrivateUse1 dispatch key."""
    kernels = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": _resize,
        "_copy_from": copy,
    }
    for name in _ONLY_METADATA:
        packet, _, overload = name.partition(".")
        kernels[name] = partial(_metadata, getattr(getattr(aten, packet), overload or "default"))
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
    # Through the dispatcher, it would need a stream of torch's own.
    torch.Tensor.record_stream = _record_stream
    everything.fallback(_fallback, "PrivateUse1")
