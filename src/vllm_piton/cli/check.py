"""`piton check`: tells whether a model will run, before it is downloaded or loaded."""

import os

from vllm_piton.cli.environment import reasons_vllm_skips_piton
from vllm_piton.devices import choose_device
from vllm_piton.errors import Obstacles
from vllm_piton.plugin.compat.versions import require_supported_vllm


def check(model: str, flags: list[str], chip: str | None, memory_gib: int | None) -> int:
    """Print the report for `model` with `vllm serve`'s `flags`. Return 1 if it has an obstacle."""
    if reasons := list(reasons_vllm_skips_piton()):
        raise Obstacles(reasons)
    require_supported_vllm()
    # The config is checked on the CPU's platform, which needs no card.
    device, os.environ["PITON_DEVICE"] = choose_device(lambda: False), "cpu"
    from vllm_piton.plugin.tools.check import report

    result = report.check(model, flags, device, chip, memory_gib and memory_gib << 30)
    print(result)
    return int(bool(result.obstacles))
