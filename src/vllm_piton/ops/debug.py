"""An operator for debugging model code under graph replay."""

from torch import Tensor

from vllm_piton.ops.operator import operator


@operator()
def device_print(label: str, x: Tensor) -> None:
    """Print a tensor at every step. In a graph replay, Python's own `print` would not run."""
    print(f"{label}: {x.cpu()}", flush=True)
