"""Sampling operators: biases, bans, penalties, temperature, min-p, top-k and top-p.

Logits are float32 [num_logits, vocab_size]. The other tensors are on the host.
"""

import torch
from torch import Tensor

from vllm_piton.ops.operator import like_first, operator

NO_TOKEN = -1
_WORD = 0xFFFFFFFF
_HASH_MULTIPLIERS = 0x7FEB352D, 0x846CA68B


def _places(logits: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return indices // logits.shape[1], indices % logits.shape[1]


@operator(mutates=("logits",))
def bias_logits(
    logits: Tensor, table_rows: Tensor, biases: Tensor, indices: Tensor, values: Tensor
) -> None:
    """Add to row r of logits the row `table_rows[r]` of `biases`, and then `values` at `indices`.

    `biases` is [n, vocab_size], and the table row -1 adds nothing. An index is row * vocab_size +
    token id, and none occurs twice.
    """
    logits[table_rows >= 0] += biases[table_rows[table_rows >= 0]]
    logits[_places(logits, indices)] += values


@operator(mutates=("logits",))
def restrict_logits(
    logits: Tensor, table_rows: Tensor, bitmasks: Tensor, indices: Tensor, values: Tensor
) -> None:
    """Mask row r of logits with `bitmasks[table_rows[r]]`, and then put `values` at `indices`.

    `bitmasks` is int32 [n, vocab_size / 32 rounded up]. A clear bit i sets the logit of token i to
    minus infinity. The other arguments are as for `bias_logits`, but an index may occur again with
    the same value.
    """
    token_ids = torch.arange(logits.shape[1])
    for row, table_row in zip(logits, table_rows.tolist(), strict=True):
        if table_row >= 0:
            row[bitmasks[table_row, token_ids // 32] >> token_ids % 32 & 1 == 0] = -torch.inf
    logits[_places(logits, indices)] = values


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


@operator(like_first)
def processed_logits(
    logits: Tensor,
    token_ids: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
) -> Tensor:
    """Return the logits that `sample` sampled `token_ids` from: scaled, and with its cuts.

    `token_ids` [num_logits] is on the device. Those tokens are never cut, since at the very edge of
    top-p a kernel's rounding may keep one token more. A row with temperature 0 stays as it is.
    """
    is_random = temperature > 0
    temperature = temperature.where(is_random, 1)
    is_cut = unnormalized_probs(logits, temperature, top_k, top_p, min_p) == 0
    is_cut.scatter_(1, token_ids[:, None], False)
    return (logits / temperature[:, None]).masked_fill(is_cut & is_random[:, None], -torch.inf)


def hash32(word: Tensor) -> Tensor:
    """Apply a bijection of 32-bit words: Chris Wellons's lowbias32."""
    word = word & _WORD
    word = (word ^ word >> 16) * _HASH_MULTIPLIERS[0] & _WORD
    word = (word ^ word >> 15) * _HASH_MULTIPLIERS[1] & _WORD
    return word ^ word >> 16


def noise_seeds(seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return two 32-bit words [num_logits, 1], which seed each token id's sampling noise."""
    low = hash32(seeds + 0x9E3779B9)
    high = hash32(seeds >> 32 ^ low)
    inner = hash32(low ^ hash32(positions + high))[:, None]
    return inner, hash32(high[:, None] + inner)


def _exponential_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    inner, outer = noise_seeds(seeds, positions)
    bits = hash32(hash32(torch.arange(vocab_size) + inner) ^ outer)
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
    A device may have a hash of its own.
    """
    weights = unnormalized_probs(logits, temperature, top_k, top_p, min_p)
    sampled = (weights / _exponential_noise(seeds, positions, logits.shape[1])).argmax(-1)
    token_ids = torch.where(temperature > 0, sampled, logits.argmax(-1))
    return torch.where(logits.amax(-1) > -torch.inf, token_ids, NO_TOKEN)
