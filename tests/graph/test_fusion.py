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
    graphed = Pass(function, dtype)
    assert len(graphed.covered) == CAPACITY
    graphed.assert_replay_equals_eager()
    return list(graphed.graphed.fusions)


def norm(x):
    return ops.rms_norm(x.view(-1, WIDTH), WEIGHT, 1e-5)


def test_residual_and_norm():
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
def test_what_only_resembles_residual_and_norm(function):
    assert fusions_of(function) == []


def multiply(columns):
    weight = cpu().weights.pack(normal(torch.Generator(), columns, WIDTH, dtype=BF16))
    return lambda x, dtype=BF16: ops.linear(x, weight, None, columns, dtype)


def test_gated_activation_into_its_multiply():
    linear = multiply(128)
    assert fusions_of(lambda x, _: ops.gated_activation(linear(x), "silu")) == [
        "gated activation + multiply"
    ]


def test_what_only_resembles_a_gated_multiply():
    linear, ragged = multiply(128), multiply(80)

    def product_used_again(x, _):
        product = linear(x)
        return ops.gated_activation(product, "silu") + product[:, :64]

    assert fusions_of(product_used_again) == []
    assert fusions_of(lambda x, _: ops.gated_activation(ragged(x), "silu")) == []
    assert fusions_of(lambda x, _: ops.gated_activation(linear(x)[:, :64], "silu")) == []
    assert fusions_of(lambda x, _: ops.gated_activation(linear(x, torch.float32), "silu")) == []


def rotary(swap=rotate_half, second_half=1, between=lambda query: None):
    """Three query heads and one key head, as transformers writes it."""

    def function(x, positions):
        angles = positions[None, :, None].float() * FREQUENCIES
        angles = torch.cat((angles, angles * second_half), dim=-1)
        cos, sin = (each.to(x.dtype).unsqueeze(1) for each in (angles.cos(), angles.sin()))
        query, key = (x * 2).view(1, -1, 4, 16).transpose(1, 2).split([3, 1], dim=1)
        turned_query = query * cos + swap(query) * sin
        between(query)
        turned_key = key * cos + swap(key) * sin
        return turned_query[0].transpose(0, 1), turned_key[0].transpose(0, 1)

    return function


def joined(function):
    return lambda *inputs: torch.cat(function(*inputs), dim=1)


def test_a_key_that_is_also_the_value_keeps_its_own_rotary():
    shape = KVBlockShape(32, 1, 16, 16, BF16)
    cache = view_blocks(
        torch.zeros(4, cpu().kv_cache.page_size_bytes(shape), dtype=torch.uint8), shape
    )

    def layer(x, positions):
        query, key = rotary()(x, positions)
        ops.write_kv_cache(key, key, *cache, positions // 2)
        return query * 2

    assert fusions_of(layer) == ["rotary from its parts"]


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_rotary_from_transformers_bare_operators(dtype):
    assert fusions_of(joined(rotary()), dtype) == ["rotary from its parts"]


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
def test_what_only_resembles_rotary(changed):
    assert fusions_of(joined(rotary(**changed))) == []


@pytest.mark.parametrize(
    ("read_early", "read_key", "fused"), [(0, 0, True), (1, 0, False), (0, 1, False)]
)
def test_rotary_and_cache_write(read_early, read_key, fused):
    shape = KVBlockShape(32, 1, 16, 16, BF16)
    pages = torch.zeros(7, cpu().kv_cache.page_size_bytes(shape), dtype=torch.uint8)
    cache, slots = view_blocks(pages, shape), torch.arange(CAPACITY)

    def layer(x, positions):
        query, key = rotary()(x, positions)
        query = query * 2 if read_early else query
        ops.write_kv_cache(key, x[:, None, :16], *cache, slots[: x.shape[0]])
        return query + key if read_key else query * 2

    graphed = Pass(layer, BF16)
    assert ("rotary + cache write" in graphed.graphed.fusions) == fused
    graphed.assert_replay_equals_eager()
    written = pages.clone()
    pages.zero_()
    graphed.graphed(CAPACITY)
    assert_same_bits(pages, written)
