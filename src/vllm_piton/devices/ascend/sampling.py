"""Sampling on Ascend: penalties, temperature, min-p, top-k and top-p.

It uses no 64-bit arithmetic on the NPU, yet a seed samples the same token as on the CPU.
"""

import numpy as np
import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.ops.sampling import HASH_MULTIPLIERS, NO_TOKEN, noise_seeds

_MAX_FUSED_TOP_K = 1024


def penalize(logits: Tensor, tokens: Tensor, spans: Tensor, penalties: Tensor) -> None:
    """Apply repetition, frequency and presence penalties to `logits` in place.

    The host counts the tokens, so the NPU touches only the logits of tokens that have occurred.
    """
    history, seen, factors = tokens.numpy(), [], []
    for row, ((start, generated, end), (repetition, frequency, presence)) in enumerate(
        zip(spans.tolist(), penalties.tolist(), strict=True)
    ):
        unique_ids, inverse = np.unique(history[start:end], return_inverse=True)
        counts = np.bincount(inverse[generated - start :], minlength=len(unique_ids))
        seen.append(np.stack((np.full_like(unique_ids, row), unique_ids)))
        cost = np.where(counts > 0, frequency * counts + presence, 0)
        factors.append(np.stack((np.full_like(cost, repetition), cost)))
    rows, columns = torch.from_numpy(np.hstack(seen)).long().to(logits.device)
    repetition, cost = torch.from_numpy(np.hstack(factors)).float().to(logits.device)
    old = logits[rows, columns]
    logits[rows, columns] = torch.where(old > 0, old / repetition, old * repetition) - cost


def _shifted(words: Tensor, bits: int) -> Tensor:
    """Shift int32 `words` right logically, as if they were unsigned."""
    return words >> bits & (1 << 32 - bits) - 1


def _mixed(words: Tensor) -> Tensor:
    for bits, multiplier in zip((16, 15), HASH_MULTIPLIERS, strict=True):
        words = (words ^ _shifted(words, bits)) * int(np.uint32(multiplier).astype(np.int32))
    return words ^ _shifted(words, 16)


def _exponential_noise(seeds: Tensor, positions: Tensor, like: Tensor) -> Tensor:
    """Return Exp(1) noise in the shape of `like`, hashed from seed, position and token ID."""
    inner, outer = torch.stack(noise_seeds(seeds, positions)).int().to(like.device)
    tokens = torch.arange(like.shape[1], dtype=torch.int32, device=like.device)
    bits = _mixed(_mixed(tokens + inner) ^ outer)
    return -torch.log1p((_shifted(bits, 1).float() + 0.5) * -(2.0**-31))


def _top_k_top_p_threshold(chip: Chip, logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Return the lowest logit that top-k and top-p keep, [num_logits, 1]. Ties are kept too."""
    vocab_size, device = logits.shape[1], logits.device
    top_k = top_k.where(top_k > 0, vocab_size).clamp(max=vocab_size)
    max_top_k = int(top_k.max())
    if max_top_k <= _MAX_FUSED_TOP_K and chip.has("npu_top_k_top_p"):
        kept = torch_npu.npu_top_k_top_p(logits, top_p.to(device), top_k.int().to(device))
        return kept.masked_fill(kept == -torch.inf, 0).amin(-1, keepdim=True)
    kth, top_p = top_k[:, None].to(device) - 1, top_p[:, None].to(device)
    ranked = logits.sort(descending=True).values
    mass = (ranked.exp() * (ranked >= ranked.gather(1, kth))).cumsum(-1)
    last = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
    return ranked.gather(1, last.where(top_p < 1, kth))


def sample(
    chip: Chip,
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    seeds: Tensor,
    positions: Tensor,
) -> Tensor:
    """Sample a token ID from each row of `logits` [num_logits, vocab_size].

    The sampling parameters are host tensors. Temperature 0 is greedy, and a row without a valid
    logit gives `NO_TOKEN`.
    """
    max_logits, tokens = logits.amax(-1), logits.argmax(-1)
    if (random := temperature > 0).any():
        temperatures, log_min_p = torch.stack((temperature, min_p.log()))[..., None].to(
            logits.device
        )
        largest = torch.finfo(logits.dtype).max
        shifted = logits.clamp(max=largest) - max_logits.clamp(max=largest)[:, None]
        scaled = shifted / temperatures.where(temperatures > 0, 1)
        scaled = scaled.masked_fill(scaled < log_min_p, -torch.inf)
        if (random & ((top_k > 0) | (top_p < 1))).any():
            threshold = _top_k_top_p_threshold(chip, scaled, top_k.where(random, 1), top_p)
            scaled = scaled.masked_fill(scaled < threshold, -torch.inf)
        sampled = (scaled.exp() / _exponential_noise(seeds, positions, logits)).argmax(-1)
        tokens = sampled.where(temperatures[:, 0] > 0, tokens)
    return tokens.where(max_logits > -torch.inf, NO_TOKEN)
