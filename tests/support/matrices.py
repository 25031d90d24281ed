"""Random quantized weights in every format that a device packs."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from tests.support.kernels import float_types, normal
from vllm_piton.quant.levels import LEVEL_TABLES, Levels
from vllm_piton.quant.matrix import ActivationQuant, QuantizedMatrix, stack_matrices


@dataclass
class QuantSpec:
    """A quantization scheme, from which random weights are generated."""

    format: str  # One of QUANT_FORMATS.
    group_size: int
    act_quant: ActivationQuant
    has_zeros: bool
    has_perm: bool
    scale_dtype: torch.dtype
    has_moments: bool = False
    is_microscaled: bool = False

    def matrix(self, generator, n, k):
        """Return a random weight [n, k], scaled to keep unit-variance inputs near unit variance."""
        bits, group_size = int(self.format[-1]), min(self.group_size, k)
        half, num_groups = 1 << bits - 1, -(-k // group_size)
        qweight = torch.randint(-half, half, (n, k), generator=generator).to(torch.int8)
        if self.format == "float8":
            # Every bit pattern but NaN.
            qweight = qweight.masked_fill(qweight & 127 == 127, 0).view(torch.float8_e4m3fn)
        scales = normal(generator, n, num_groups, dtype=self.scale_dtype, scale=k**-0.5 / half)
        if self.format == "float4":
            qweight = (qweight + half).to(torch.uint8)
        channel_scales = None
        if self.is_microscaled:
            # Any E4M3 value, with subnormals and 0.
            codes = torch.randint(0, 127, scales.shape, generator=generator, dtype=torch.uint8)
            scales = codes.view(torch.float8_e4m3fn)
            channel_scales = (1 + torch.rand(n, 1, generator=generator)) * k**-0.5 / half / 200
        zeros = torch.randint(-half, half, scales.shape, generator=generator).float()
        input_scale_offset = torch.rand(2, generator=generator) * torch.tensor(
            [0.02, 60]
        ) + torch.tensor([0.015, -30])
        moments = None
        if self.act_quant is ActivationQuant.HADAMARD and self.has_moments:
            means = normal(generator, k, scale=k**-0.5 / 2)
            moments = torch.stack([means, 0.5 + torch.rand(k, generator=generator) / 2])
        return QuantizedMatrix(
            qweight,
            scales.float(),
            bits,
            group_size,
            self.act_quant,
            zeros if self.has_zeros else None,
            torch.randperm(k, generator=generator) if self.has_perm else None,
            input_scale_offset if self.act_quant is ActivationQuant.STATIC else None,
            moments,
            channel_scales,
        )

    def stack(self, generator, count, n, k):
        """Return a stack [count, n, k] of random weights."""
        return stack_matrices([self.matrix(generator, n, k) for _ in range(count)])


@dataclass
class BlockSpec:
    """A scheme for a weight of blocks, with the methods of `QuantSpec`."""

    codes: tuple  # The bits, and the `Levels`.
    block_size: int
    blocks_per_group: int  # 0 for no factors.
    act_quant: ActivationQuant
    has_offsets: bool
    scale_dtype: torch.dtype

    def matrix(self, generator, n, k):
        """Return a random weight [n, k], scaled to keep unit-variance inputs near unit variance."""
        bits, levels = self.codes
        block_size = self.block_size if bits > 4 or levels else min(self.block_size, 32)
        group_size = block_size * (self.blocks_per_group or 1)
        padded_k, half = k + -k % 32, 1 << bits - 1
        lowest = 0 if levels or (self.has_offsets and bits < 8) else -half

        def integers(low, high, size):
            return torch.randint(low, high, (n, size), generator=generator).to(torch.int8)

        def table(scale):
            shape = n, -(-padded_k // group_size)
            scale *= k**-0.5 / (16 if self.blocks_per_group else 1)
            return normal(generator, *shape, dtype=self.scale_dtype, scale=scale).float()

        def factors():
            bounds = (0, 16) if bits == 2 else (-32, 32)
            return integers(*bounds, -(-padded_k // block_size)) if self.blocks_per_group else None

        moments = torch.stack([normal(generator, k) / 2 / k**0.5, 0.5 + normal(generator, k) / 8])
        return QuantizedMatrix(
            integers(lowest, lowest + 2 * half, k),
            table(1 / (100 if levels else 2 * half)),
            bits,
            group_size,
            self.act_quant,
            moments=moments if self.act_quant is ActivationQuant.HADAMARD else None,
            block_size=block_size,
            levels=levels,
            offsets=table(0.5) if self.has_offsets else None,
            factors=factors(),
            offset_factors=factors() if self.has_offsets else None,
        )

    stack = QuantSpec.stack


BLOCK_CODES = [*((x, Levels.UNIFORM) for x in (2, 3, 4, 5, 6, 8)), *((4, x) for x in LEVEL_TABLES)]


def block_specs(codes=BLOCK_CODES):
    """Return a Hypothesis strategy for the valid `BlockSpec`s with one of these `codes`."""
    act_quants = ActivationQuant.NONE, ActivationQuant.PER_GROUP, ActivationQuant.HADAMARD
    choices = codes, (16, 32, 64, 128), (0, 1, 3, 8, 16), act_quants
    return st.builds(BlockSpec, *map(st.sampled_from, choices), st.booleans(), float_types)


def quant_specs(format):
    """Return a Hypothesis strategy for the valid `QuantSpec`s of one format."""
    if format == "blocks":
        return block_specs()
    sizes, no = [32, 64, 96, 128, 256, 2**20], st.just(False)
    if format.startswith("float"):
        scheme = st.sampled_from([8, 16, 24, *sizes]), st.just(ActivationQuant.NONE), no, no
        return st.builds(QuantSpec, st.just(format), *scheme, float_types, no, st.booleans())
    scheme = st.sampled_from(sizes), st.sampled_from(ActivationQuant), st.booleans(), st.booleans()
    return st.builds(QuantSpec, st.just(format), *scheme, float_types, st.booleans())


QUANT_FORMATS = ("int8", "int4", "float8", "float4", "blocks")


def packed(device, matrix):
    """Pack a matrix for the device. A float matrix is copied first, since packing destroys it."""
    return device.weights.pack(matrix.clone() if torch.is_tensor(matrix) else matrix)
