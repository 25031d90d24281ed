"""What a checkpoint format is, and the steps of decoding that several share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import regex
import torch
from torch import Tensor

from vllm_piton.quant.checkpoint import FLOAT_DTYPES, StoredModule
from vllm_piton.quant.matrix import GROUP_MULTIPLE, QuantizedMatrix

OTHER_CHECKPOINT = "Choose a checkpoint in one of the formats that Piton's documentation lists."
# Calibration for attention in fewer bits, which a float cache has no use for.
_ATTENTION_SCALES = (
    "q_scale",
    "k_scale",
    "v_scale",
    "q_zero_point",
    "k_zero_point",
    "v_zero_point",
)


_MATCH_SECONDS, _MOST_REPEATS = 0.2, 10_000


class CheckpointFormat(ABC):
    # A module with one of these tensors is quantized.
    marker_tensors: Sequence[str]

    def is_quantized(self, module: StoredModule) -> bool:
        return any(mark in module for mark in self.marker_tensors)

    def hides_tensor(self, module: StoredModule, part: str) -> bool:
        """Whether to keep a tensor outside the claimed modules from the model's own code."""
        return part in _ATTENTION_SCALES

    def shape(self, module: StoredModule) -> tuple[int, int]:
        return module.matrix_shape("weight")

    def qweight_bytes(self, module: StoredModule) -> int:
        """The memory that a claimed module's codes take once they are packed."""
        return module.info(part).nbytes if (part := qweight_part(module)) else 0

    @abstractmethod
    def decode(self, module: StoredModule) -> QuantizedMatrix: ...

    def bias(self, module: StoredModule, size: int) -> Tensor | None:
        return module.read_floats("bias", (size,)) if "bias" in module else None


def has_quantized_weight(module: StoredModule) -> bool:
    return "weight" in module and module.info("weight").dtype not in FLOAT_DTYPES


def qweight_part(module: StoredModule) -> str | None:
    """In any of the formats."""
    packed = (part for part in ("qweight", "weight_packed") if part in module)
    return "weight" if has_quantized_weight(module) else next(packed, None)


def matches_pattern(pattern: str, module: StoredModule) -> bool:
    """The pattern comes with the checkpoint, so it gets limits."""
    try:
        # Compiling unrolls them.
        if math.prod(int(x) or 1 for x in regex.findall(r"\{\s*(\d+)", pattern)) > _MOST_REPEATS:
            raise ValueError(f"it has over {_MOST_REPEATS} repeats")
        return bool(regex.match(pattern, module.name, timeout=_MATCH_SECONDS))
    except (regex.error, ValueError, TimeoutError, RecursionError) as error:
        problem = f"cannot be held against the pattern {pattern!r} of its scheme ({error})"
        raise module.error(qweight_part(module) or "weight", problem) from None


def unpack_bits(words: Tensor, bits: int, order: Sequence[int] | None = None) -> Tensor:
    """The unsigned fields of int32 words, lowest first, along the last dimension."""
    fields = words.contiguous().view(torch.uint8)
    if bits == 4:
        fields = torch.stack((fields & 15, fields >> 4), dim=-1).flatten(-2)
    return (
        fields if order is None else fields.unflatten(-1, (-1, len(order)))[..., order].flatten(-2)
    )


def to_signed(fields: Tensor, bits: int) -> Tensor:
    return (fields - (1 << bits - 1)).view(torch.int8)


def nonzero_or_none(zeros: Tensor) -> Tensor | None:
    return zeros.float() if zeros.any() else None


def checked_group_size(module: StoredModule, part: str, group: int, depth: int) -> int:
    """A size of 0 or less stands for the whole depth."""
    if 0 < group < depth and group % GROUP_MULTIPLE:
        problem = f"is for groups of {group}, which is no multiple of {GROUP_MULTIPLE}"
        raise module.error(part, problem, OTHER_CHECKPOINT)
    return group if 0 < group < depth else depth


def read_act_order(module: StoredModule, part: str, depth: int, group: int) -> Tensor | None:
    """Sorts the inputs by the group that activation order has given each."""
    if part not in module:
        return None
    groups = module.read(part, (torch.int32, torch.int64), (depth,)).long()
    natural = torch.arange(depth)
    order = groups.argsort(stable=True)
    if not torch.equal(groups[order], natural // group):
        raise module.error(part, f"does not put {group} inputs in each group")
    return None if torch.equal(order, natural) else order


def read_block_scales(
    module: StoredModule, part: str, shape: tuple[int, int], block: Sequence[int]
) -> tuple[Tensor, int]:
    """Each row's scales, and the size of its groups."""
    (columns, depth), (height, width) = shape, block
    scales = module.read_floats(part, (-(-columns // height), -(-depth // width)))
    rows = scales.repeat_interleave(min(height, columns), dim=0)[:columns]
    return rows, checked_group_size(module, part, width, depth)


def read_static_input_range(module: StoredModule, offset: str) -> Tensor:
    scale = module.read_floats("input_scale", (1,))
    if scale <= 0:
        raise module.error("input_scale", "is not positive")
    return torch.cat((scale, module.read_floats(offset, (1,)) if offset else torch.zeros(1)))
