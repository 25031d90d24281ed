"""The operators of state-space layers. States are gathered from their blocks, and scattered back.

The vendor's convolution takes only three taps, where the published models have four. Its chunked
delta rule wants decays above -1, which theirs are not. So both are composed here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.attention_runs import RequestBatch
from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.ascend.elementwise import activation

_CHUNK = 64


def _gather_state(states: Tensor, sources: Tensor, shape: Sequence[int]) -> Tensor:
    own = states.index_select(0, sources.clamp(min=0))[:, : torch.Size(shape).numel()]
    return own.masked_fill(sources[:, None] < 0, 0).view(-1, *shape)


def _scatter_state(states: Tensor, targets: Tensor, new: Tensor) -> None:
    """What has no target goes to the null block."""
    rows = new.flatten(1).to(states.dtype)
    rows = functional.pad(rows, (0, states.shape[1] - rows.shape[1]))
    torch_npu.npu_scatter_nd_update_(states, targets.clamp(min=0)[:, None], rows)


def causal_conv1d(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    states: Tensor,
    depths: Tensor,
    sources: Tensor,
    targets: Tensor,
    kind: str,
) -> Tensor:
    """A row meets its request's earlier rows as far as there are some, and then its state."""
    kept, (rows, channels) = len(taps) - 1, x.shape
    earlier = _gather_state(states, sources, (kept, channels)).flatten(0, 1).to(x.dtype)
    row = torch.arange(rows, device=x.device)[:, None]
    back = torch.arange(kept, -1, -1, device=x.device)
    short_of = back - depths[:, None]
    places = torch.where(short_of > 0, rows + (row + 1) * kept - short_of, row - back)
    window = torch.cat((x, earlier)).index_select(0, places.flatten()).view(rows, -1, channels)
    _scatter_state(states, targets, window[:, 1:])
    out = (window * taps.float()).sum(1) + (0 if bias is None else bias)
    return (out if kind == "identity" else activation(out, kind)).to(x.dtype)


class ScanInputs(NamedTuple):
    """Of a recurrence, each [rows, heads, ...]."""

    query: Tensor
    key: Tensor
    value: Tensor
    decays: Tensor
    strengths: Tensor

    def part(self, rows: slice) -> "ScanInputs":
        return ScanInputs(*(each[rows] for each in self))


def _unit_inverse(lower: Tensor) -> Tensor:
    """Of the identity plus a strictly lower triangle, from ever larger blocks on the diagonal."""
    index = torch.arange(lower.shape[-1], device=lower.device)
    inverse, size = (index[:, None] == index).to(lower.dtype), 1
    while size < len(index):
        block = index // size
        joining = (block[:, None] % 2 == 1) & (block[:, None] - 1 == block)
        inverse, size = inverse - inverse @ lower.masked_fill(~joining, 0) @ inverse, 2 * size
    return inverse


def _chunked_scan(state: Tensor, given: ScanInputs, corrects: bool) -> tuple[Tensor, Tensor]:
    """For equally long requests. What needs no state is done for all chunks at once."""
    requests, heads = state.shape[:2]
    length = len(given.value) // requests
    size = min(_CHUNK, length)

    def chunked(x: Tensor) -> Tensor:
        """[chunks, requests, heads, size, width]"""
        x = (
            x.float()
            .reshape(requests, length, x.shape[1], -1)
            .repeat_interleave(heads // x.shape[1], dim=2)
        )
        x = functional.pad(x, (0, 0, 0, 0, 0, -length % size))
        return x.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)

    query, key, value, decays, strengths = map(chunked, given)
    faded, index = decays.cumsum(-2), torch.arange(size, device=state.device)
    fading = (faded - faded.mT).masked_fill(index[:, None] < index, -torch.inf).exp()
    updates, recalling = strengths * value, strengths * faded.exp() * key
    if corrects:
        inverse = _unit_inverse(strengths * (key @ key.mT) * fading)
        updates, recalling = inverse @ updates, inverse @ recalling
    reading, within, last = query * faded.exp(), query @ key.mT * fading, faded[..., -1:, :]
    writing, kept, outs = (key * (last - faded).exp()).mT, last.exp(), []

    state = state.float()
    for nth, update in enumerate(updates):
        update = update - recalling[nth] @ state if corrects else update
        outs.append(reading[nth] @ state + within[nth] @ update)
        state = state * kept[nth] + writing[nth] @ update
    return torch.cat(outs, dim=2)[:, :, :length].transpose(1, 2).flatten(0, 1), state


def _fused_delta_rule(state: Tensor, given: ScanInputs) -> tuple[Tensor, Tensor]:
    """For requests of one row."""
    turned = state.mT.to(torch.bfloat16).contiguous()
    blocks = torch.arange(len(state), dtype=torch.int32, device=state.device)
    out = torch_npu.npu_recurrent_gated_delta_rule(
        *(each.contiguous() for each in given[:3]),
        turned,
        beta=given.strengths.to(torch.bfloat16).contiguous(),
        scale=1.0,
        actual_seq_lengths=torch.ones_like(blocks),
        ssm_state_indices=blocks,
        g=given.decays.float().contiguous(),
    )
    return out, turned.mT


def ssm_scan(
    chip: Chip,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decays: Tensor,
    strengths: Tensor | None,
    states: Tensor,
    query_starts: Tensor,
    sources: Tensor,
    targets: Tensor,
    scale: float,
    corrects: bool,
    short: int,
) -> Tensor:
    given = ScanInputs(
        query, key, value, decays, torch.ones_like(decays) if strengths is None else strengths
    )
    shape, outs = (value.shape[1], key.shape[2], value.shape[2]), []
    fits = (
        value.dtype == states.dtype == torch.bfloat16 and shape[0] <= 256 and max(shape[1:]) <= 512
    )
    is_fused = corrects and fits and chip.has("npu_recurrent_gated_delta_rule")

    for rows, _, singles in RequestBatch.without_cache(query_starts).runs(len(value), 1):
        state = _gather_state(states, sources[rows] if singles else sources[rows][:1], shape)
        # The state after each draft is kept.
        stride = rows.stop - rows.start
        stride = 1 if stride <= short and not singles else stride
        for start in range(rows.start, rows.stop, stride):
            own = given.part(slice(start, stop := start + stride))
            by_row = is_fused and stride == len(state)
            out, state = (
                _fused_delta_rule(state, own) if by_row else _chunked_scan(state, own, corrects)
            )
            _scatter_state(states, targets[stop - len(state) : stop], state)
            outs.append((out * scale).to(value.dtype))
    return torch.cat(outs)
