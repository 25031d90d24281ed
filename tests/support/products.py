"""Runs torch's 16-bit matmuls and convolutions in float64, and rounds the result once.

Without AVX-512, torch's 16-bit kernels take a hundred times as long. With float32 sums, a token's
result would sometimes round differently in a batch of another size.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = "mm", "addmm", "bmm", "baddbmm", "convolution"


def run_in_float64(op, args, kwargs):
    """Call a torch operator: a 16-bit matmul or convolution in float64, and others unchanged."""
    tensors = [arg for arg in (*args, *kwargs.values()) if torch.is_tensor(arg)]
    is_product = op.overloadpacket.__name__ in _PRODUCTS and "dtype" not in op._overloadname
    if not is_product or {x.dtype for x in tensors} not in ({torch.float16}, {torch.bfloat16}):
        return op(*args, **kwargs)
    options = {name: value for name, value in kwargs.items() if name != "out"}
    result = op.overloadpacket(*(x.double() if torch.is_tensor(x) else x for x in args), **options)
    return kwargs["out"].copy_(result) if "out" in kwargs else result.to(tensors[0].dtype)


class Float64Matmuls(TorchDispatchMode):
    """A dispatch mode that sends every operator through `run_in_float64`."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return run_in_float64(op, args, kwargs or {})
