"""Sampling operators: penalties, temperature, min-p, top-k and top-p.

Logits are float32 [num_logits, vocab_size]. The other tensors are on the host.
"""

import torch
from torch import Tensor

from vllm_piton.ops.operator import operator

NO_TOKEN = -1
_WORD = 0xFFFFFFFF
HASH_MULTIPLIERS = 0x7FEB352D, 0x846CA68B


@operator(mutates=("logits",))
def penalize(logits: Tensor, token_ids: Tensor, history_offsets: Tensor, penalties: Tensor) -> None:
    """Apply repetition, frequency and presence `penalties` [num_logits, 3] to logits, in place.

    `token_ids` is a flat vector of the requests' tokens. Each row of `history_offsets` [num_logits,
    3] says where in it a prompt starts, where its output starts, and where that ends. Only the
    repetition penalty counts the prompt.
    """
    for row, (start, generated, end), (repetition, frequency, presence) in zip(
        logits, history_offsets.tolist(), penalties, strict=True
    ):
        seen = token_ids[start:end].unique()
        row[seen] = torch.where(row[seen] > 0, row[seen] / repetition, row[seen] * repetition)
        output_ids, counts = token_ids[generated:end].unique(return_counts=True)
        row[output_ids] -= frequency * counts + presence


def unnormalized_probs(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    """Return unnormalized probabilities [num_logits, vocab_size] after min-p, top-k and top-p.

    Each sampling parameter is [num_logits]. Ties at a cut are kept.
    """
    logits = logits.clamp(max=torch.finfo(logits.dtype).max)
    weights = ((logits - logits.amax(-1, keepdim=True)) / temperature[:, None]).exp()
    weights = weights * (weights >= min_p[:, None])

    ranked = weights.sort(descending=True).values.double()
    vocab_size = logits.shape[1]
    kth = torch.where(top_k > 0, top_k, vocab_size).clamp(max=vocab_size)[:, None] - 1
    ranked = ranked * (ranked >= ranked.gather(1, kth))

    mass = ranked.cumsum(-1)
    last = (mass < top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True)
    last = torch.where(top_p[:, None] < 1, last, kth)
    return weights * (weights >= ranked.gather(1, last))


def _hash(word: Tensor) -> Tensor:
    """Apply a bijection of 32-bit words: Chris Wellons's lowbias32."""
    word = word & _WORD
    word = (word ^ word >> 16) * HASH_MULTIPLIERS[0] & _WORD
    word = (word ^ word >> 15) * HASH_MULTIPLIERS[1] & _WORD
    return word ^ word >> 16


def noise_seeds(seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return two 32-bit words [num_logits, 1], which seed each token id's sampling noise."""
    low = _hash(seeds + 0x9E3779B9)
    high = _hash(seeds >> 32 ^ low)
    inner = _hash(low ^ _hash(positions + high))[:, None]
    return inner, _hash(high[:, None] + inner)


def _exponential_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    inner, outer = noise_seeds(seeds, positions)
    bits = _hash(_hash(torch.arange(vocab_size) + inner) ^ outer)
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
    """Sample one token id from each row, or NO_TOKEN if the row holds a NaN or allows no token.

    `logits` is [num_logits, vocab_size]. The other arguments and the result are [num_logits].

    Each token id has exponentially distributed noise, which is a hash of the seed, the position and
    the id. The highest probability over noise wins. So sampling needs no generator state, and two
    similar distributions mostly give the same token. At temperature 0 the first highest logit wins.
    """
    weights = unnormalized_probs(logits, temperature, top_k, top_p, min_p)
    sampled = (weights / _exponential_noise(seeds, positions, logits.shape[1])).argmax(-1)
    token_ids = torch.where(temperature > 0, sampled, logits.argmax(-1))
    return torch.where(logits.amax(-1) > -torch.inf, token_ids, NO_TOKEN)
