"""Turns the tensors that PEFT saves into updates of the base model's matrices, and checks them.

An error's message is a clause that completes "The adapter cannot be used: ...".
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from torch import Tensor

from vllm_piton.plugin.lora.base_matrix import (
    LM_HEAD,
    BaseMatrix,
    MatrixKind,
    canonical_name,
    experts_name,
)

MERGE_INSTEAD = "Merge it into the base model with PEFT's merge_and_unload(), and serve the result"
# A module's name, and which of its tensors this is.
_KEY = re.compile(
    r"(?:base_model\.model\.)?(.+?)\."
    r"(?:lora_([AB])\.weight|lora_embedding_([AB])|(?:base_layer\.)?(weight|bias))"
)
# One expert's projection, or with neither group a stack of all experts.
_EXPERT = re.compile(r".*\.experts(?:\.(\d+)\.(\w+)|(?:\.base_layer)*)")
_PROJECTIONS = MappingProxyType(
    {
        "gate_proj": "gate",
        "w1": "gate",
        "up_proj": "up",
        "w3": "up",
        "down_proj": "down",
        "w2": "down",
    }
)


class LoRAWeights(NamedTuple):
    """The low-rank update `lora_b @ lora_a` to one base matrix [N, K]."""

    lora_a: Tensor  # [rank, K]
    lora_b: Tensor  # [N, rank], already multiplied by the adapter's scaling.


class Replacement(NamedTuple):
    """An adapter's own version of one linear layer of a pooler."""

    weight: Tensor
    bias: Tensor | None


def expert_projection_name(experts: str, expert: int, projection: str) -> str:
    """Return the name of the update to one expert's "gate", "up" or "down" projection."""
    return f"{experts}: {expert} {projection}"


