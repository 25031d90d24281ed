"""Operators between the ranks of a group, which `group` names as torch.distributed does.

Rows come first in every tensor, and ranks second. So no element moves when the row count changes,
and one plan holds for all counts. Every rank must call with the same shapes.
"""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from vllm_piton.ops.operator import like_first, operator


def process_group(name: str) -> ProcessGroup:
    return distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def _swapped(x: Tensor) -> Tensor:
    """Between rows first and ranks first, which is how torch.distributed takes them."""
    return x.transpose(0, 1).contiguous()


def _lined_up(x: Tensor, size: int, *_: object) -> Tensor:
    return x.new_empty((x.shape[0], size, x.shape[1]))


def _summed(x: Tensor, *_: object) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[2]))


@operator(like_first)
def all_reduce(x: Tensor, group: str) -> Tensor:
    """The sum of all ranks' x [rows, width]."""
    total = x.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total, group=process_group(group))
    return total


@operator(_lined_up)
def all_gather(x: Tensor, size: int, group: str) -> Tensor:
    """result[:, r] is rank r's x [rows, width]."""
    gathered = x.new_empty((size * x.shape[0], x.shape[1]))
    distributed.all_gather_single(gathered, x.contiguous(), process_group(group))
    return _swapped(gathered.unflatten(0, (size, -1)))


@operator(_summed)
def reduce_scatter(x: Tensor, group: str) -> Tensor:
    """Rank r gets the sum of all ranks' x[:, r]."""
    own = _summed(x)
    distributed.reduce_scatter_single(own, _swapped(x).flatten(0, 1), group=process_group(group))
    return own


@operator(like_first)
def all_to_all(x: Tensor, group: str) -> Tensor:
    """On rank r, result[:, s] is rank s's x[:, r]."""
    sent = _swapped(x)
    received = torch.empty_like(sent)
    distributed.all_to_all_single(received, sent, group=process_group(group))
    return _swapped(received)


@operator(mutates=["x"])
def broadcast(x: Tensor, root: int, group: str) -> None:
    """Overwrites the bytes x with those of the rank `root`."""
    distributed.broadcast(x, group=process_group(group), group_src=root)


def ring_shift_async(arriving: Tensor, x: Tensor, group: str) -> Any:
    """Starts `ring_shift` into `arriving`, and returns what to wait for.

    It is one call for both directions, so no rank's sending can hold up its receiving.
    """
    own = process_group(group)
    coming, leaving = (
        [len(x) * (peer == (own.rank() + step) % own.size()) for peer in range(own.size())]
        for step in (-1, 1)
    )
    return distributed.all_to_all_single(arriving, x, coming, leaving, own, async_op=True)


@operator(like_first)
def ring_shift(x: Tensor, group: str) -> Tensor:
    """The x [rows, width] of the rank before this one, in a ring."""
    ring_shift_async(arriving := like_first(x), x.contiguous(), group).wait()
    return arriving


@operator()
def start_ring_shift(x: Tensor, group: str) -> None:
    """Tells that the group's next call is `ring_shift` of this x, which a device may begin now."""


def _routes(experts: Tensor, per_rank: int, rank: int) -> tuple[Tensor, Tensor]:
    """Both [ranks, rows]: which own rows go to each rank, and which of each rank's come here."""
    owners = experts.where(experts >= 0, -per_rank) // per_rank
    ranks = torch.arange(experts.shape[1], device=experts.device)[:, None, None]
    return (owners[:, rank] == ranks).any(-1), (owners == rank).any(-1).T


def _passed(x: Tensor, sent: Tensor, received: Tensor, group: ProcessGroup) -> Tensor:
    """`all_to_all` for the chosen rows alone. The others arrive as zeros."""
    arrived = x.new_empty((int(received.sum()), x.shape[-1]))
    counts = received.sum(1).tolist(), sent.sum(1).tolist()
    distributed.all_to_all_single(arrived, x.transpose(0, 1)[sent], *counts, group=group)
    result = x.new_zeros(x.shape)
    result.transpose(0, 1)[received] = arrived
    return result


@operator(lambda x, experts, *_: _lined_up(x, experts.shape[1]))
def dispatch(x: Tensor, experts: Tensor, per_rank: int, group: str) -> Tensor:
    """`all_gather`, but a row goes only to the ranks of its experts, and is undefined elsewhere.

    `experts` [rows, ranks, top_k] are those of all ranks' rows. Expert e is on rank e // per_rank.
    """
    own = process_group(group)
    leaving, coming = _routes(experts, per_rank, own.rank())
    return _passed(x[:, None].expand(-1, own.size(), -1), leaving, coming, own)


@operator(_summed)
def combine(x: Tensor, experts: Tensor, per_rank: int, group: str) -> Tensor:
    """The way back: `reduce_scatter` of the rows that `dispatch` has brought."""
    own = process_group(group)
    left, came = _routes(experts, per_rank, own.rank())
    return _passed(x, came, left, own).sum(1, dtype=torch.float32).to(x.dtype)
