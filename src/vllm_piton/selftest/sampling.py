"""Self-tests of the sampler: biases, bans, penalties, and the tokens that `ops.sample` picks.

A device may have a noise hash of its own, so a random row's token is not compared with the
reference's. It must be one that the reference could pick, and be picked as often.
"""

import math
from collections.abc import Sequence
from itertools import cycle, islice

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.ops.sampling import unnormalized_probs
from vllm_piton.selftest.calls import signature
from vllm_piton.selftest.compare import Bench, Outcome, Pair, on_host

_VOCAB_SIZE = 3000
_TEMPERATURES = 0.0, 0.7, 1.0, 1.6, 0.3
# The values of top_k, top_p and min_p that a batch's rows take in turn. A device may leave out a
# cut that no row asks for, so each cut comes alone, and then with the others.
_CUTS = (
    ([0], [1.0], [0.0]),
    ([1, 20, 1000], [1.0], [0.0]),
    ([0], [0.9, 0.4, 1.0], [0.0]),
    ([0], [1.0], [0.05, 0.3]),
    ([0, 50, 2000], [1.0, 0.9, 0.4, 0.95], [0.0] * 6 + [0.05]),
)
_NUM_SAMPLES = 8192
# How often a correct sampler may exceed the bound of `frequencies` for one distribution.
_FALSE_ALARM_RATE = 1e-9


def _logits(bench: Bench, num_logits: int, vocab_size: int = _VOCAB_SIZE) -> Tensor:
    """Return float32 logits. They have no ties, which devices may treat differently at a cut."""
    return 2 * torch.randn(num_logits, vocab_size, generator=bench.generator)


def _options(num_logits: int, *choices: Sequence[float]) -> list[Tensor]:
    return [torch.tensor(list(islice(cycle(values), num_logits))) for values in choices]


def _keys(num_logits: int) -> tuple[Tensor, Tensor]:
    """Return each row's seed and position."""
    return torch.arange(num_logits) * 0x123456789AB - 99, torch.arange(num_logits) * 7


def _sampled(bench: Bench, logits: Tensor, *host_args: Tensor) -> Tensor:
    with bench.calling(signature("sample", [logits])):
        return ops.sample(bench.both(logits).on_device, *host_args).cpu()


def _padded(bench: Bench, logits: Tensor) -> tuple[Pair, Pair]:
    """Return the logits in a wider buffer, as a padded `lm_head` leaves them, and that buffer."""
    buffers = bench.both(torch.cat((logits, logits[:, :12]), dim=1))
    return Pair(*(x[:, : logits.shape[1]] for x in buffers)), buffers


def _sparse_edits(bench: Bench, logits: Tensor) -> tuple[Tensor, Tensor]:
    indices = torch.randperm(logits.numel(), generator=bench.generator)[:40]
    return indices, torch.randn(len(indices), generator=bench.generator)


def bias_logits(bench: Bench) -> Outcome:
    """Check biases from a table, and at single tokens."""
    values = _logits(bench, 4, 500)
    logits, buffers = _padded(bench, values)
    edits = torch.tensor([1, -1, 0, 1]).int(), _logits(bench, 2, 500), *_sparse_edits(bench, values)
    bench.run(ops.bias_logits, logits, *map(on_host, edits))
    return bench.compare([buffers], dtype=torch.float32)


def restrict_logits(bench: Bench) -> Outcome:
    """Check a grammar's bitmasks, and bans and overrides at single tokens."""
    values = _logits(bench, 4, 500)
    logits, buffers = _padded(bench, values)
    bitmasks = torch.randint(-(2**31), 2**31, (2, 16), generator=bench.generator).int()
    indices, overrides = _sparse_edits(bench, values)
    overrides[::2] = -torch.inf
    edits = torch.tensor([1, -1, 0, 1]).int(), bitmasks, indices, overrides
    bench.run(ops.restrict_logits, logits, *map(on_host, edits))
    return bench.compare([buffers], dtype=torch.float32)


def penalize(bench: Bench) -> Outcome:
    """Check the repetition, frequency and presence penalties."""
    logits, buffers = _padded(bench, _logits(bench, 3, 500))
    tokens = torch.randint(40, (90,), generator=bench.generator).int()
    spans = torch.tensor([[0, 20, 60], [60, 60, 60], [60, 85, 90]]).int()
    penalties = torch.tensor([[1.3, 0.2, 0.7], [1, 0, 0], [0.8, -0.1, 0.5]])
    bench.run(ops.penalize, logits, *map(on_host, (tokens, spans, penalties)))
    return bench.compare([buffers], dtype=torch.float32)


