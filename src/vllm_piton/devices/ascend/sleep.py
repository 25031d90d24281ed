"""Gives a card's memory back, and keeps the tensors that were in it."""

from collections.abc import Callable, Iterable

import torch
import torch_npu
from torch import Tensor


def _bytes(storage: torch.UntypedStorage, size: int) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (size,), (1,))


def release(tensors: Iterable[Tensor], keep: bool) -> Callable[[], None]:
    """Their storages are emptied, so that every view follows. That takes the plain format."""
    sizes = {x.untyped_storage(): x.untyped_storage().nbytes() for x in tensors if not x.is_cpu}
    copies = {storage: _bytes(storage, size).cpu() for storage, size in sizes.items() if keep}
    torch_npu.npu.synchronize()
    for storage in sizes:
        storage.resize_(0)
    torch_npu.npu.empty_cache()

    def restore() -> None:
        for storage, size in sizes.items():
            storage.resize_(size)
            own = _bytes(storage, size)
            own.copy_(copies.pop(storage)) if keep else own.zero_()

    return restore
