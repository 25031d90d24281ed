from torch import Tensor

from vllm_piton.ops.operator import operator


@operator()
def device_print(label: str, x: Tensor) -> None:
    """Prints a tensor at every step. In a replay, Python's own `print` would not run."""
    print(f"{label}: {x.cpu()}", flush=True)