def processed_logits(bench: Bench) -> Outcome:
    """Check the scaled and cut logits, from which processed logprobs are computed."""
    logits, results = _logits(bench, 10), []
    for cuts in _CUTS:
        options = map(on_host, _options(len(logits), _TEMPERATURES, *cuts))
        # The least likely token stands for one that was sampled at the very edge of a cut.
        results.append(bench.run(ops.processed_logits, logits, logits.argmin(-1), *options))
    return bench.compare(results, dtype=torch.float32)


def greedy(bench: Bench) -> Outcome:
    """Check greedy rows, alone and among random ones. Of equal logits the first wins."""
    logits, results = _logits(bench, 12), []
    logits[0, [70, 1900, 2999]] = 20
    for temperatures, cuts in (([0.0], _CUTS[0]), ([0.0, 1.0], _CUTS[0]), ([0.0, 1.0], _CUTS[-1])):
        host_args = *_options(len(logits), temperatures, *cuts), *_keys(len(logits))
        tokens = bench.run(ops.sample, logits, *map(on_host, host_args))
        results.append(Pair(*(x[:: len(temperatures)] for x in tokens)))
    return bench.compare(results)


def extremes(bench: Bench) -> Outcome:
    """Check rows with one answer: NaNs, bans, infinite logits and extreme temperatures."""
    logits, results = _logits(bench, 7), []
    logits[0], logits[1, 5], logits[2] = -torch.inf, torch.nan, torch.nan
    logits[3, 77] = torch.inf
    logits[4:6, :-1] = -torch.inf
    for temperatures in ([0.0], [0.0, 1.0], [1.0, 0.0, 0.5, 0.5, 3e38, 1e-38, 1e-38]):
        for cuts in (_CUTS[0], ([50], [0.9], [0.05])):
            options = _options(len(logits), temperatures, *cuts)
            tokens = bench.run(ops.sample, logits, *map(on_host, (*options, *_keys(len(logits)))))
            results.append(tokens)
    return bench.compare(results)


def support(bench: Bench) -> Outcome:
    """Count the sampled tokens that top-k, top-p or min-p rule out."""
    logits, num_wrong = _logits(bench, 120), 0
    for cuts in _CUTS[1:]:
        options = _options(len(logits), _TEMPERATURES[1:], *cuts)
        tokens = _sampled(bench, logits, *options, *_keys(len(logits)))
        is_sampled = torch.arange(_VOCAB_SIZE) == tokens[:, None]
        is_allowed = unnormalized_probs(logits, *options) > 0
        num_wrong += len(logits) - int((is_sampled & is_allowed).sum())
    return Outcome(num_wrong, 0)


def frequencies(bench: Bench) -> Outcome:
    """Compare the tokens' frequencies, over seeds and over positions, with their probabilities.

    The error is the largest gap between the two cumulative distributions, likeliest token first.
    The bound is that of the Dvoretzky-Kiefer-Wolfowitz inequality.
    """
    row, errors = _logits(bench, 1, 128), []
    varying, fixed = torch.arange(_NUM_SAMPLES), torch.full((_NUM_SAMPLES,), 5)
    for values, keys in (
        ((1.0, 0, 1.0, 0.0), (varying, fixed)),
        ((0.7, 0, 1.0, 0.0), (fixed, varying)),
        ((1.6, 30, 0.9, 0.02), (varying, varying)),
    ):
        options = _options(_NUM_SAMPLES, *([value] for value in values))
        tokens = _sampled(bench, row.repeat(_NUM_SAMPLES, 1), *options, *keys)
        weights, ranked = unnormalized_probs(row, *(x[:1] for x in options))[0].sort(
            descending=True
        )
        shares = (tokens[:, None] == ranked).float().mean(0)
        errors.append(float((shares - weights / weights.sum()).cumsum(0).abs().max()))
    return Outcome(max(errors), math.sqrt(math.log(2 / _FALSE_ALARM_RATE) / (2 * _NUM_SAMPLES)))


def batch_invariance(bench: Bench) -> Outcome:
    """Count the seeded rows whose token differs between a batch and a call of their own."""
    logits = _logits(bench, 14)
    args = logits, *_options(len(logits), _TEMPERATURES, *_CUTS[-1]), *_keys(len(logits))
    alone = [_sampled(bench, *(x[row : row + 1] for x in args)) for row in range(len(logits))]
    return Outcome(int((_sampled(bench, *args) != torch.cat(alone)).sum()), 0)
