"""Sleep mode on Ascend: frees NPU memory while the tensor objects stay valid."""

from collections.abc import Callable, Iterable

import torch
import torch_npu
from torch import Tensor


def _bytes(storage: torch.UntypedStorage, size: int) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (size,), (1,))


def release(tensors: Iterable[Tensor], keep: bool) -> Callable[[], None]:
    """Free the storage of the NPU `tensors`, and return a function that reallocates it.

    With `keep` the contents are restored from a host copy, and otherwise zeroed. Resizing the
    storage affects every view of it, and works only in ND format.
    """
    sizes = {x.untyped_storage(): x.untyped_storage().nbytes() for x in tensors if not x.is_cpu}
    copies = {storage: _bytes(storage, size).cpu() for storage, size in sizes.items() if keep}
    torch_npu.npu.synchronize()
    for storage in sizes:
        storage.resize_(0)
    torch_npu.npu.empty_cache()

    def restore() -> None:
        for storage, size in sizes.items():
            storage.resize_(size)
            restored = _bytes(storage, size)
            restored.copy_(copies.pop(storage)) if keep else restored.zero_()

    return restore