def convert_tensors(
    tensors: Mapping[str, Tensor],
    matrices: Mapping[str, BaseMatrix],
    scaling_of: Callable[[str], float],
    max_rank: int,
) -> tuple[dict[str, LoRAWeights], dict[str, Replacement]]:
    """Return an adapter's low-rank updates and its replaced layers, by the base matrices' names."""
    by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(key)):
            raise ValueError(f"it has {key}, which Piton does not apply. {MERGE_INSTEAD}")
        if not tensor.isfinite().all():
            raise ValueError(f"its tensors for {match[1]} are not all finite")
        by_module[match[1]][match[2] or match[3] or match[4]] = tensor

    weights, replacements = {}, {}
    for module, parts in by_module.items():
        expert = _EXPERT.fullmatch(module)
        matrix = matrices.get((experts_name(module) or "") if expert else canonical_name(module))
        if not matrix:
            raise ValueError(
                f"it changes {module}, which is not a layer that Piton can adapt in this model. "
                + MERGE_INSTEAD
            )
        if matrix.kind is MatrixKind.POOLER and "weight" in parts:
            replacements[matrix.name] = _replacement(module, parts, matrix)
        elif parts.keys() & {"weight", "bias"}:
            _require_unchanged(module, parts, matrix)
        if not parts.keys() & {"A", "B"}:
            continue
        pair = _pair(module, parts, scaling_of(module))
        if not expert:
            updates = [(matrix.name, pair, matrix.shape)]
        elif expert[1]:
            updates = [_one_expert(module, int(expert[1]), expert[2], pair, matrix)]
        else:
            updates = list(_stacked_experts(pair, matrix))
        for name, update, shape in updates:
            if matrix.kind is MatrixKind.EMBEDDING:
                shape = shape[::-1]
            weights[name] = lora_a, lora_b = _validated(module, update, shape, max_rank)
            if head_size := matrix.deinterleaved_head_size:
                by_pair = lora_b.unflatten(0, (-1, head_size // 2, 2))
                weights[name] = LoRAWeights(lora_a, by_pair.transpose(1, 2).flatten(0, 2))
    if not (weights or replacements):
        raise ValueError("it has no tensors that change the model")
    return weights, replacements


def _pair(module: str, parts: Mapping[str, Tensor], scaling: float) -> LoRAWeights:
    if not parts.keys() >= {"A", "B"}:
        raise ValueError(f"it has only one of lora_A and lora_B for {module}")
    if parts["A"].dim() != 2 or parts["B"].dim() != 2:
        raise ValueError(f"its tensors for {module} are not matrices")
    return LoRAWeights(parts["A"], parts["B"].float() * scaling)


def _validated(
    module: str, pair: LoRAWeights, shape: tuple[int, ...], max_rank: int
) -> LoRAWeights:
    (lora_a, lora_b), rank = pair, len(pair.lora_a)
    if (lora_a.shape, lora_b.shape) != ((rank, shape[1]), (shape[0], rank)):
        raise ValueError(
            f"its matrices for {module} are {list(lora_b.shape)} and {list(lora_a.shape)}, but "
            f"this model's is {list(shape)}"
        )
    if rank > max_rank:
        raise ValueError(f"its rank for {module} is {rank}, but --max-lora-rank is {max_rank}")
    return pair


def _replacement(module: str, parts: Mapping[str, Tensor], matrix: BaseMatrix) -> Replacement:
    weight, bias = parts["weight"], parts.get("bias")
    if weight.shape != matrix.shape or (bias is not None and bias.shape != matrix.shape[:1]):
        raise ValueError(
            f"its {module} is {list(weight.shape)}, but this model's is {list(matrix.shape)}. "
            + MERGE_INSTEAD
        )
    return Replacement(weight, bias)


def _require_unchanged(module: str, parts: Mapping[str, Tensor], matrix: BaseMatrix) -> None:
    """Accept only the base model's own embedding or `lm_head`, as `save_embedding_layers` adds."""
    weight = parts.get("weight")
    is_vocab = matrix.kind is MatrixKind.EMBEDDING or matrix.name == LM_HEAD
    if not is_vocab or weight is None or weight.shape != matrix.shape:
        raise ValueError(f"it has weights of its own for {module}. {MERGE_INSTEAD}")
    if not (matrix.sample and matrix.sample.matches(weight)):
        raise ValueError(
            f"it has weights of its own for {module}. {MERGE_INSTEAD}. If they were not trained, "
            "save the adapter with save_embedding_layers=False"
        )


def _projection_shape(projection: str, experts: BaseMatrix) -> tuple[int, ...]:
    return experts.shape[:0:-1] if projection == "down" else experts.shape[1:]


def _one_expert(
    module: str, expert: int, layer: str, pair: LoRAWeights, experts: BaseMatrix
) -> tuple[str, LoRAWeights, tuple[int, ...]]:
    projection = _PROJECTIONS.get(layer)
    is_absent = projection == "gate" and experts.kind is MatrixKind.UNGATED_EXPERTS
    if not projection or is_absent or expert >= experts.shape[0]:
        raise ValueError(f"it changes {module}, which this model does not have")
    name = expert_projection_name(experts.name, expert, projection)
    return name, pair, _projection_shape(projection, experts)


def _stacked_experts(
    pair: LoRAWeights, experts: BaseMatrix
) -> Iterator[tuple[str, LoRAWeights, tuple[int, ...]]]:
    """Split the update to a stack. PEFT's A has the experts first, and its B has them last."""
    num_experts, size, hidden_size = experts.shape
    if len(pair.lora_a) % num_experts or pair.lora_b.shape[1] % num_experts:
        raise ValueError(f"its matrices for {experts.name} are not for {num_experts} experts")
    all_a, all_b = (
        pair.lora_a.unflatten(0, (num_experts, -1)),
        pair.lora_b.unflatten(1, (-1, num_experts)),
    )
    if (all_a.shape[2], len(all_b)) == (size, hidden_size):
        if size == hidden_size and experts.kind is MatrixKind.UNGATED_EXPERTS:
            raise ValueError(
                f"it does not say which projection of {experts.name} it is for. {MERGE_INSTEAD}"
            )
        rows = {"down": slice(None)}
    elif experts.kind is MatrixKind.UNGATED_EXPERTS:
        rows = {"up": slice(None)}
    elif experts.kind is MatrixKind.INTERLEAVED_EXPERTS:
        rows = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    else:
        rows = {"gate": slice(size), "up": slice(size, None)}
    for expert, lora_a in enumerate(all_a):
        for projection, part in rows.items():
            name = expert_projection_name(experts.name, expert, projection)
            update = LoRAWeights(lora_a, all_b[part, :, expert])
            yield name, update, _projection_shape(projection, experts)
