"""SSM operators, for Mamba, gated delta nets and linear attention: the convolution and the scan.

Each row of `conv_state` or `ssm_state` is a block of the state cache, and begins with one state. A
request starts from the state in the block that `src_blocks` gives for its first token, or from
zeros if that is -1. The state after a token is stored in its block of `dst_blocks`, unless that is
-1.
"""

import torch
from torch import Tensor

from vllm_piton.ops.activation import ACTIVATIONS
from vllm_piton.ops.attention import query_slices
from vllm_piton.ops.operator import like_first, operator


def _load_state(state_cache: Tensor, src_block: Tensor, *shape: int) -> Tensor:
    state = (
        state_cache[src_block, : torch.Size(shape).numel()].view(shape).to(torch.float32, copy=True)
    )
    return state if src_block >= 0 else state.zero_()


def _store_state(state_cache: Tensor, dst_block: Tensor, state: Tensor) -> None:
    if dst_block >= 0:
        state_cache[dst_block, : state.numel()] = state.flatten()


@operator(like_first, mutates=["conv_state"])
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_state: Tensor,
    query_offsets: Tensor,
    src_blocks: Tensor,
    dst_blocks: Tensor,
    act_fn: str,
) -> Tensor:
    """Return the depthwise causal convolution of x [num_tokens, channels].

    The last row of `weight` [kernel_size, channels] multiplies the current token. A state is the
    latest kernel_size - 1 inputs. `query_offsets` counts each request's tokens in this step from 0.
    `act_fn` names an activation, or is "identity".
    """
    out = torch.empty(x.shape, device=x.device)
    for token, current in enumerate(x.float()):
        if query_offsets[token] == 0:
            latest = _load_state(conv_state, src_blocks[token], len(weight) - 1, len(current))
        window = torch.cat((latest, current[None]))
        out[token], latest = (window * weight).sum(0) + (0 if bias is None else bias), window[1:]
        _store_state(conv_state, dst_blocks[token], latest)
    return (out if act_fn == "identity" else ACTIVATIONS[act_fn](out)).to(x.dtype)


@operator(lambda query, key, value, *_: like_first(value), mutates=["ssm_state"])
def ssm_scan(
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
    """Scan the tokens through an SSM state S [num_heads, key head size, value head size].

    Query, key, value and the result are [num_tokens, heads, head size]. `log_decay` and `beta` are
    [num_tokens, num_heads]. With one more dimension, `log_decay` has a value for each row of S.

    At each token, S decays by exp(log_decay) and gains the outer product of the key with beta *
    value. Under the `delta_rule`, key @ S is first subtracted from the value. The output is scale *
    query @ S. Several value heads may share a query and a key.

    A request with more than `max_decode_len` tokens has a `dst_blocks` entry only for its last.
    """
    num_heads, out = value.shape[1], torch.empty(value.shape, device=value.device)
    queries, keys = (
        x.float().repeat_interleave(num_heads // x.shape[1], dim=1) for x in (query, key)
    )
    for tokens in query_slices(len(value), query_start_loc):
        state = _load_state(
            ssm_state, src_blocks[tokens.start], num_heads, key.shape[2], value.shape[2]
        )
        for token in range(tokens.start, tokens.stop):
            state = state * log_decay[token].float().exp().view(num_heads, -1, 1)
            update = value[token].float() - delta_rule * torch.einsum(
                "hk,hkv->hv", keys[token], state
            )
            if beta is not None:
                update = update * beta[token, :, None]
            state = state + keys[token, :, :, None] * update[:, None]
            out[token] = torch.einsum("hk,hkv->hv", queries[token], state) * scale
            _store_state(ssm_state, dst_blocks[token], state)
    return out.to(value.dtype)
