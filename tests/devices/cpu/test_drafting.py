"""The CPU's parts of self-drafting: a weight's low-bit copy, and the margins of sampled tokens."""

import pytest
import torch

from tests.devices.cpu.test_sample import arguments
from tests.support.kernels import cpu, normal, run_on
from tests.support.matrices import QuantSpec, packed
from vllm_piton import ops
from vllm_piton.devices.interface.drafting import DraftedWeight
from vllm_piton.quant.matrix import ActivationQuant
from vllm_piton.quant.online import WeightSite

MLP, ATTENTION = (WeightSite(f"layers.5.{x}", 24) for x in ("mlp.up_proj", "self_attn.o_proj"))


def error_of_copy(device, matrix, x, site):
    drafted = DraftedWeight(packed(device, matrix), *matrix.shape, site)
    copy = device.drafting.copy(drafted)
    assert copy.data.nbytes + copy.factors.nbytes >= device.drafting.copy_bytes(drafted)
    actual = run_on(device, ops.linear, x, copy, None, len(matrix), torch.float32)
    expected = x.float() @ matrix.float().T
    return float((actual - expected).square().sum() / expected.square().sum())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("site", "bound"), [(MLP, 1.1e-2), (ATTENTION, 3.3e-3), (WeightSite(is_lm_head=True), 1e-3)]
)
@pytest.mark.parametrize("k", [100, 1056])
def test_a_copy_has_the_error_of_its_bits(device, dtype, site, bound, k):
    generator = torch.Generator()
    matrix, x = normal(generator, 300, k, dtype=dtype), normal(generator, 9, k, dtype=dtype)
    # Of so few columns, the two that get finer steps take much of the range.
    assert error_of_copy(device, matrix, x, site) < bound * (1 if k > 512 else 2)


def test_channels_with_large_inputs_get_finer_steps():
    generator = torch.Generator()
    sizes = normal(generator, 1024, scale=0.7).exp()
    matrix, x = normal(generator, 256, 1024) / sizes, normal(generator, 64, 1024) * sizes
    assert error_of_copy(cpu(), matrix, x, MLP) < 2e-2


def test_a_copy_is_the_same_from_12_bits_and_on_any_threads():
    matrix = normal(torch.Generator(), 2000, 200, dtype=torch.bfloat16)
    matrix[3], matrix[:, 7] = 0, 0
    first, second = (
        device.drafting.copy(DraftedWeight(packed(device, matrix), 2000, 200, MLP))
        for device in (cpu(threads=1, compress=False), cpu(threads=7, compress=True))
    )
    assert all(map(torch.equal, first.tensors(), second.tensors()))
    assert first.scales.isfinite().all()


def test_a_quantized_weight_has_no_copy():
    spec = QuantSpec("int8", 128, ActivationQuant.NONE, False, False, torch.bfloat16)
    weight = packed(cpu(), spec.matrix(torch.Generator(), 32, 128))
    assert cpu().drafting.copy_bytes(DraftedWeight(weight, 32, 128, MLP)) is None
    with pytest.raises(ValueError, match="weight must be in float"):
        cpu().runtime.measure_channels(torch.empty(1, 3, 128), weight, 32, 128)


@pytest.mark.parametrize(
    "options", [{"temperature": 0.0}, {"temperature": 0.7}, {"temperature": 1.3, "top_k": 20_000}]
)
def test_a_token_wins_until_its_logit_falls_by_its_margin(device, options):
    logits = normal(torch.Generator(), 6, 20_001, scale=3)
    params = arguments(6, seeds=torch.arange(6), **options)
    tokens, margins = torch.empty(6, dtype=torch.int64), torch.empty(6)
    device.runtime.sample_with_margins(tokens, margins, logits, *params)
    for change, still_wins in (-1e-3, True), (1e-3, False):
        lowered = logits.scatter_add(1, tokens[:, None], -(margins + change)[:, None])
        assert (ops.sample.reference(lowered, *params) == tokens).tolist() == [still_wins] * 6
