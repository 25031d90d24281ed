"""Products of 16-bit matrices, summed in float64 and rounded once.

Without AVX-512, torch's own take a hundred times as long. A sum in float32 would now and then
round another way beside another number of rows.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = "mm", "addmm", "bmm", "baddbmm", "convolution"


def run_in_float64(op, args, kwargs):
    """Any other operator runs as it is."""
    tensors = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
    is_product = op.overloadpacket.__name__ in _PRODUCTS and "dtype" not in op._overloadname
    if not is_product or {x.dtype for x in tensors} not in ({torch.float16}, {torch.bfloat16}):
        return op(*args, **kwargs)
    options = {name: value for name, value in kwargs.items() if name != "out"}
    result = op.overloadpacket(*(x.double() if torch.is_tensor(x) else x for x in args), **options)
    return kwargs["out"].copy_(result) if "out" in kwargs else result.to(tensors[0].dtype)


class Float64Matmuls(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return run_in_float64(op, args, kwargs or {})
