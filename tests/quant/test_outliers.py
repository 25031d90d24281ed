"""Activation quantization next to massive activations, with `--quantization int8` and `int4`."""

import dataclasses
from functools import cache

import pytest
import torch

from benchmarks import outliers
from tests.support.engines import engine, worker_of
from tests.support.kernels import cpu, normal, run_on
from tests.support.packed import is_quantized
from vllm_piton import ops
from vllm_piton.devices.cpu._native import PANEL

full = pytest.mark.full
# llama.cpp's errors on the same texts, as `python -m benchmarks.outliers` measures them.
Q8_0 = {
    "GPT-2": outliers.Errors(0.0370, 0.0380, 0.686, 2.37),
    "SmolLM2-135M": outliers.Errors(0.0117, 0.00307, 0.162, 0.721),
    "SmolLM2-360M": outliers.Errors(0.0015, 0.00314, 0.400, 0.662),
    "granite": outliers.Errors(0.0029, 0.0163, 0.971, 3.24),
}


@cache
def errors_in_int8(name, dtype):
    model = outliers.MODELS[name]
    options = {"max_model_len": 1024, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 2**28}
    with engine(model, dtype=dtype, quantization="int8", **options) as llm:
        measured = outliers.piton_logprobs(llm, model)
    return outliers.errors(measured, outliers.exact_logprobs(model))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("GPT-2", "auto"), *(pytest.param(name, "float32", marks=full) for name in Q8_0)],
)
def test_int8_is_no_worse_than_q8_0_at_the_worst_position(name, dtype):
    """llama.cpp's activations are float32. On SmolLM2-135M, bfloat16 alone exceeds its worst KL."""
    errors = errors_in_int8(name, dtype)
    assert errors.perplexity_rise <= 0.02, errors
    assert errors.mean_kl <= Q8_0[name].mean_kl, errors
    assert errors.worst_kl <= Q8_0[name].worst_kl, errors


_MISSED = pytest.mark.xfail(
    strict=True, reason="1.30 against 0.66: see docs/reference/performance.md"
)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("GPT-2", "auto"),
        *(pytest.param(x, "float32", marks=full) for x in ("GPT-2", "SmolLM2-135M", "granite")),
        pytest.param("SmolLM2-360M", "float32", marks=(full, _MISSED)),
    ],
)
def test_int8_is_no_worse_than_q8_0_on_the_worst_token_of_the_text(name, dtype):
    assert errors_in_int8(name, dtype).worst_logprob <= Q8_0[name].worst_logprob


@full
@pytest.mark.parametrize("name", ["SmolLM2-135M", "SmolLM2-360M", "granite"])
def test_int8_raises_perplexity_little_in_the_default_dtype(name):
    assert errors_in_int8(name, "auto").perplexity_rise <= 0.02


def quantized_matrices(llm):
    """Yield (name, packed weight, K). A stack of experts is read as one tall matrix."""
    for name, layer in worker_of(llm).model.named_modules():
        method = getattr(layer, "quant_method", None)
        for stored in filter(is_quantized, getattr(method, "weights", ())):
            weight = stored
            if hasattr(method, "in_features"):
                yield name, weight, method.in_features
            else:
                if weight.moments is not None:
                    weight = dataclasses.replace(weight, moments=weight.moments[:1])
                is_down = stored is method.weights[1]
                yield (
                    name,
                    weight,
                    method.intermediate_size if is_down else layer.moe_config.hidden_dim,
                )


def as_q8_0(x):
    blocks = x.unflatten(-1, (-1, 32))
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / scales).round() * scales).flatten(-2)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_no_layer_loses_the_values_beside_a_massive_activation(tiny, quantization):
    """Subtracting the GEMM of the massive value alone leaves the activation quantization error."""
    kinds = set()
    with engine(tiny("qwen3_moe"), quantization=quantization) as llm:
        for name, weight, k in quantized_matrices(llm):
            # Each token has its massive activation in a different channel.
            massive, small = 500 * torch.eye(k), normal(torch.Generator(), k, k)
            x = torch.cat([massive + small, massive, small])
            n = len(weight.data) * PANEL
            out = run_on(cpu(), ops.linear, x, weight, None, n, torch.float32)
            together, of_massive, of_small = out.chunk(3)
            lost = (together - of_massive - of_small).norm() / of_small.norm()
            lost_by_q8_0 = (as_q8_0(massive + small) - massive - small).norm() / small.norm()
            assert lost < lost_by_q8_0 * 0.5, name
            kinds.add(name.rpartition(".")[2])
    assert kinds >= {"qkv_proj", "o_proj", "routed_experts", "lm_head"}
