"""Emulations of the vendor's operators, from `docs/zh/custom_APIs` in Ascend/op-plugin.

Where CANN's source accepts less than the documentation, the emulation follows the source. Where the
source is not published, it accepts only what vllm-ascend passes.

Most operators' documentation does not list the A5 yet, so the A5 gets the A3's limits.
"""

from tests.support.ascend.operators import (
    attention,
    dsa,
    elementwise,
    fused,
    gemm,
    mc2,
    microscaling,
    mixing,
    moe,
    tiled,
)
from tests.support.ascend.operators.vendor import register

__all__ = [
    "attention",
    "dsa",
    "elementwise",
    "fused",
    "gemm",
    "mc2",
    "microscaling",
    "mixing",
    "moe",
    "register",
    "tiled",
]
