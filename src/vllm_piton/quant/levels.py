"""The tables of non-uniform levels that a 4-bit code can stand for."""

from enum import IntEnum
from types import MappingProxyType


class Levels(IntEnum):
    """Which levels a weight's codes stand for. csrc/weights/blocks.h has the same tables."""

    UNIFORM = 0  # A code is its own level.
    IQ4_NL = 1  # Of GGUF's IQ4_NL and IQ4_XS.
    # Of `--quantization int4`: Lloyd's levels for blocks of 64 normal values with a signed scale.
    # They take 7 bits, so that AVX2's byte multiply cannot saturate.
    NORMAL = 2


LEVEL_TABLES = MappingProxyType(
    {
        Levels.IQ4_NL: (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
        Levels.NORMAL: (-64, -49, -38, -30, -23, -16, -10, -5, 1, 7, 12, 18, 25, 32, 41, 53),
    }
)
