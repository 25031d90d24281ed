"""Random weights of every kind that a device packs."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from tests.support.kernels import float_types, normal
from vllm_piton.quant.matrix import ActivationQuant, QuantizedMatrix, stack_matrices


@dataclass
class QuantSpec:
    codes: str
    group: int
    rounding: ActivationQuant
    has_zeros: bool
    has_order: bool
    scale_type: torch.dtype
    has_moments: bool = False

    def matrix(self, generator, columns, depth):
        """Its products with rows of unit variance have about unit variance too."""
        bits, group = 4 if self.codes == "int4" else 8, min(self.group, depth)
        half, groups = 1 << bits - 1, -(-depth // group)
        codes = torch.randint(-half, half, (columns, depth), generator=generator).to(torch.int8)
        if self.codes == "float8":
            # Every code but NaN.
            codes = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn)
        scales = normal(generator, columns, groups, dtype=self.scale_type, scale=depth**-0.5 / half)
        zeros = torch.randint(-half, half, scales.shape, generator=generator).float()
        input_scale_offset = torch.rand(2, generator=generator) * torch.tensor(
            [0.02, 60]
        ) + torch.tensor([0.015, -30])
        moments = None
        if self.rounding is ActivationQuant.HADAMARD and self.has_moments:
            means = normal(generator, depth, scale=depth**-0.5 / 2)
            moments = torch.stack([means, 0.5 + torch.rand(depth, generator=generator) / 2])
        return QuantizedMatrix(
            codes,
            scales.float(),
            bits,
            group,
            self.rounding,
            zeros if self.has_zeros else None,
            torch.randperm(depth, generator=generator) if self.has_order else None,
            input_scale_offset if self.rounding is ActivationQuant.STATIC else None,
            moments,
        )

    def stack(self, generator, count, columns, depth):
        return stack_matrices([self.matrix(generator, columns, depth) for _ in range(count)])


def quantized_kinds(codes):
    integers = st.booleans() if codes != "float8" else st.just(False)
    roundings = st.sampled_from(ActivationQuant if codes != "float8" else [ActivationQuant.NONE])
    groups = st.sampled_from([32, 64, 96, 128, 256, 2**20])
    return st.builds(
        QuantSpec, st.just(codes), groups, roundings, integers, integers, float_types, integers
    )


CODES = ("int8", "int4", "float8")


def packed(device, matrix):
    return device.weights.pack(matrix.clone() if torch.is_tensor(matrix) else matrix)
