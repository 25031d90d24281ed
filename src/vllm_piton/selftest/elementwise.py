"""Self-tests of norms, activations and hyper-connections."""

from vllm_piton import ops
from vllm_piton.ops.activation import ACTIVATIONS
from vllm_piton.selftest.compare import Bench, Outcome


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
