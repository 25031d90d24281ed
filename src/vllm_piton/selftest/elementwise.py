"""Checks of norms, activations and sampling."""

import torch

from vllm_piton import ops
from vllm_piton.ops.activation import ACTIVATIONS
from vllm_piton.selftest.compare import Bench, Outcome, on_host


def norms(bench: Bench) -> Outcome:
    x, other, results = bench.normal(7, 256), bench.normal(7, 256), []
    for weight in (bench.normal(256), bench.normal(256).float(), None):
        results += [
            bench.run(ops.rms_norm, x.view(7, 1, 256), weight, 1e-5),
            bench.run(ops.add_rms_norm, x, other, weight, 1e-5),
            bench.run(ops.layer_norm, x, weight, weight, 1e-5),
        ]
    return bench.compare(results)


def activations(bench: Bench) -> Outcome:
    x, operators = bench.normal(7, 256), (ops.activation, ops.gated_activation)
    return bench.compare([bench.run(each, x, kind) for each in operators for kind in ACTIVATIONS])


def penalize(bench: Bench) -> Outcome:
    logits = bench.both(bench.normal(3, 500).float())
    tokens = torch.randint(40, (90,), generator=bench.generator).int()
    spans = torch.tensor([[0, 20, 60], [60, 60, 60], [60, 85, 90]]).int()
    penalties = torch.tensor([[1.3, 0.2, 0.7], [1, 0, 0], [0.8, -0.1, 0.5]])
    bench.run(ops.penalize, logits, *map(on_host, (tokens, spans, penalties)))
    return bench.compare([logits])


def sample(bench: Bench) -> Outcome:
    """Each draw must be the reference's own token."""
    rows, results = 24, []
    logits = bench.normal(rows, 3000, scale=2).float()
    logits[0], logits[1, 5] = -torch.inf, torch.nan
    seeds, positions = torch.arange(rows) * 0x123456789AB - 99, torch.arange(rows) * 7
    for top_ks in ([0], [1, 20, 1000], [0, 50, 2000]):
        choices = [0.0, 0.7, 1.0, 1.6], top_ks, [1.0, 0.9, 0.4, 1.0, 0.95], [0.0] * 6 + [0.05]
        options = [torch.tensor([own[row % len(own)] for row in range(rows)]) for own in choices]
        results.append(bench.run(ops.sample, logits, *map(on_host, (*options, seeds, positions))))
    return bench.compare(results)


def hyper_connections(bench: Bench, count: int = 4, width: int = 128) -> Outcome:
    given, logits = bench.normal(7, count, width), (2 + count) * count
    weight = bench.normal(logits, count * width, scale=(count * width) ** -0.5).float()
    shifts = bench.normal(3).float(), bench.normal(logits).float()
    entered = bench.run(ops.hyper_connection_pre, given, weight, *shifts, 1e-6, 1e-6, 20)
    left = bench.run(
        ops.hyper_connection_post, given, bench.normal(7, width), entered.for_reference[1]
    )
    return bench.compare([entered, left])
