"""When the CPU chooses oneDNN, and that GEMM's results. Without AMX, oneDNN runs other kernels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.graphs import WIDTH, Pass
from tests.support.kernels import assert_rounds_alike, cpu, generators, normal
from vllm_piton import ops
from vllm_piton.devices.cpu import onednn
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.settings import Settings

BF16 = torch.bfloat16


@pytest.fixture
def claim(monkeypatch):
    """Claim a device with faked timings: oneDNN's `times` against Piton's 1, largest step first."""

    def claim(times, amx=True, batch_invariant=False):
        readings = iter([reading for time in times for reading in (1, time)])
        monkeypatch.setattr(onednn, "has_amx", lambda: amx)
        monkeypatch.setattr(onednn, "_fastest_seconds", lambda _: next(readings))
        device = CpuDevice(Settings(), batch_invariant)
        device.claim()
        return device

    return claim


@pytest.mark.parametrize(
    ("times", "num_tokens"),
    [([1.2], None), ([0.95], None), ([0.3, 1.1], 1024), ([0.3, 0.5, 0.8], 64)],
)
def test_onednn_takes_the_steps_on_which_it_was_faster(claim, times, num_tokens):
    assert claim(times).onednn_min_tokens == num_tokens


def test_onednn_is_not_tried_without_amx_or_in_batch_invariant_mode(claim):
    assert claim([], amx=False).onednn_min_tokens is None
    assert claim([], batch_invariant=True).onednn_min_tokens is None


def test_the_measurement_runs_both_gemms(monkeypatch):
    def seconds(run):
        products.append(run())
        return 0.5 ** len(products)

    products, device = [], cpu()
    monkeypatch.setattr(onednn, "_TRIAL_SIZE", 64)
    monkeypatch.setattr(onednn, "_fastest_seconds", seconds)
    assert onednn.OneDnn(device.runtime, 2, device.kernels).crossover(device.weights.pack) == 64
    assert [len(product) for product in products] == [1024, 1024, 256, 256, 64, 64]
    assert_rounds_alike(*products[:2])


@given(
    generators,
    st.sampled_from([1, 33, 1100]),
    st.sampled_from([1, 64, 131]),
    st.booleans(),
    st.booleans(),
)
def test_onednn_equals_the_reference(
    device, generator, out_features, in_features, biased, compress
):
    device = cpu(device.instruction_set, compress=compress)
    x = normal(generator, 9, in_features, dtype=BF16)
    weight = normal(generator, out_features, in_features, dtype=BF16)
    bias = normal(generator, out_features, dtype=BF16) if biased else None
    linear = onednn.OneDnn(device.runtime, device.threads, {}).kernels(9)["linear"]
    assert_rounds_alike(
        linear(x, device.weights.pack(weight.clone()), bias, out_features, BF16),
        ops.linear.reference(x, ops.unpacked_weight(weight), bias, out_features, BF16),
    )


def test_a_replay_uses_onednn_only_for_large_steps(claim):
    device = claim([0.1, 0.1, 0.1])
    up, down = (device.weights.pack(torch.randn(n, WIDTH, dtype=BF16)) for n in (2 * WIDTH, WIDTH))

    def layer(x, _):
        gated = ops.gated_activation(ops.linear(x * 2, up, None, 2 * WIDTH, BF16), "silu")
        return ops.linear(gated, down, None, WIDTH, BF16) + x

    graphed = Pass(layer, BF16, device)
    graphed.assert_replay_equals_eager()
    for num_tokens, num_gemms in ((63, 0), (64, 2)):
        with ops.use_kernels(device.kernels), torch.profiler.profile() as profile:
            graphed.graphed.replay.run(num_tokens)
            graphed.graphed(num_tokens)  # Under the profiler, this runs node by node.
        assert [event.name for event in profile.events()].count("aten::mm") == 2 * num_gemms
