"""Fusions keep every bit, and leave alone what does not match exactly."""

import pytest
import torch
from transformers.models.llama.modeling_llama import rotate_half

from tests.support.graphs import CAPACITY, WIDTH, Pass
from tests.support.kernels import FLOAT_TYPES, assert_same_bits, cpu, normal
from vllm_piton import ops
from vllm_piton.devices.cpu.kv_cache import view_blocks
from vllm_piton.kv_cache.spec import KVBlockShape

BF16 = torch.bfloat16
WEIGHT = normal(torch.Generator(), WIDTH, dtype=BF16)
FREQUENCIES = torch.rand(8)


def fusions_of(function, dtype=BF16):
    """Return the names of the fusions applied, after checking that the replay equals eager."""
    graphed = Pass(function, dtype)
    assert len(graphed.covered) == CAPACITY
    graphed.assert_replay_equals_eager()
    return list(graphed.graphed.fusions)


def norm(x):
    return ops.rms_norm(x.view(-1, WIDTH), WEIGHT, 1e-5)


def test_a_residual_add_and_a_norm_are_fused():
    def layer(x, _):
        total = x[None] + (x * 3)[None]
        return norm(total) * total[0]

    assert fusions_of(layer) == ["residual + norm"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: norm(torch.add(x, x * 3, alpha=2)),
        lambda x, _: norm(x + WEIGHT),
        lambda x, _: norm(x + 1),
        lambda x, _: norm(x + x.float()),
        lambda x, _: norm((x + x).mul_(x)),
        lambda x, _: ops.rms_norm((x + x)[:, :32], None, 1e-5),
        lambda x, _: ops.rms_norm(x + x, x.sum(0), 1e-5),
    ],
)
def test_near_misses_of_residual_and_norm_are_not_fused(function):
    assert fusions_of(function) == []


def random_linear(out_features):
    weight = cpu().weights.pack(normal(torch.Generator(), out_features, WIDTH, dtype=BF16))
    return lambda x, dtype=BF16: ops.linear(x, weight, None, out_features, dtype)


def test_a_gemm_and_its_gated_activation_are_fused():
    linear = random_linear(128)
    assert fusions_of(lambda x, _: ops.gated_activation(linear(x), "silu")) == [
        "GEMM + gated activation"
    ]


def test_near_misses_of_a_gated_gemm_are_not_fused():
    linear, ragged = random_linear(128), random_linear(80)

    def product_used_again(x, _):
        product = linear(x)
        return ops.gated_activation(product, "silu") + product[:, :64]

    assert fusions_of(product_used_again) == []
    assert fusions_of(lambda x, _: ops.gated_activation(ragged(x), "silu")) == []
    assert fusions_of(lambda x, _: ops.gated_activation(linear(x)[:, :64], "silu")) == []
    assert fusions_of(lambda x, _: ops.gated_activation(linear(x, torch.float32), "silu")) == []


def rotary(swap=rotate_half, second_half=1, between=lambda query: None):
    """Return RoPE as transformers writes it, on three query heads and one key head."""

    def function(x, positions):
        angles = positions[None, :, None].float() * FREQUENCIES
        angles = torch.cat((angles, angles * second_half), dim=-1)
        cos, sin = (table.to(x.dtype).unsqueeze(1) for table in (angles.cos(), angles.sin()))
        query, key = (x * 2).view(1, -1, 4, 16).transpose(1, 2).split([3, 1], dim=1)
        rotated_query = query * cos + swap(query) * sin
        between(query)
        rotated_key = key * cos + swap(key) * sin
        return rotated_query[0].transpose(0, 1), rotated_key[0].transpose(0, 1)

    return function


def joined(function):
    return lambda *inputs: torch.cat(function(*inputs), dim=1)


def test_rope_is_not_fused_with_the_write_if_the_key_is_also_the_value():
    shape = KVBlockShape(32, 1, 16, 16, BF16)
    kv_cache = view_blocks(
        torch.zeros(4, cpu().kv_cache.page_size_bytes(shape), dtype=torch.uint8), shape
    )

    def layer(x, positions):
        query, key = rotary()(x, positions)
        ops.write_kv_cache(key, key, *kv_cache, positions // 2)
        return query * 2

    assert fusions_of(layer) == ["RoPE from aten operators"]


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_transformers_rope_is_fused(dtype):
    assert fusions_of(joined(rotary()), dtype) == ["RoPE from aten operators"]


@pytest.mark.parametrize(
    "changed",
    [
        {"swap": lambda x: torch.cat((-x[..., :8], x[..., 8:]), dim=-1)},
        {"swap": lambda x: torch.cat((x[..., 8:], -x[..., :8]), dim=-1)},
        {"swap": lambda x: torch.cat((-x[..., 4:], x[..., :4]), dim=-1)},
        {"swap": lambda x: rotate_half(x * 2)},
        {"second_half": 2},
        {"between": lambda query: query.mul_(2)},
    ],
)
def test_near_misses_of_rope_are_not_fused(changed):
    assert fusions_of(joined(rotary(**changed))) == []


@pytest.mark.parametrize(
    ("read_early", "read_key", "fused"), [(0, 0, True), (1, 0, False), (0, 1, False)]
)
def test_rope_and_the_kv_cache_write_are_fused_only_without_other_readers(
    read_early, read_key, fused
):
    shape = KVBlockShape(32, 1, 16, 16, BF16)
    blocks = torch.zeros(7, cpu().kv_cache.page_size_bytes(shape), dtype=torch.uint8)
    kv_cache, slots = view_blocks(blocks, shape), torch.arange(CAPACITY)

    def layer(x, positions):
        query, key = rotary()(x, positions)
        query = query * 2 if read_early else query
        ops.write_kv_cache(key, x[:, None, :16], *kv_cache, slots[: x.shape[0]])
        return query + key if read_key else query * 2

    graphed = Pass(layer, BF16)
    assert ("RoPE + KV cache write" in graphed.graphed.fusions) == fused
    graphed.assert_replay_equals_eager()
    written = blocks.clone()
    blocks.zero_()
    graphed.graphed(CAPACITY)
    assert_same_bits(blocks, written)
