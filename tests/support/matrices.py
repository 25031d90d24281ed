"""Random quantized weights in every format that a device packs."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from tests.support.kernels import float_types, normal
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

    def matrix(self, generator, n, k):
        """Return a random weight [n, k], scaled to keep unit-variance inputs near unit variance."""
        bits, group_size = 4 if self.format == "int4" else 8, min(self.group_size, k)
        half, num_groups = 1 << bits - 1, -(-k // group_size)
        qweight = torch.randint(-half, half, (n, k), generator=generator).to(torch.int8)
        if self.format == "float8":
            # Every bit pattern but NaN.
            qweight = qweight.masked_fill(qweight & 127 == 127, 0).view(torch.float8_e4m3fn)
        scales = normal(generator, n, num_groups, dtype=self.scale_dtype, scale=k**-0.5 / half)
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
        )

    def stack(self, generator, count, n, k):
        """Return a stack [count, n, k] of random weights."""
        return stack_matrices([self.matrix(generator, n, k) for _ in range(count)])


def quant_specs(format):
    """Return a Hypothesis strategy for the valid `QuantSpec`s of one format."""
    flags = st.booleans() if format != "float8" else st.just(False)
    act_quants = st.sampled_from(ActivationQuant if format != "float8" else [ActivationQuant.NONE])
    group_sizes = st.sampled_from([32, 64, 96, 128, 256, 2**20])
    return st.builds(
        QuantSpec, st.just(format), group_sizes, act_quants, flags, flags, float_types, flags
    )


QUANT_FORMATS = ("int8", "int4", "float8")


def packed(device, matrix):
    """Pack a matrix for the device. A float matrix is copied first, since packing destroys it."""
    return device.weights.pack(matrix.clone() if torch.is_tensor(matrix) else matrix)
