"""What a checkpoint format is, and the steps of decoding that several share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import regex
import torch
from torch import Tensor

from vllm_piton.quant.files import FLOATS, StoredModule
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


class Format(ABC):
    # A module with one of these tensors is quantized.
    marks: Sequence[str]

    def claims(self, module: StoredModule) -> bool:
        return any(mark in module for mark in self.marks)

    def withholds(self, module: StoredModule, part: str) -> bool:
        """Whether to keep a tensor outside the claimed modules from the model's own code."""
        return part in _ATTENTION_SCALES

    def shape(self, module: StoredModule) -> tuple[int, int]:
        return module.matrix_shape("weight")

    def code_bytes(self, module: StoredModule) -> int:
        """The memory that a claimed module's codes take once they are packed."""
        return module.entry(part).nbytes if (part := part_with_codes(module)) else 0

    @abstractmethod
    def decode(self, module: StoredModule) -> QuantizedMatrix: ...

    def bias(self, module: StoredModule, size: int) -> Tensor | None:
        return module.numbers("bias", (size,)) if "bias" in module else None


def holds_codes(module: StoredModule) -> bool:
    return "weight" in module and module.entry("weight").dtype not in FLOATS


def part_with_codes(module: StoredModule) -> str | None:
    """In any of the formats."""
    packed = (part for part in ("qweight", "weight_packed") if part in module)
    return "weight" if holds_codes(module) else next(packed, None)


def is_named_by(pattern: str, module: StoredModule) -> bool:
    """The pattern comes with the checkpoint, so it gets limits."""
    try:
        # Compiling unrolls them.
        if math.prod(int(x) or 1 for x in regex.findall(r"\{\s*(\d+)", pattern)) > _MOST_REPEATS:
            raise ValueError(f"it has over {_MOST_REPEATS} repeats")
        return bool(regex.match(pattern, module.name, timeout=_MATCH_SECONDS))
    except (regex.error, ValueError, TimeoutError, RecursionError) as error:
        problem = f"cannot be held against the pattern {pattern!r} of its scheme ({error})"
        raise module.fault(part_with_codes(module) or "weight", problem) from None


def unpacked(words: Tensor, bits: int, order: Sequence[int] | None = None) -> Tensor:
    """The unsigned fields of int32 words, lowest first, along the last dimension."""
    fields = words.contiguous().view(torch.uint8)
    if bits == 4:
        fields = torch.stack((fields & 15, fields >> 4), dim=-1).flatten(-2)
    return (
        fields if order is None else fields.unflatten(-1, (-1, len(order)))[..., order].flatten(-2)
    )


def centred(fields: Tensor, bits: int) -> Tensor:
    return (fields - (1 << bits - 1)).view(torch.int8)


def unless_zero(zeros: Tensor) -> Tensor | None:
    return zeros.float() if zeros.any() else None


def checked_group(module: StoredModule, part: str, group: int, depth: int) -> int:
    """A size of 0 or less stands for the whole depth."""
    if 0 < group < depth and group % GROUP_MULTIPLE:
        problem = f"is for groups of {group}, which is no multiple of {GROUP_MULTIPLE}"
        raise module.fault(part, problem, OTHER_CHECKPOINT)
    return group if 0 < group < depth else depth


def order_of(module: StoredModule, part: str, depth: int, group: int) -> Tensor | None:
    """Sorts the inputs by the group that activation order has given each."""
    if part not in module:
        return None
    groups = module.read(part, (torch.int32, torch.int64), (depth,)).long()
    natural = torch.arange(depth)
    order = groups.argsort(stable=True)
    if not torch.equal(groups[order], natural // group):
        raise module.fault(part, f"does not put {group} inputs in each group")
    return None if torch.equal(order, natural) else order


def block_scales(
    module: StoredModule, part: str, shape: tuple[int, int], block: Sequence[int]
) -> tuple[Tensor, int]:
    """Each row's scales, and the size of its groups."""
    (columns, depth), (height, width) = shape, block
    scales = module.numbers(part, (-(-columns // height), -(-depth // width)))
    rows = scales.repeat_interleave(min(height, columns), dim=0)[:columns]
    return rows, checked_group(module, part, width, depth)


def static_range(module: StoredModule, offset: str) -> Tensor:
    scale = module.numbers("input_scale", (1,))
    if scale <= 0:
        raise module.fault("input_scale", "is not positive")
    return torch.cat((scale, module.numbers(offset, (1,)) if offset else torch.zeros(1)))
