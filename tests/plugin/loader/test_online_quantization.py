"""Online quantization (`--quantization int8`, `int4` and `fp8`), and the 8-bit KV caches."""

import re
from collections import defaultdict
from functools import cache, partial

import pytest
import torch
from torch import nn

from benchmarks.perplexity import VARIANTS, perplexity
from tests.support.checkpoints import random_prompts
from tests.support.engines import engine, generate, quantized_weights_of, worker_of
from tests.support.formats import source_model
from tests.support.formats.model import round_cached
from tests.support.formats.store import case_folder
from tests.support.kernels import cpu
from tests.support.oracle import (
    ROUNDED_LENGTHS,
    Oracle,
    assert_rounds_as,
    assert_within_twice_its_own_error,
    reported,
)
from vllm_piton.devices.interface.weights import WeightRole
from vllm_piton.quant import online

full = pytest.mark.full
# llama.cpp's perplexity in Q4_0 relative to bf16, on the same text. `make bench` measures it.
Q4_0_RISE = 1.155


def rounded_linear(matrix, bias, x):
    out = matrix.reference_gemm(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
    return out if bias is None else out + bias


def quantize(model, bits, round_inputs):
    """Fake-quantize a transformers model in place, and return the number of weights changed."""
    fused = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not name.endswith((".gate", "kv_b_proj")):
            # vLLM joins the projections that have one input.
            fused[re.sub(r"\b([qkv]|gate|up|q_a|kv_a)_proj\w*", "", name)].append(module)
    for name, modules in fused.items():
        site = online.WeightSite(name, model.config.num_hidden_layers, name == "lm_head")
        quantizer = cpu().weights.quantizer(f"int{bits}", WeightRole.LINEAR, site)
        joined, start = quantizer([x.weight.data for x in modules]), 0
        for module in modules:
            matrix = joined.slice_outputs(range(start, start := start + module.out_features))
            module.weight.data = matrix.dequantized()
            if round_inputs:
                module.forward = partial(rounded_linear, matrix, module.bias)
    return sum(x.weight.numel() for modules in fused.values() for x in modules)


@pytest.mark.parametrize(
    ("case", "bits"),
    [
        ("modelslim-published-deepseek", 4),
        ("awq-w4-llama", 8),
        pytest.param("modelslim-published-deepseek", 8, marks=full),
        pytest.param("awq-w4-llama", 4, marks=full),
    ],
)
def test_a_float_checkpoint_is_quantized_as_it_loads(case, bits):
    with engine(str(case_folder(case) / "source"), quantization=f"int{bits}") as llm:
        outputs = generate(llm, random_prompts(*ROUNDED_LENGTHS), prompt_logprobs=2)
        body, num_quantized = (
            worker_of(llm).runner.forward.graphs["backbone"],
            quantized_weights_of(llm),
        )
    assert (body.why_eager, body.host_nodes) == (None, [])
    rounding, unrounded = source_model(case), source_model(case)
    assert num_quantized >= quantize(rounding, bits, True) == quantize(unrounded, bits, False)
    assert_rounds_as(outputs, Oracle(rounding), Oracle(unrounded))


@pytest.mark.parametrize("flag", ["fp8", pytest.param("fp8_per_tensor", marks=full)])
def test_a_float_checkpoint_is_quantized_to_fp8(tiny, flag):
    with engine(tiny("qwen2"), quantization=flag, dtype="float16") as llm:
        outputs, num_quantized = (
            generate(llm, random_prompts(1, 31, 101)),
            quantized_weights_of(llm),
        )
    oracle = Oracle(tiny("qwen2"), torch.float16).rounded(torch.float32)
    from_float = oracle.worst_error(outputs)
    weights = [x.weight.data for x in oracle.model.model.modules() if isinstance(x, nn.Linear)]
    for weight in weights:
        scales = weight.abs().amax(1, keepdim=True) / 448
        weight.copy_((weight / scales).to(torch.float8_e4m3fn).float() * scales)
    assert num_quantized >= sum(map(torch.numel, weights))
    assert from_float > 5 * oracle.worst_error(outputs)
    assert_within_twice_its_own_error(outputs, oracle, oracle.rounded(torch.float16))


def round_per_head_to_fp8(x, width):
    """Round to FP8 and back, with a power of two as the scale of each `width` elements."""
    heads = x.unflatten(-1, (-1, width))
    scale = (heads.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return ((heads / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)


def round_per_head(x, width=None):
    """Round to int8 and back, with an absmax scale for each `width` elements."""
    heads = x.unflatten(-1, (-1, width or x.shape[-1]))
    scale = heads.abs().amax(-1, keepdim=True) / 127
    return ((heads / scale).round() * scale).flatten(-2)


@pytest.mark.parametrize(
    ("family", "name", "dtype", "rounded"),
    [
        ("gemma3", "int8_per_token_head", torch.int8, round_per_head),
        pytest.param("qwen2", "int8_per_token_head", torch.int8, round_per_head, marks=full),
        ("qwen2", "fp8", torch.uint8, round_per_head_to_fp8),
    ],
)
def test_an_8_bit_kv_cache_quantizes_per_token_and_head(tiny, family, name, dtype, rounded):
    prompts = random_prompts(*ROUNDED_LENGTHS)
    with engine(tiny(family), kv_cache_dtype=name) as llm:
        outputs = generate(llm, prompts, prompt_logprobs=2)
        generate(llm, prompts[-1:])
        outputs += generate(llm, prompts[-1:])
        assert {layer.keys.dtype for layer in worker_of(llm).runner.kv_cache.layers.values()} == {
            dtype
        }
    assert outputs[-1].num_cached_tokens == 128
    rounding = Oracle(tiny(family))
    for layer in rounding.model.model.layers:
        round_cached(layer.self_attn, [partial(rounded, width=layer.self_attn.head_dim)] * 2)
    assert_rounds_as(outputs, rounding, Oracle(tiny(family)))


def test_the_mla_kv_cache_can_be_int8(tiny):
    with engine(tiny("deepseek_v3"), kv_cache_dtype="int8_per_token_head") as llm:
        outputs = generate(llm, random_prompts(*ROUNDED_LENGTHS), prompt_logprobs=2)
    exact, rounding = Oracle(tiny("deepseek_v3")), Oracle(tiny("deepseek_v3"))
    for layer in rounding.model.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda *args: round_per_head(args[-1]))

    def error(values):
        return torch.cat([values(x) - exact.expected(x) for x in outputs]).abs().mean()

    assert error(rounding.expected) / 2 < error(reported) < 2 * error(rounding.expected)


@cache
def perplexity_of(variant):
    options = {"max_model_len": 1024, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 2**28}
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    with engine(model, dtype="bfloat16", **options, **VARIANTS[variant]) as llm:
        return perplexity(llm)


@full
@pytest.mark.parametrize(
    ("variant", "rise"), [("int8", 1.02), ("bf16, int8 cache", 1.02), ("int4", Q4_0_RISE)]
)
def test_perplexity_rises_little(variant, rise):
    assert perplexity_of("bf16") != perplexity_of(variant) <= rise * perplexity_of("bf16")
