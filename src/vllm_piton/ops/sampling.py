"""Operators on float32 logits [rows, vocabulary]. The other tensors are on the host."""

import torch
from torch import Tensor

from vllm_piton.ops.operator import operator

NO_TOKEN = -1
_WORD = 0xFFFFFFFF
HASH_MULTIPLIERS = 0x7FEB352D, 0x846CA68B


@operator(mutates=("logits",))
def penalize(logits: Tensor, tokens: Tensor, spans: Tensor, penalties: Tensor) -> None:
    """Applies each row's (repetition, frequency, presence) penalties.

    A span is three offsets into `tokens`: where a row's history starts, where its generated part
    starts, and where it ends. Only the repetition penalty counts the prompt.
    """
    for row, (start, generated, end), (repetition, frequency, presence) in zip(
        logits, spans.tolist(), penalties, strict=True
    ):
        seen = tokens[start:end].unique()
        row[seen] = torch.where(row[seen] > 0, row[seen] / repetition, row[seen] * repetition)
        made, counts = tokens[generated:end].unique(return_counts=True)
        row[made] -= frequency * counts + presence


def unnormalized_probs(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    """Unnormalised probabilities after min-p, top-k and top-p. Ties at a cut are all kept."""
    logits = logits.clamp(max=torch.finfo(logits.dtype).max)
    weights = ((logits - logits.amax(-1, keepdim=True)) / temperature[:, None]).exp()
    weights = weights * (weights >= min_p[:, None])

    ranked = weights.sort(descending=True).values.double()
    vocabulary = logits.shape[1]
    kth = torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary)[:, None] - 1
    ranked = ranked * (ranked >= ranked.gather(1, kth))

    mass = ranked.cumsum(-1)
    last = (mass < top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True)
    last = torch.where(top_p[:, None] < 1, last, kth)
    return weights * (weights >= ranked.gather(1, last))


def _mixed(word: Tensor) -> Tensor:
    """A bijection of 32-bit words: Chris Wellons's lowbias32."""
    word = word & _WORD
    word = (word ^ word >> 16) * HASH_MULTIPLIERS[0] & _WORD
    word = (word ^ word >> 15) * HASH_MULTIPLIERS[1] & _WORD
    return word ^ word >> 16


def noise_seeds(seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Two 32-bit words [rows, 1], which each token's hash starts from."""
    low = _mixed(seeds + 0x9E3779B9)
    high = _mixed(seeds >> 32 ^ low)
    inner = _mixed(low ^ _mixed(positions + high))[:, None]
    return inner, _mixed(high[:, None] + inner)


def _exponential_times(seeds: Tensor, positions: Tensor, vocabulary: int) -> Tensor:
    inner, outer = noise_seeds(seeds, positions)
    bits = _mixed(_mixed(torch.arange(vocabulary) + inner) ^ outer)
    return -torch.log1p(-((bits >> 1).double() + 0.5) / 2**31)


@operator(lambda logits, *_: logits.new_empty(logits.shape[0], dtype=torch.int64))
def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    seeds: Tensor,
    positions: Tensor,
) -> Tensor:
    """Draws one token a row, or NO_TOKEN where a row holds a NaN or allows none.

    Each token has an exponentially distributed time that is a hash of the seed, the position and
    the token, and the highest weight over time wins. So a draw needs no state, and two similar
    distributions mostly draw the same token. At temperature 0 the first highest logit wins.
    """
    weights = unnormalized_probs(logits, temperature, top_k, top_p, min_p)
    drawn = (weights / _exponential_times(seeds, positions, logits.shape[1])).argmax(-1)
    tokens = torch.where(temperature > 0, drawn, logits.argmax(-1))
    return torch.where(logits.amax(-1) > -torch.inf, tokens, NO_TOKEN)
