"""Self-tests of norms, activations, penalties, sampling and hyper-connections."""

import torch

from vllm_piton import ops
from vllm_piton.ops.activation import ACTIVATIONS
from vllm_piton.selftest.compare import Bench, Outcome, on_host


def norms(bench: Bench) -> Outcome:
    """Check RMSNorm, fused add and RMSNorm, and LayerNorm, with each kind of weight."""
    x, other, results = bench.normal(7, 256), bench.normal(7, 256), []
    for weight in (bench.normal(256), bench.normal(256).float(), None):
        results += [
            bench.run(ops.rms_norm, x.view(7, 1, 256), weight, 1e-5),
            bench.run(ops.add_rms_norm, x, other, weight, 1e-5),
            bench.run(ops.layer_norm, x, weight, weight, 1e-5),
        ]
    return bench.compare(results)


def activations(bench: Bench) -> Outcome:
    """Check every activation, plain and gated."""
    x, operators = bench.normal(7, 256), (ops.activation, ops.gated_activation)
    return bench.compare(
        [bench.run(operator, x, kind) for operator in operators for kind in ACTIVATIONS]
    )


def penalize(bench: Bench) -> Outcome:
    """Check the repetition, frequency and presence penalties."""
    logits = bench.both(bench.normal(3, 500).float())
    tokens = torch.randint(40, (90,), generator=bench.generator).int()
    spans = torch.tensor([[0, 20, 60], [60, 60, 60], [60, 85, 90]]).int()
    penalties = torch.tensor([[1.3, 0.2, 0.7], [1, 0, 0], [0.8, -0.1, 0.5]])
    bench.run(ops.penalize, logits, *map(on_host, (tokens, spans, penalties)))
    return bench.compare([logits])


def sample(bench: Bench) -> Outcome:
    """Check that seeded sampling picks exactly the reference's tokens."""
    num_logits, results = 24, []
    logits = bench.normal(num_logits, 3000, scale=2).float()
    logits[0], logits[1, 5] = -torch.inf, torch.nan
    seeds, positions = torch.arange(num_logits) * 0x123456789AB - 99, torch.arange(num_logits) * 7
    for top_ks in ([0], [1, 20, 1000], [0, 50, 2000]):
        choices = [0.0, 0.7, 1.0, 1.6], top_ks, [1.0, 0.9, 0.4, 1.0, 0.95], [0.0] * 6 + [0.05]
        options = [
            torch.tensor([values[row % len(values)] for row in range(num_logits)])
            for values in choices
        ]
        results.append(bench.run(ops.sample, logits, *map(on_host, (*options, seeds, positions))))
    return bench.compare(results)


def hyper_connections(bench: Bench, num_streams: int = 4, hidden_size: int = 128) -> Outcome:
    """Check the hyper-connection mixing before and after a layer."""
    streams, num_mixing = bench.normal(7, num_streams, hidden_size), (2 + num_streams) * num_streams
    weight = bench.normal(
        num_mixing, num_streams * hidden_size, scale=(num_streams * hidden_size) ** -0.5
    ).float()
    shifts = bench.normal(3).float(), bench.normal(num_mixing).float()
    pre = bench.run(ops.hyper_connection_pre, streams, weight, *shifts, 1e-6, 1e-6, 20)
    post = bench.run(
        ops.hyper_connection_post, streams, bench.normal(7, hidden_size), pre.for_reference[1]
    )
    return bench.compare([pre, post])
