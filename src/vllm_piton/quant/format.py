"""The base class of quantized checkpoint formats, and the decoding steps that they share.

To add a format, subclass `CheckpointFormat` and list it in `methods.QUANT_METHODS`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import regex
import torch
from torch import Tensor

from vllm_piton.quant.checkpoint import FLOAT_DTYPES, StoredModule
from vllm_piton.quant.matrix import (
    INTEGER_GROUP_MULTIPLE,
    ActivationQuant,
    Matrix,
    QuantizedMatrix,
)
from vllm_piton.quant.unread import UnreadWeights, locate_weights, split_nibbles

OTHER_CHECKPOINT = "Choose a checkpoint in one of the formats that Piton's documentation lists."
# Calibration for quantized attention. Piton's 8-bit KV caches choose their own scales.
_ATTENTION_SCALES = (
    *(f"{tensor}_{kind}" for tensor in "qkv" for kind in ("scale", "zero_point")),
    *("kv_scale", "prob_scale", "k_bias", "v_bias", "qscale_act"),
)
# The tools' names for the scales. Despite its name, an `_inv` scale multiplies the weights too.
SCALE_TENSORS = "weight_scale_inv", "weight_scale", "qscale_weight", "scale_inv", "scale", "scales"
_MATCH_TIMEOUT_SECONDS, _MAX_PATTERN_REPEATS = 0.2, 10_000
# Some of a weight, and where the input channels that were asked for are in it.
Part = tuple[Matrix, range]


class CheckpointFormat(ABC):
    """Decodes the tensors of one quantized module. A format knows nothing of models or devices."""

    # A module that has one of these tensors is quantized.
    marker_tensors: Sequence[str]
    # The other tensors that a quantized module may have, whether `decode` needs them or not.
    other_tensors: Sequence[str] = ()
    # Whether `decode` leaves the weights in the file, as `QuantizedMatrix.unread`.
    leaves_weights_unread = True

    def is_quantized(self, module: StoredModule) -> bool:
        """Return whether `module` is stored in this format, and so must be read with `decode`."""
        return any(part in module for part in self.marker_tensors)

    def hides_tensor(self, module: StoredModule, part: str) -> bool:
        """Return whether to keep a tensor of an unquantized module from `model.load_weights`."""
        return part in _ATTENTION_SCALES

    def check(self, module: StoredModule) -> None:
        """Raise `StartupError` if the headers show that a quantized module cannot be decoded.

        A tensor that Piton does not know may change the module's result, so it is not ignored.
        """
        known = {"weight", "bias", *self.marker_tensors, *self.other_tensors, *_ATTENTION_SCALES}
        if part := min(module.parts.keys() - known, default=None):
            problem = "belongs to a quantization scheme that Piton does not read"
            raise module.error(part, problem, OTHER_CHECKPOINT)

    def shape(self, module: StoredModule) -> tuple[int, int]:
        """Return the shape [N, K] of a quantized module's weight, without reading the weight."""
        return module.matrix_shape("weight")

    def qweight_bytes(self, module: StoredModule) -> int:
        """Return the size of a module's quantized weights once packed, without their scales."""
        return module.info(part).nbytes if (part := qweight_part(module)) else 0

    def outline(self, module: StoredModule) -> QuantizedMatrix | None:
        """Return what `decode` would, from the headers alone and with tensors on the meta device.

        None stands for a float weight. Zero points that turn out to be 0 count as zero points.
        """
        n, k = self.shape(module)
        bits = round(8 * self.qweight_bytes(module) / (n * k))
        scales = module.info("scales" if "scales" in module else "weight_scale")
        has_zeros = any(part in module for part in ("qzeros", "weight_zero_point"))
        return integer_outline((n, k), bits, max(math.prod(scales.shape) // n, 1), has_zeros)

    @abstractmethod
    def decode(self, module: StoredModule) -> Matrix:
        """Return a quantized module's weight [N, K]. Raise `StartupError` for a bad tensor.

        A weight that no `QuantizedMatrix` can express is returned in float. With `unread` weights,
        the scales may be from `view_floats`: `decode_part` reads and checks those that it needs.
        """

    def decode_part(self, module: StoredModule, rows: slice | Tensor, columns: range) -> Part:
        """Decode the output channels `rows`, with at least the input channels `columns`."""
        matrix = self.decode(module)
        if isinstance(matrix, Tensor):
            return matrix[rows], columns
        matrix = matrix.map_outputs(lambda x: x[rows])
        if shard := matrix.slice_inputs(columns):
            matrix, columns = shard, range(len(columns))
        return with_scales_read(module, matrix), columns

    def bias(self, module: StoredModule, size: int) -> Tensor | None:
        """Read a module's bias as float32 [size], or return None if it has none."""
        return module.read_floats("bias", (size,)) if "bias" in module else None


def scale_part(module: StoredModule) -> str:
    """Return the name under which a module stores its weight's scales."""
    return next((part for part in SCALE_TENSORS if part in module), "weight_scale")


def with_scales_read(module: StoredModule, matrix: QuantizedMatrix) -> QuantizedMatrix:
    """Copy the scales of a module's weight out of its file. Raise if they are damaged."""
    is_half = matrix.unread and matrix.scales.dtype in (torch.bfloat16, torch.float16)
    scales = matrix.scales.to(matrix.scales.dtype if is_half else torch.float32, copy=True)
    module.require_finite(scale_part(module), scales)
    if matrix.channel_scales is not None and scales.amin() < 0:
        raise module.damaged(scale_part(module), "holds a negative scale")
    return replace(matrix, scales=scales)


def integer_outline(
    shape: tuple[int, int], bits: int, num_groups: int, has_zeros: bool = False
) -> QuantizedMatrix:
    """Return an integer weight of this shape, with its tensors on the meta device."""
    qweight = torch.empty(shape, dtype=torch.int8, device="meta")
    scales = torch.empty(shape[0], num_groups, device="meta")
    return QuantizedMatrix(
        qweight, scales, bits, -(-shape[1] // num_groups), zeros=scales if has_zeros else None
    )


def with_act_quant(outline: QuantizedMatrix, act_quant: ActivationQuant) -> QuantizedMatrix:
    """Return the outline of a weight whose activations are quantized as `act_quant` says."""
    static = torch.empty(2, device="meta") if act_quant is ActivationQuant.STATIC else None
    return replace(outline, act_quant=act_quant, input_scale_offset=static)


def has_quantized_weight(module: StoredModule) -> bool:
    """Return whether a module's `weight` tensor has an integer or FP8 dtype."""
    return "weight" in module and module.info("weight").dtype not in FLOAT_DTYPES


def qweight_part(module: StoredModule) -> str | None:
    """Return which of a module's tensors holds quantized weights, in any format, or None."""
    packed = (part for part in ("qweight", "weight_packed", "blocks") if part in module)
    return "weight" if has_quantized_weight(module) else next(packed, None)


def matches_pattern(pattern: str, module: StoredModule) -> bool:
    """Match a module's name against a regex from a checkpoint, within time and size limits."""
    try:
        # Compiling a pattern unrolls its repeats.
        repeats = math.prod(int(x) or 1 for x in regex.findall(r"\{\s*(\d+)", pattern))
        if repeats > _MAX_PATTERN_REPEATS:
            raise ValueError(f"it has over {_MAX_PATTERN_REPEATS} repeats")
        return bool(regex.match(pattern, module.name, timeout=_MATCH_TIMEOUT_SECONDS))
    except (regex.error, ValueError, TimeoutError, RecursionError) as error:
        problem = f"cannot be matched against the pattern {pattern!r} of its scheme ({error})"
        raise module.error(qweight_part(module) or "weight", problem) from None


def unpack_bits(words: Tensor, bits: int, order: Sequence[int] | None = None) -> Tensor:
    """Unpack the 4- or 8-bit fields of integer words into uint8, along the last dimension.

    The lowest field of a word comes first, unless `order` lists the fields in another order.
    """
    fields = words.contiguous().view(torch.uint8)
    if bits == 4:
        fields = split_nibbles(fields)
    return (
        fields if order is None else fields.unflatten(-1, (-1, len(order)))[..., order].flatten(-2)
    )


def locate_bytes(module: StoredModule, shape: tuple[int, int], bits: int) -> UnreadWeights:
    """Describe an int8 tensor `weight` that has one weight of `bits` bits in each byte."""
    module.matching_shape("weight", (torch.int8,), shape)
    if bits == 4:
        lowest, highest = module.read("weight", (torch.int8,), shape).aminmax()
        if lowest < -8 or highest > 7:
            raise module.error("weight", "holds more than 4 bits")
    return locate_weights(module, "weight", shape, 8, is_signed=True)


def to_signed(fields: Tensor, bits: int) -> Tensor:
    """Shift uint8 values from [0, 2**bits) to int8 values centered on zero."""
    return (fields - (1 << bits - 1)).view(torch.int8)


def nonzero_or_none(zeros: Tensor) -> Tensor | None:
    """Return zero points unless all are 0, and the weight is symmetric."""
    return zeros if zeros.amin() or zeros.amax() else None


def checked_group_size(
    module: StoredModule, part: str, group_size: int, k: int, multiple: int = INTEGER_GROUP_MULTIPLE
) -> int:
    """Return the quantization group size for K inputs, or raise if the kernels cannot use it.

    A size of 0 or less means per-channel scales, which is one group of K.
    """
    if 0 < group_size < k and group_size % multiple:
        problem = f"is for groups of {group_size}, which is not a multiple of {multiple}"
        raise module.error(part, problem, OTHER_CHECKPOINT)
    return group_size if 0 < group_size < k else k


def spread_blocks(scales: Tensor, n: int, block_n: int) -> Tensor:
    """Repeat the scales of blocks of `block_n` output channels, for each of the `n` channels."""
    return scales.repeat_interleave(min(block_n, n), dim=0)[:n]


def read_act_order(module: StoredModule, part: str, k: int, group_size: int) -> Tensor | None:
    """Read an act-order `g_idx`, and return the permutation [K] that sorts inputs by group.

    Return None if the module has no such tensor, or if the inputs are already sorted.
    """
    if part not in module:
        return None
    g_idx = module.read(part, (torch.int32, torch.int64), (k,)).long()
    identity = torch.arange(k)
    perm = g_idx.argsort(stable=True)
    if not torch.equal(g_idx[perm], identity // group_size):
        raise module.error(part, f"does not put {group_size} inputs in each group")
    return None if torch.equal(perm, identity) else perm


def read_block_scales(
    module: StoredModule, part: str, shape: tuple[int, int], block: Sequence[int]
) -> tuple[Tensor, int]:
    """Read one scale per 2-D block of a weight, as group scales [N, num_groups] and group size."""
    (n, k), (block_n, block_k) = shape, block
    scales = module.read_floats(part, (-(-n // block_n), -(-k // block_k)))
    return spread_blocks(scales, n, block_n), checked_group_size(module, part, block_k, k)


def read_static_input_range(module: StoredModule, offset: str) -> Tensor:
    """Read [scale, offset] for static activation quantization.

    `offset` names the tensor that holds the zero point, or is empty for a symmetric scheme.
    """
    scale = module.read_floats("input_scale", (1,))
    if scale <= 0:
        raise module.damaged("input_scale", "is not positive")
    return torch.cat((scale, module.read_floats(offset, (1,)) if offset else torch.zeros(1)))
