"""Sampling on Ascend: biases, bans, penalties, temperature, min-p, top-k and top-p.

Each kernel launches a fixed number of operators, whatever the batch. It brings its host arguments
to the NPU in one copy, and never waits for it. None shifts bits, which would run on the AICPU.
"""

from functools import cache, cached_property

import numpy as np
import torch
import torch_npu
from torch import Tensor

from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.ascend.copies import AscendCopies
from vllm_piton.ops.sampling import NO_TOKEN, hash32, noise_seeds

_LARGEST = torch.finfo(torch.float32).max
# Within these bounds, a model's logits divided by the temperature neither overflow nor give NaN.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-30, 1e30
# A greedy row among random ones takes this, which sets any two logits clearly apart.
_GREEDY_TEMPERATURE = 2.0**-20
# Takes an int32 to within -0.5 and 0.5, by a margin that an inexact logarithm cannot round to 0.
_TO_HALF = (1 - 2.0**-20) * 2.0**-32


def _flat(logits: Tensor) -> Tensor:
    """View logits as one column, with any gaps between rows. Indexing a strided view copies it."""
    num_logits, vocab_size = logits.shape
    return logits.as_strided(((num_logits - 1) * logits.stride(0) + vocab_size, 1), (1, 1))


def _flat_indices(logits: Tensor, indices: Tensor) -> Tensor:
    """Convert indices of the form row * vocab_size + token id to those of `_flat`."""
    return (indices + indices // logits.shape[1] * (logits.stride(0) - logits.shape[1])).int()


def _scatter(logits: Tensor, flat_indices: Tensor, values: Tensor) -> None:
    torch_npu.npu_scatter_nd_update_(_flat(logits), flat_indices[:, None], values.view(-1, 1))


def _sorted_cut(scaled: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """Do what `npu_top_k_top_p` does, on a chip without it."""
    rising = scaled.sort().values
    if top_k is not None:
        kth = rising.gather(1, (scaled.shape[1] - top_k)[:, None])
        rising.masked_fill_(rising < kth, -torch.inf)
        scaled.masked_fill_(scaled < kth, -torch.inf)
    if top_p is not None:
        is_cut = rising.softmax(-1).cumsum(-1)[:, :-1] <= 1 - top_p[:, None]
        lowest = rising.gather(1, is_cut.sum(-1, keepdim=True, dtype=torch.float32).int())
        scaled.masked_fill_(scaled < lowest, -torch.inf)
    return scaled


class AscendSampling:
    """The kernels of `ops/sampling.py`, each under its operator's name."""

    def __init__(self, chip: Chip, copies: AscendCopies) -> None:
        self._chip, self._upload = chip, copies.upload
        self._token_hashes = cache(lambda size: copies.upload(hash32(torch.arange(size)).int())[0])

    @cached_property
    def _bit_values(self) -> Tensor:
        return self._upload((1 << torch.arange(32)).int())[0]

    @cached_property
    def _no_token_and_minus_inf(self) -> list[Tensor]:
        """As tensors: CANN fills int64, and compares with an infinite scalar, on the AICPU."""
        return list(self._upload(torch.tensor([NO_TOKEN]), torch.tensor([-torch.inf])))

    def bias_logits(
        self, logits: Tensor, table_rows: Tensor, biases: Tensor, indices: Tensor, values: Tensor
    ) -> None:
        """Run `ops.bias_logits`."""
        if len(biases):
            rows, table = self._upload(
                table_rows + 1, torch.cat((torch.zeros_like(biases[:1]), biases))
            )
            logits += table.index_select(0, rows)
        if len(indices):
            indices, values = self._upload(_flat_indices(logits, indices), values)
            _scatter(logits, indices, _flat(logits).index_select(0, indices)[:, 0] + values)

    def restrict_logits(
        self, logits: Tensor, table_rows: Tensor, bitmasks: Tensor, indices: Tensor, values: Tensor
    ) -> None:
        """Run `ops.restrict_logits`."""
        if len(bitmasks):
            allow_all = torch.full_like(bitmasks[:1], -1)
            rows, table = self._upload(table_rows + 1, torch.cat((allow_all, bitmasks)))
            bits = table.index_select(0, rows)[..., None] & self._bit_values
            logits.masked_fill_((bits == 0).flatten(1)[:, : logits.shape[1]], -torch.inf)
        if len(indices):
            _scatter(logits, *self._upload(_flat_indices(logits, indices), values))

    def penalize(
        self, logits: Tensor, token_ids: Tensor, history_offsets: Tensor, penalties: Tensor
    ) -> None:
        """Run `ops.penalize`. The host counts, so the NPU touches only the tokens that occur."""
        starts, generated, ends = history_offsets.numpy().T
        rows = np.repeat(np.arange(len(logits)), ends - starts)
        places = np.arange(len(rows)) + (ends - np.cumsum(ends - starts))[rows]
        if not len(rows):
            return
        # The lowest bit marks a generated token. A plain sort is much faster than numpy's inverse.
        keys = 2 * (rows * logits.stride(0) + token_ids.numpy()[places])
        keys = np.sort(keys + (places >= generated[rows]))
        firsts = np.flatnonzero(np.diff(keys >> 1, prepend=-1))
        indices, counts = keys[firsts] >> 1, np.add.reduceat(keys & 1, firsts)
        repetition, frequency, presence = penalties.numpy()[indices // logits.stride(0)].T
        costs = np.where(counts > 0, frequency * counts + presence, 0).astype(np.float32)
        flat, factor, cost = self._upload(
            *map(torch.from_numpy, (indices.astype(np.int32), repetition, costs))
        )
        old = _flat(logits).index_select(0, flat)[:, 0]
        _scatter(logits, flat, torch.where(old < 0, old * factor, old / factor) - cost)

    def sample(
        self,
        logits: Tensor,
        temperature: Tensor,
        top_k: Tensor,
        top_p: Tensor,
        min_p: Tensor,
        seeds: Tensor,
        positions: Tensor,
    ) -> Tensor:
        """Run `ops.sample`, with a hash of two operators in place of the reference's twenty.

        Each token id has a fixed hash. That is combined with two words from the seed and the
        position by an xor and an odd multiplier. A greedy row's multiplier is 0, for no noise.
        """
        is_random, (no_token, minus_inf) = temperature > 0, self._no_token_and_minus_inf
        if not is_random.any():
            highest, token_ids = logits.max(-1)
            return torch.where(highest > minus_inf, token_ids, no_token)
        inner, outer = noise_seeds(seeds, positions)
        words = inner.int(), ((outer | 1) * is_random[:, None]).int(), torch.tensor([0.5])
        temperature = temperature.where(is_random, _GREEDY_TEMPERATURE)
        scaled, (inner, outer, half) = self._cut(
            logits, is_random, temperature, top_k, top_p, min_p, *words
        )
        bits = (self._token_hashes(logits.shape[1]) ^ inner).mul_(outer)
        negative_noise = torch.add(half, bits, alpha=_TO_HALF).log_()
        del bits
        lowest, token_ids = scaled.softmax(-1).div_(negative_noise).min(-1)
        return torch.where(lowest.isnan(), no_token, token_ids)

    def processed_logits(
        self, logits: Tensor, token_ids: Tensor, temperature: Tensor, *cutoffs: Tensor
    ) -> Tensor:
        """Run `ops.processed_logits`. `cutoffs` are top_k, top_p and min_p."""
        is_random = temperature > 0
        temperature = temperature.where(is_random, 1)
        scaled, (divisor,) = self._cut(logits, is_random, temperature, *cutoffs, temperature)
        is_sampled = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device).eq(
            token_ids.int()[:, None]
        )
        return torch.where(is_sampled, logits / divisor[:, None], scaled)

    def _cut(
        self, logits: Tensor, is_random: Tensor, temperature: Tensor, *rest: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the scaled logits after the random rows' cuts.

        `rest` is top_k, top_p and min_p, and then host tensors to upload in the same copy. Those
        are returned too.
        """
        (top_k, top_p, min_p, *others), vocab_size = rest, logits.shape[1]
        top_k = top_k.where(is_random & (top_k > 0), vocab_size).clamp(max=vocab_size).int()
        top_p, min_p = top_p.where(is_random, 1), min_p * is_random
        divisor = temperature.clamp(_MIN_TEMPERATURE, _MAX_TEMPERATURE)[:, None]
        divisor, k, p, log_min_p, *others = self._upload(
            divisor, top_k, top_p, min_p.log()[:, None], *others
        )
        scaled = (logits / divisor).clamp_(max=_LARGEST)
        if min_p.any():
            scaled.masked_fill_(scaled < scaled.amax(-1, keepdim=True) + log_min_p, -torch.inf)
        used_k, used_p = k if (top_k < vocab_size).any() else None, p if (top_p < 1).any() else None
        if used_k is None and used_p is None:
            return scaled, others
        if self._chip.has("npu_top_k_top_p"):
            return torch_npu.npu_top_k_top_p(scaled, used_p, used_k), others
        return _sorted_cut(scaled, used_k, used_p), others
