"""The emulated NPU's memory: tensors of device type npu, each backed by a host storage."""

import weakref

import torch

from tests.support.ascend.state import ND, npu_state, require
from tests.support.ascend.streams import device

_CPU = torch._C.DispatchKey.CPU
_set = torch.ops.aten.set_.source_Storage_storage_offset


class Allocation:
    """One NPU storage: its format (ND or NZ), and its last read and write for race detection."""

    def __init__(self, host, format):
        self.host, self.format = host, format
        self.in_pool, self.stream = bool(device.capturing), device.stream
        self.written = self.read = None
        # Set by `record_stream`: the allocator then waits for other streams before it reuses this.
        self.outlives_streams = False
        self.freed, self.size = False, host.nbytes()

    def free(self):
        self.freed = True
        npu_state.allocated -= self.size
        device.check_freed(self)

    def resize(self, size):
        """Free or restore the memory. The content is lost. Unlike on an NPU, the address stays."""
        require(self.format == ND, "only a storage in the base format can be resized")
        require(size in (0, self.host.nbytes()), "only emptying and its reverse are emulated")
        npu_state.allocated, self.size = npu_state.allocated + size - self.size, size
        self.spoil()

    def spoil(self):
        """Fill the memory with 0xFF bytes, which read as NaN."""
        torch.empty(0, dtype=torch.uint8).set_(self.host).fill_(255)


def allocation_of(tensor):
    return tensor.untyped_storage().allocation


def point(tensor, storage, offset, shape, strides=()):
    """Make `tensor` a view of `storage`, in place."""
    return _set._op_dk(_CPU, tensor, storage, offset, shape, strides)


def storage_over(host, format=ND):
    """Return an NPU storage backed by the storage `host`, or raise OutOfMemoryError."""
    require(npu_state.opened is not None, "memory is taken before a device is set")
    size = host.nbytes()
    if npu_state.allocated + size > npu_state.memory:
        raise torch.OutOfMemoryError(f"NPU out of memory. Tried to allocate {size} bytes.")
    npu_state.allocated += size
    npu_state.peak = max(npu_state.peak, npu_state.allocated)
    storage = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), torch.device("npu", 0), size
    )
    storage.allocation = Allocation(host, format)
    storage.resize_ = storage.allocation.resize
    weakref.finalize(storage, storage.allocation.free).atexit = False
    if device.capturing:
        device.capturing.allocations.append(storage.allocation)
    return storage


def to_npu(host, format=ND):
    """Return an NPU tensor that takes over the memory of the tensor `host`."""
    require(host.dtype != torch.float64, "an NPU has no float64")
    require(host.dtype != torch.bfloat16 or not npu_state.is_310p, "a 310P has no bfloat16")
    blank = torch._C._acc.create_empty_tensor((0,), host.dtype)
    storage = storage_over(host.untyped_storage(), format)
    return point(blank, storage, host.storage_offset(), host.shape, host.stride())


def on_host(tensor):
    """Return a host tensor that aliases the NPU tensor's memory."""
    allocation = allocation_of(tensor)
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    host.set_(allocation.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    host.format = allocation.format
    return host


def alias(tensor, whole):
    """Return a tensor on the same memory with a storage of its own, which does not own it.

    That storage is the `whole` of the tensor's, or only the tensor's contiguous bytes.
    """
    allocation, offset = allocation_of(tensor), tensor.storage_offset()
    if not whole:
        start = offset * tensor.itemsize
        allocation, offset = _Part(allocation, allocation.host[start : start + tensor.nbytes]), 0
    storage = torch._C._construct_storage_from_data_pointer(
        allocation.host.data_ptr(), torch.device("npu", 0), allocation.host.nbytes()
    )
    storage.allocation = allocation
    storage.owner = None if whole else tensor
    blank = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return point(blank, storage, offset, tensor.shape, tensor.stride())


class _Part:
    """Some bytes of an allocation. It shares all else with that."""

    def __init__(self, whole, host):
        vars(self).update(whole=whole, host=host)

    def __getattr__(self, name):
        return getattr(self.whole, name)

    def __setattr__(self, name, value):
        setattr(self.whole, name, value)


def uninitialised(host, format=ND):
    """Return an NPU tensor filled with NaN, so that reading it before writing shows."""
    tensor = to_npu(host, format)
    allocation_of(tensor).spoil()
    return tensor
