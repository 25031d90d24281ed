"""The emulated gated delta rule (SSM decode) and hyper-connection (mHC) operators."""

import torch

from tests.support.ascend.operators.vendor import HALVES, nothing, vendor
from tests.support.ascend.state import npu_state, require

_A5 = 260


@vendor(
    "npu_recurrent_gated_delta_rule",
    dense=["query", "key", "value", "state", "beta", "g"],
    writes=["state"],
)
def recurrent_gated_delta_rule(
    query, key, value, state, beta, scale, actual_seq_lengths, ssm_state_indices, g
):
    require(npu_state.soc_version != _A5, "it is not documented for the A5")
    require({x.dtype for x in (query, key, value, state, beta)} == {torch.bfloat16}, "bfloat16")
    require(
        g.dtype == torch.float32 and g.shape == beta.shape == value.shape[:2],
        "a gate for each head",
    )
    require(
        state.shape[1:] == (*value.shape[1:], key.shape[2]) and len(state) >= len(value),
        "the states",
    )
    require(actual_seq_lengths.tolist() == [1] * len(value), "only one-token requests are emulated")
    group, out = value.shape[1] // key.shape[1], torch.empty_like(value)
    for token, block in enumerate(ssm_state_indices.tolist()):
        q, k = (x[token].double().repeat_interleave(group, 0)[..., None] for x in (query, key))
        decayed = state[block].double() * g[token, :, None, None].exp()
        state[block] = new = (
            decayed + beta[token, :, None, None] * (value[token, ..., None] - decayed @ k) @ k.mT
        )
        out[token] = (new @ q)[..., 0] * scale
    return out


def _require_streams(x):
    require(npu_state.soc_version == _A5, "only the A5 has hyper-connections")
    require(x.dim() == 3 and x.shape[1] in (4, 6, 8), "the number of streams")


@vendor("npu_mhc_pre")
def mhc_pre(x, phi, alpha, bias, norm_eps, hc_eps):
    _require_streams(x)
    n, flat = x.shape[1], x.flatten(1).double()
    require(x.dtype in HALVES and x.shape[2] % 16 == 0, "16-bit streams")
    require(
        {parameter.dtype for parameter in (phi, alpha, bias)} == {torch.float32},
        "float32 parameters",
    )
    mixed = flat / ((flat**2).mean(1, keepdim=True) + norm_eps).sqrt() @ phi.double().T
    h = mixed * alpha.repeat_interleave(torch.tensor([n, n, n * n])) + bias
    inward = torch.einsum("tn,tnd->td", h[:, :n].sigmoid() + hc_eps, x.double())
    results = 2 * h[:, n : 2 * n].sigmoid().float(), h[:, 2 * n :].float().reshape(-1, n, n)
    return inward.to(x.dtype), *results, nothing(), nothing(), nothing()


@vendor("npu_mhc_sinkhorn")
def mhc_sinkhorn(x, eps, num_iters):
    _require_streams(x)
    require(x.dtype == torch.float32 and 1 <= num_iters <= 100, "float32, and the iterations")
    x = x.softmax(-1) + eps
    x = x / (x.sum(-2, keepdim=True) + eps)
    for _ in range(num_iters - 1):
        x = x / (x.sum(-1, keepdim=True) + eps)
        x = x / (x.sum(-2, keepdim=True) + eps)
    return x, nothing(), nothing()


@vendor("npu_mhc_post")
def mhc_post(x, h_res, h_out, h_post):
    _require_streams(x)
    require(h_res.dtype == h_post.dtype == torch.float32 and h_out.dtype == x.dtype, "the types")
    kept = torch.einsum("tij,tid->tjd", h_res.double(), x.double())
    return (kept + torch.einsum("tn,td->tnd", h_post, h_out.float())).to(x.dtype).contiguous()
