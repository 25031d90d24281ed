"""Copy-on-write tensors, for memory that belongs to a caller or to a mapped checkpoint file."""

import torch
from torch import Tensor, UntypedStorage
from torch.utils import dlpack


def borrow(tensor: Tensor) -> Tensor:
    """Return a contiguous CPU tensor with the same values and a separate storage object.

    The result shares the memory of `tensor` where possible. Calling `make_private` on its storage
    ends the sharing, and leaves the storage of `tensor` unchanged.
    """
    dense = tensor.detach().cpu().contiguous()
    if not dense.numel():
        return torch.empty_like(dense)
    # Not through NumPy, which would mark the lender's storage as not resizable.
    shared = dlpack.from_dlpack(dlpack.to_dlpack(bytes_of(dense)))
    return shared.view(dense.dtype).view(dense.shape)


def bytes_of(dense: Tensor) -> Tensor:
    """View a contiguous tensor as flat uint8."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def make_private(storage: UntypedStorage) -> None:
    """Point a borrowed storage, and so every view of it, at a private copy of its bytes."""
    storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]
