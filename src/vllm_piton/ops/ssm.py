"""The operators of state-space layers. Each row of `states` is a block, and begins with a state.

A request starts from the state in the block that `sources` gives for its first row, or from zeros
if that is -1. The state after a row is kept in its block of `targets`, unless that is -1.
"""

import torch
from torch import Tensor

from vllm_piton.ops.activation import ACTIVATIONS
from vllm_piton.ops.attention import query_slices
from vllm_piton.ops.operator import like_first, operator


def _first_state(states: Tensor, source: Tensor, *shape: int) -> Tensor:
    state = states[source, : torch.Size(shape).numel()].view(shape).to(torch.float32, copy=True)
    return state if source >= 0 else state.zero_()


def _keep(states: Tensor, target: Tensor, state: Tensor) -> None:
    if target >= 0:
        states[target, : state.numel()] = state.flatten()


@operator(like_first, mutates=["states"])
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
    """Each channel of x [rows, channels] by its own `taps`, of which the last meets the row itself.

    A state is the latest rows, one fewer than the taps. `depths` count each request's rows from 0.
    `kind` is an activation, or "identity".
    """
    out = torch.empty(x.shape, device=x.device)
    for row, own in enumerate(x.float()):
        if depths[row] == 0:
            latest = _first_state(states, sources[row], len(taps) - 1, len(own))
        window = torch.cat((latest, own[None]))
        out[row], latest = (window * taps).sum(0) + (0 if bias is None else bias), window[1:]
        _keep(states, targets[row], latest)
    return (out if kind == "identity" else ACTIVATIONS[kind](out)).to(x.dtype)


@operator(lambda query, key, value, *_: like_first(value), mutates=["states"])
def ssm_scan(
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
    """Gated delta nets, Mamba 2 and linear attention, on a state [heads, key width, value width].

    At each row it fades by exp(decay), and takes the key times strength * value. If it `corrects`,
    what it holds for that key is first taken off the value. The result is what it then holds for
    scale * query. Heads of values may share a query and a key.

    A request of more than `short` rows has a target only for its last.
    """
    heads, out = value.shape[1], torch.empty(value.shape, device=value.device)
    queries, keys = (x.float().repeat_interleave(heads // x.shape[1], dim=1) for x in (query, key))
    for rows in query_slices(len(value), query_starts):
        state = _first_state(states, sources[rows.start], heads, key.shape[2], value.shape[2])
        for row in range(rows.start, rows.stop):
            state = state * decays[row, :, None, None].float().exp()
            update = value[row].float() - corrects * torch.einsum("hk,hkv->hv", keys[row], state)
            if strengths is not None:
                update = update * strengths[row, :, None]
            state = state + keys[row, :, :, None] * update[:, None]
            out[row] = torch.einsum("hk,hkv->hv", queries[row], state) * scale
            _keep(states, targets[row], state)
    return out.to(value.dtype)
