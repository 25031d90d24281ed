"""The vendor's operators, each from its page in Ascend/op-plugin, `docs/zh/custom_APIs`.

Where CANN's source accepts less than a page does, the emulation follows the source. Where the
source is not published, it accepts only what vllm-ascend passes.

The pages of most do not list the A5 yet, so it is held to the A3's.
"""

from tests.support.ascend.operators import (
    attention,
    dsa,
    elementwise,
    gemm,
    mc2,
    mixing,
    moe,
    tiled,
)
from tests.support.ascend.operators.vendor import register

__all__ = [
    "attention",
    "dsa",
    "elementwise",
    "gemm",
    "mc2",
    "mixing",
    "moe",
    "register",
    "tiled",
]
