"""Collective operators for TP, EP and context parallelism, in the process group named `group`.

Tokens are the first dimension of every tensor, and ranks the second. So no element moves when the
number of tokens changes, and one graph serves every batch size. All ranks must pass the same
shapes.
"""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from vllm_piton.ops.operator import like_first, operator


def process_group(name: str) -> ProcessGroup:
    """Return the torch.distributed process group whose `group_name` is `name`."""
    return distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def _swap_tokens_and_ranks(x: Tensor) -> Tensor:
    """Convert between tokens first and ranks first, which is how torch.distributed takes them."""
    return x.transpose(0, 1).contiguous()


def _gathered_shape(x: Tensor, world_size: int, *_: object) -> Tensor:
    return x.new_empty((x.shape[0], world_size, x.shape[1]))


def _reduced_shape(x: Tensor, *_: object) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[2]))


@operator(like_first)
def all_reduce(x: Tensor, group: str) -> Tensor:
    """Return the sum of all ranks' x [num_tokens, hidden_size]."""
    total = x.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total, group=process_group(group))
    return total


@operator(_gathered_shape)
def all_gather(x: Tensor, world_size: int, group: str) -> Tensor:
    """Return [num_tokens, world_size, width], in which [:, r] is rank r's x [num_tokens, width]."""
    gathered = x.new_empty((world_size * x.shape[0], x.shape[1]))
    distributed.all_gather_single(gathered, x.contiguous(), process_group(group))
    return _swap_tokens_and_ranks(gathered.unflatten(0, (world_size, -1)))


@operator(_reduced_shape)
def reduce_scatter(x: Tensor, group: str) -> Tensor:
    """On rank r, return the sum of all ranks' x[:, r]. x is [num_tokens, world_size, width]."""
    shard = _reduced_shape(x)
    distributed.reduce_scatter_single(
        shard, _swap_tokens_and_ranks(x).flatten(0, 1), group=process_group(group)
    )
    return shard


@operator(like_first)
def all_to_all(x: Tensor, group: str) -> Tensor:
    """Exchange x [num_tokens, world_size, width]: on rank r, result[:, s] is rank s's x[:, r]."""
    sent = _swap_tokens_and_ranks(x)
    received = torch.empty_like(sent)
    distributed.all_to_all_single(received, sent, group=process_group(group))
    return _swap_tokens_and_ranks(received)


@operator(mutates=["x"])
def broadcast(x: Tensor, root: int, group: str) -> None:
    """Overwrite the uint8 vector x with that of the rank `root` in the group."""
    distributed.broadcast(x, group=process_group(group), group_src=root)


def ring_shift_async(arriving: Tensor, x: Tensor, group: str) -> Any:
    """Start a `ring_shift` of x into `arriving`, and return the work to wait for.

    One call covers both directions, so no rank's send can hold up its receive.
    """
    ring = process_group(group)
    recv_counts, send_counts = (
        [len(x) * (peer == (ring.rank() + step) % ring.size()) for peer in range(ring.size())]
        for step in (-1, 1)
    )
    return distributed.all_to_all_single(arriving, x, recv_counts, send_counts, ring, async_op=True)


@operator(like_first)
def ring_shift(x: Tensor, group: str) -> Tensor:
    """Send x [num_tokens, width] to the next rank of the ring, and return the previous rank's."""
    ring_shift_async(arriving := like_first(x), x.contiguous(), group).wait()
    return arriving


@operator()
def start_ring_shift(x: Tensor, group: str) -> None:
    """Announce that the group's next call is `ring_shift` of x, which a device may start now."""


def _routes(topk_ids: Tensor, experts_per_rank: int, rank: int) -> tuple[Tensor, Tensor]:
    """Return the bool masks `sent` and `received`, each [world_size, num_tokens], of an EP rank.

    sent[r, t] says that this rank's token t has an expert on rank r, and received[r, t] that rank
    r's token t has one on this rank. `topk_ids` is [num_tokens, world_size, top_k].
    """
    owners = topk_ids.where(topk_ids >= 0, -experts_per_rank) // experts_per_rank
    ranks = torch.arange(topk_ids.shape[1], device=topk_ids.device)[:, None, None]
    return (owners[:, rank] == ranks).any(-1), (owners == rank).any(-1).T


def _masked_all_to_all(x: Tensor, sent: Tensor, received: Tensor, group: ProcessGroup) -> Tensor:
    """Run `all_to_all` for the masked tokens only. The others arrive as zeros."""
    arrived = x.new_empty((int(received.sum()), x.shape[-1]))
    counts = received.sum(1).tolist(), sent.sum(1).tolist()
    distributed.all_to_all_single(arrived, x.transpose(0, 1)[sent], *counts, group=group)
    result = x.new_zeros(x.shape)
    result.transpose(0, 1)[received] = arrived
    return result


@operator(lambda x, topk_ids, *_: _gathered_shape(x, topk_ids.shape[1]))
def dispatch(x: Tensor, topk_ids: Tensor, experts_per_rank: int, group: str) -> Tensor:
    """MoE dispatch: `all_gather`, but a token goes only to the ranks that hold its experts.

    x is [num_tokens, hidden_size], and the result [num_tokens, world_size, hidden_size]. On the
    other ranks a token's row is undefined. `topk_ids` [num_tokens, world_size, top_k] covers all
    ranks' tokens. Expert e is on rank e // experts_per_rank.
    """
    ep_group = process_group(group)
    sent, received = _routes(topk_ids, experts_per_rank, ep_group.rank())
    return _masked_all_to_all(x[:, None].expand(-1, ep_group.size(), -1), sent, received, ep_group)


@operator(_reduced_shape)
def combine(x: Tensor, topk_ids: Tensor, experts_per_rank: int, group: str) -> Tensor:
    """MoE combine: `reduce_scatter` of the tokens that `dispatch` brought, back to their ranks.

    x is [num_tokens, world_size, hidden_size], and the result [num_tokens, hidden_size]. The other
    arguments are those of the `dispatch`.
    """
    ep_group = process_group(group)
    dispatched, received = _routes(topk_ids, experts_per_rank, ep_group.rank())
    return (
        _masked_all_to_all(x, received, dispatched, ep_group)
        .sum(1, dtype=torch.float32)
        .to(x.dtype)
    )
