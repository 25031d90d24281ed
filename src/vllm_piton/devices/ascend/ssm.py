"""SSM layers (Mamba, gated delta net) on Ascend: causal conv1d and the scan.

SSM state is gathered from its blocks and scattered back. The vendor's convolution supports only a
kernel size of 3, and published models have 4. Its chunked delta rule needs log decays above -1,
which those models exceed. So both are composed from plain operators here.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from vllm_piton.devices.ascend.attention_runs import RequestBatch
from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.ascend.elementwise import activation, floor_divide
from vllm_piton.devices.ascend.per_step import PerStep

_CHUNK = 64
# With a decay for each row of the state, the work grows with the chunk size.
_BY_ROW_CHUNK = 16


def _valid_blocks(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return `blocks` with the null block for a -1, and where [n, 1] there was one."""
    return blocks.clamp(min=0), blocks[:, None] < 0


def _rows_of_blocks(blocks: Tensor, block_stride: int, num_rows: int) -> Tensor:
    return (
        blocks.long()[:, None] * block_stride + torch.arange(num_rows, device=blocks.device)
    ).flatten()


def _locate(per_step: PerStep, state_cache: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return a contiguous matrix that contains `state_cache`, and its rows that hold `blocks`.

    Other layers' blocks may lie between this layer's, and torch_npu would copy such a view whole.
    """
    (num_blocks, size), stride = state_cache.shape, state_cache.stride(0)
    if state_cache.is_contiguous():
        return state_cache, blocks
    width = math.gcd(size, stride)
    matrix = state_cache.as_strided(
        (((num_blocks - 1) * stride + size) // width, width), (width, 1)
    )
    return matrix, per_step(_rows_of_blocks, blocks, stride // width, size // width)


def _gather_state(
    per_step: PerStep, state_cache: Tensor, src_blocks: Tensor, shape: Sequence[int]
) -> Tensor:
    """Gather the state in each of the blocks `src_blocks`, or zeros where that is negative."""
    blocks, is_new = per_step(_valid_blocks, src_blocks)
    matrix, rows = _locate(per_step, state_cache, blocks)
    state = matrix.index_select(0, rows).view(len(blocks), -1)[:, : torch.Size(shape).numel()]
    return state.masked_fill(is_new, 0).view(-1, *shape)


def _scatter_state(per_step: PerStep, state_cache: Tensor, dst_blocks: Tensor, new: Tensor) -> None:
    """Write each new state to its block in `dst_blocks`, or to the null block for a -1."""
    states = new.flatten(1).to(state_cache.dtype)
    if padding := state_cache.shape[1] - states.shape[1]:
        states = functional.pad(states, (0, padding))
    blocks, _ = per_step(_valid_blocks, dst_blocks)
    matrix, rows = _locate(per_step, state_cache, blocks)
    torch_npu.npu_scatter_nd_update_(matrix, rows[:, None], states.reshape(len(rows), -1))


def _window_indices(query_offsets: Tensor, state_len: int) -> Tensor:
    """Return where each token's window lies, among the step's tokens and then their states."""
    num_tokens, device = len(query_offsets), query_offsets.device
    token = torch.arange(num_tokens, dtype=torch.int32, device=device)[:, None]
    back = torch.arange(state_len, -1, -1, dtype=torch.int32, device=device)
    from_state = back - query_offsets[:, None]
    in_state = num_tokens + (token + 1) * state_len - from_state
    return torch.where(from_state > 0, in_state, token - back).flatten()


def causal_conv1d(
    per_step: PerStep,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_state: Tensor,
    query_offsets: Tensor,
    src_blocks: Tensor,
    dst_blocks: Tensor,
    act_fn: str,
) -> Tensor:
    """Run `ops.causal_conv1d` on `x` [num_tokens, channels], and update `conv_state`.

    A token's window reads its request's earlier tokens in this step, and the rest from the state.
    """
    state_len, (num_tokens, channels) = len(weight) - 1, x.shape
    earlier = _gather_state(per_step, conv_state, src_blocks, (state_len, channels))
    window = (
        torch.cat((x, earlier.flatten(0, 1).to(x.dtype)))
        .index_select(0, per_step(_window_indices, query_offsets, state_len))
        .view(num_tokens, -1, channels)
    )
    _scatter_state(per_step, conv_state, dst_blocks, window[:, 1:])
    out = (window * weight.float()).sum(1) + (0 if bias is None else bias)
    return (out if act_fn == "identity" else activation(out, act_fn)).to(x.dtype)


class ScanInputs(NamedTuple):
    """The per-token inputs of `ssm_scan`, each [num_tokens, num_heads, ...]."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor

    def part(self, tokens: slice) -> "ScanInputs":
        """Return the inputs of a slice of the tokens."""
        return ScanInputs(*(x[tokens] for x in self))


def _unit_inverse(lower: Tensor) -> Tensor:
    """Invert I + `lower`, a strictly lower triangle, by doubling blocks along the diagonal."""
    index = torch.arange(lower.shape[-1], device=lower.device)
    inverse, size = (index[:, None] == index).to(lower.dtype), 1
    while size < len(index):
        block = floor_divide(index, size)
        joining = (block[:, None] % 2 == 1) & (block[:, None] - 1 == block)
        inverse, size = inverse - inverse @ lower.masked_fill(~joining, 0) @ inverse, 2 * size
    return inverse


def _chunked_scan(state: Tensor, inputs: ScanInputs, delta_rule: bool) -> tuple[Tensor, Tensor]:
    """Scan requests of equal length in chunks. Return the outputs and the final states.

    Terms that do not depend on the state are computed for all chunks at once.
    """
    num_reqs, num_heads = state.shape[:2]
    length = len(inputs.value) // num_reqs
    by_row = inputs.log_decay.dim() == 3
    chunk_size = min(_BY_ROW_CHUNK if by_row else _CHUNK, length)

    def chunked(x: Tensor) -> Tensor:
        """Reshape to [num_chunks, num_reqs, num_heads, chunk_size, head_size]."""
        x = (
            x.float()
            .reshape(num_reqs, length, x.shape[1], -1)
            .repeat_interleave(num_heads // x.shape[1], dim=2)
        )
        x = functional.pad(x, (0, 0, 0, 0, 0, -length % chunk_size))
        return x.unflatten(1, (-1, chunk_size)).permute(1, 0, 3, 2, 4)

    query, key, value, log_decay, beta = map(chunked, inputs)
    cum_decay, index = log_decay.cumsum(-2), torch.arange(chunk_size, device=state.device)
    later = index[:, None] < index

    def decayed_scores(x: Tensor) -> Tensor:
        """Return each token's product with the keys up to its own, as they have decayed since."""
        if not by_row:
            return x @ key.mT * (cum_decay - cum_decay.mT).masked_fill(later, -torch.inf).exp()
        # Splitting the difference into two factors would overflow, so go by distance.
        scores = torch.zeros((*x.shape[:-1], chunk_size), device=x.device)
        for distance in range(chunk_size):
            earlier, rest = slice(chunk_size - distance), slice(distance, None)
            decay = (cum_decay[..., rest, :] - cum_decay[..., earlier, :]).exp()
            products = (x[..., rest, :] * decay * key[..., earlier, :]).sum(-1, keepdim=True)
            scores[..., rest, :] += products * (index[rest, None] - distance == index)
        return scores

    updates, decayed_key = beta * value, beta * cum_decay.exp() * key
    if delta_rule:
        inverse = _unit_inverse(beta * decayed_scores(key))
        updates, decayed_key = inverse @ updates, inverse @ decayed_key
    decayed_query = query * cum_decay.exp()
    intra_scores = decayed_scores(query)
    last = cum_decay[..., -1:, :]
    state_key, chunk_decay, outs = (key * (last - cum_decay).exp()).mT, last.exp().mT, []

    state = state.float()
    for chunk, update in enumerate(updates):
        update = update - decayed_key[chunk] @ state if delta_rule else update
        outs.append(decayed_query[chunk] @ state + intra_scores[chunk] @ update)
        state = state * chunk_decay[chunk] + state_key[chunk] @ update
    return torch.cat(outs, dim=2)[:, :, :length].transpose(1, 2).flatten(0, 1), state


def _fused_delta_rule(state: Tensor, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """Run the vendor's gated delta rule on one-token requests. Return outputs and states."""
    transposed = state.mT.to(torch.bfloat16).contiguous()
    blocks = torch.arange(len(state), dtype=torch.int32, device=state.device)
    out = torch_npu.npu_recurrent_gated_delta_rule(
        *(x.contiguous() for x in inputs[:3]),
        transposed,
        beta=inputs.beta.to(torch.bfloat16).contiguous(),
        scale=1.0,
        actual_seq_lengths=torch.ones_like(blocks),
        ssm_state_indices=blocks,
        g=inputs.log_decay.float().contiguous(),
    )
    return out, transposed.mT


def ssm_scan(
    chip: Chip,
    per_step: PerStep,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    ssm_state: Tensor,
    query_start_loc: Tensor,
    src_blocks: Tensor,
    dst_blocks: Tensor,
    scale: float,
    delta_rule: bool,
    max_decode_len: int,
) -> Tensor:
    """Run `ops.ssm_scan`: update `ssm_state`, and return [num_tokens, num_heads, head_size_v]."""
    beta = log_decay.new_ones(log_decay.shape[:2]) if beta is None else beta
    inputs = ScanInputs(query, key, value, log_decay, beta)
    shape, outs = (value.shape[1], key.shape[2], value.shape[2]), []
    fits = (
        value.dtype == ssm_state.dtype == torch.bfloat16
        and log_decay.dim() == 2
        and shape[0] <= 256
        and max(shape[1:]) <= 512
    )
    is_fused = delta_rule and fits and chip.has("npu_recurrent_gated_delta_rule")

    for tokens, _, is_decode, _ in RequestBatch.without_cache(query_start_loc).runs(len(value), 1):
        state = _gather_state(
            per_step, ssm_state, src_blocks[tokens] if is_decode else src_blocks[tokens][:1], shape
        )
        # Scan drafts one token at a time, because the state after each one must be saved.
        stride = tokens.stop - tokens.start
        stride = 1 if stride <= max_decode_len and not is_decode else stride
        for start in range(tokens.start, tokens.stop, stride):
            part = inputs.part(slice(start, stop := start + stride))
            use_fused = is_fused and stride == len(state)
            out, state = (
                _fused_delta_rule(state, part)
                if use_fused
                else _chunked_scan(state, part, delta_rule)
            )
            _scatter_state(per_step, ssm_state, dst_blocks[stop - len(state) : stop], state)
            outs.append((out * scale).to(value.dtype))
    return torch.cat(outs)
