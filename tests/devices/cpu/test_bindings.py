"""What does not fit a kernel raises, and never reaches it."""

from dataclasses import replace

import pytest
import torch

from tests.support.kernels import cpu
from tests.support.kv_caches import blank_kv_cache
from tests.support.matrices import QuantSpec
from vllm_piton.devices.cpu import _native
from vllm_piton.kv_cache.spec import KVBlockShape
from vllm_piton.quant.matrix import ActivationQuant


def f32(*shape):
    return torch.zeros(shape)


def i32(*values):
    return torch.tensor(values, dtype=torch.int32)


def i64(*values):
    return torch.tensor(values)


def cache_of(shape):
    names = "key_cache", "value_cache", "token_scales", "channel_scales"
    return dict(zip(names, blank_kv_cache(cpu(), shape, 3), strict=True))


def quantized(part=None, change=None):
    kind = QuantSpec("int4", 32, ActivationQuant.STATIC, True, True, torch.float16)
    parts = cpu().weights.pack(kind.matrix(torch.Generator(), 40, 8))
    return [change(each) if index == part else each for index, each in enumerate(parts)]


def valid_calls():
    shape = KVBlockShape(32, 2, 8, 8, torch.float32)
    weight, cache = cpu().weights.pack(f32(40, 8)), cache_of(shape)
    batch = {
        "query_starts": i32(0, 1, 2),
        "seq_lens": i32(33, 1),
        "block_table": i32([1, 2], [0, 0]),
    }
    rotation = {"positions": i64(0, 4), "cos_sin": f32(5, 8), "interleaved": False}
    per_row = {"top_k": i64(0, 0), "top_p": f32(2), "min_p": f32(2), "seeds": i64(0, 0)}
    return {
        "linear": {
            "out": f32(2, 40),
            "x": f32(2, 8),
            "weight": weight,
            "bias": f32(40),
            "gate": "identity",
        },
        "gather": {"out": f32(2, 8), "ids": i64(0, 4), "table": f32(5, 8)},
        "embedding": {"out": f32(2, 8), "ids": i64(0, 39), "weight": weight}
        | {"vocabulary": 40, "first": None},
        "norm": {name: f32(2, 8) for name in ("out", "sum", "x", "residual")}
        | {"weight": f32(8), "bias": f32(8), "epsilon": 1e-5, "centered": True},
        "activate": {"out": f32(2, 8), "x": f32(2, 8), "up": f32(2, 8), "activation": "silu"},
        "elementwise": {name: f32(2, 8) for name in ("out", "left", "right")}
        | {"scalar": 0.0, "operation": "add"},
        "rotary": {"out": f32(2, 2, 8), "x": f32(2, 2, 8), **rotation},
        "write_kv_cache": {**rotation, "key": f32(2, 2, 8), "value": f32(2, 2, 8)}
        | cache_of(replace(shape, scaled_by="channel"))
        | {"slots": i64(-1, 95)},
        "route": {"shares": f32(2, 2), "experts": i32([0, 0], [0, 0]), "logits": f32(2, 6)}
        | {"correction": f32(6), "top_k": 2, "groups": 3, "top_groups": 1}
        | {"scoring": "sigmoid", "renormalize": True, "scale": 1.0, "given": None},
        "experts": {
            "out": f32(2, 8),
            "x": f32(2, 8),
            "shares": f32(2, 2),
            "experts": i32([0, 2], [-1, 1]),
        }
        | {"gate_up": cpu().weights.pack(f32(3, 64, 8)), "gate_up_bias": f32(3, 64)}
        | {"down": cpu().weights.pack(f32(3, 8, 5)), "down_bias": f32(3, 8)}
        | {"count": 3, "inner": 5, "activation": "silu", "limit": 0.0, "shift": 0.0},
        "latent_attention": {"out": f32(2, 4, 8), "log_sum_exp": f32(2, 4)}
        | {name: f32(2, 4, 8) for name in ("query", "rotary_query")}
        | cache_of(replace(shape, num_heads=1, is_mla=True, scaled_by="token"))
        | batch
        | {name: cpu().weights.pack(f32(4, 8, 8)) for name in ("absorb", "key_up", "value_up")}
        | {"latent": 8, "scale": 1.0, "expand_from": 0, "causal": True},
        "merge_attention": {"out": f32(2, 4, 8), "log_sum_exp": f32(2, 4)}
        | {"results": f32(2, 12, 8), "sums": f32(2, 3, 4)},
        "attention": {"out": f32(2, 4, 8), "log_sum_exp": f32(2, 4), "query": f32(2, 4, 8), **cache}
        | batch
        | {"scale": 1.0, "window": 0, "soft_cap": 0.0, "sinks": f32(4), "alibi_slopes": f32(4)}
        | {"causal": True},
        "penalize": {"logits": f32(2, 8), "tokens": i32(0, 7), "spans": i32([0, 1, 2], [0, 0, 0])}
        | {"penalties": f32(2, 3)},
        "sample": {"tokens": i64(0, 0), "logits": f32(2, 8), "temperature": f32(2), **per_row}
        | {"positions": i64(0, 0)},
    }


def calls_of_families():
    shape = KVBlockShape(32, 1, 8, 8, torch.float32, True, "token", True)
    latents, keys = cache_of(shape), cache_of(replace(shape, head_size_v=0))
    del latents["channel_scales"], keys["channel_scales"], keys["value_cache"]
    looks = {"owners": i32(0, 1), "lengths": i32(33, 1), "block_table": i32([1, 2], [0, 0])}
    blocks = {"sources": i32(-1, 2), "targets": i32(1, 2)}

    def each(names, *sizes):
        return {name: f32(*sizes) for name in names.split()}

    return {
        "write_dsa_cache": each("key value", 2, 1, 8) | latents | {"slots": i64(-1, 95)},
        "indexer_topk": {"chosen": i32([0, 0], [0, 0]), "query": f32(2, 3, 8), "weights": f32(2, 3)}
        | keys
        | looks
        | {"top_k": 2},
        "dsa_attention": {"out": f32(2, 3, 8), "log_sum_exp": f32(2, 3)}
        | each("query rotary_query", 2, 3, 8)
        | latents
        | looks
        | {"chosen": i32([0, 9], [0, -1]), "window": 0, "rank": 0, "size": 1, "interleave": 1}
        | {"scale": 1.0, "sinks": f32(3)},
        "causal_conv1d": each("out x taps", 2, 8)
        | {"bias": f32(8), "states": f32(3, 8), "depths": i32(0, 0)}
        | blocks
        | {"activation": "silu"},
        "ssm_scan": each("out query key value", 2, 2, 4)
        | each("decays strengths", 2, 2)
        | {
            "states": f32(3, 32),
            "query_starts": i32(0, 1, 2),
            **blocks,
            "scale": 1.0,
            "corrects": True,
        },
        "dense_attention": each("out query key value", 2, 2, 8)
        | {"query_starts": i32(0, 1, 2), "scale": 1.0, "window": 0},
        "low_rank": each("out base x", 2, 8)
        | {"down": f32(2, 16, 8), "up": f32(2, 8, 8)}
        | {"ranks": i32(8, 3), "bounds": i32(0, 4, 8), "adapters": i32(-1, 1)},
        "hyper_connection_post": each("out streams", 2, 2, 8)
        | {"x": f32(2, 8), "mixing": f32(2, 6)},
    }


CALLS = valid_calls() | calls_of_families()
ARRAYS = [
    (kernel, name)
    for kernel in CALLS
    for name, value in CALLS[kernel].items()
    if torch.is_tensor(value)
]


def call(kernel, **changes):
    assert changes.keys() <= CALLS[kernel].keys()
    getattr(cpu().runtime, kernel)(*(CALLS[kernel] | changes).values())


@pytest.mark.parametrize(("kernel", "name"), ARRAYS)
def test_each_array_is_checked_for_type_rank_and_stride(kernel, name):
    call(kernel)
    array = CALLS[kernel][name]
    spread = array.repeat_interleave(2, dim=-1)[..., ::2]
    for wrong in (array.double(), array.to(torch.int16), array[None, None], array.sum(), spread):
        with pytest.raises(ValueError, match=name):
            call(kernel, **{name: wrong})


@pytest.mark.parametrize(("kernel", "name"), ARRAYS)
def test_an_array_that_is_too_short_is_refused(kernel, name):
    with pytest.raises(ValueError, match=r"must|outside"):
        call(kernel, **{name: CALLS[kernel][name][:-1]})


@pytest.mark.parametrize(
    ("kernel", "changes", "message"),
    [
        ("linear", {"x": f32(2, 33)}, r"weight must have shape \[2, 64, 32\], not \[2, 32, 32\]"),
        ("linear", {"x": f32(2, 8).bfloat16()}, "x must have type float32"),
        ("linear", {"out": f32(1, 40).expand(2, 40)}, "keep its rows apart"),
        ("linear", {"weight": []}, "1, 3 or 7 parts"),
        *(
            (
                "linear",
                {"weight": quantized(part, lambda x: torch.cat((x, x), dim=1))},
                "must have shape",
            )
            for part in range(6)
        ),
        ("linear", {"weight": quantized(4, lambda order: order + 1)}, "stay within the depth"),
        ("linear", {"weight": quantized(6, lambda kind: kind + 5)}, "name a quantized storage"),
        ("embedding", {"weight": quantized()}, "int8 without zeros"),
        ("indexer_topk", {"owners": i32(0, 2)}, "outside"),
        ("dsa_attention", {"lengths": i32(65, 1)}, "longer than its block table"),
        ("causal_conv1d", {"sources": i32(0, 3)}, "outside"),
        ("ssm_scan", {"targets": i32(1, 3)}, "outside"),
        ("low_rank", {"adapters": i32(0, 2)}, "outside"),
        ("low_rank", {"ranks": i32(8, 9)}, "beyond the most"),
        ("route", {"groups": 4}, "divide the experts"),
        ("route", {"top_k": 3}, "within the experts of the best groups"),
        ("experts", {"experts": i32([0, 3], [0, 0])}, "outside the stack"),
        ("experts", {"experts": i32([0, -2], [0, 0])}, "outside the stack"),
        ("experts", {"count": 4}, "weight must have shape"),
        ("write_kv_cache", {"channel_scales": None}, "either token_scales or channel_scales"),
        ("latent_attention", {"block_table": i32([1, 3], [0, 0])}, "block is outside the cache"),
        ("latent_attention", {"latent": 33}, "key_cache must have shape"),
        ("linear", {"gate": "silu"}, "whole panels"),
        ("activate", {"activation": "relu"}, "one of identity silu"),
        ("gather", {"ids": i64(0, 5)}, "outside the table"),
        ("embedding", {"ids": i64(-1, 0)}, "outside the table"),
        ("embedding", {"ids": i64(0, 40)}, "outside the table"),
        ("norm", {"sum": None}, "come with residual"),
        ("rotary", {"positions": i64(0, 5)}, "outside the rotary table"),
        ("rotary", {"cos_sin": f32(5, 10)}, "at most the head size"),
        ("write_kv_cache", {"slots": i64(0, 96)}, "slot is outside the cache"),
        ("write_kv_cache", {"slots": i64(-2, 0)}, "slot is outside the cache"),
        ("write_kv_cache", {"positions": i64(-1, 0)}, "outside the rotary table"),
        ("write_kv_cache", {"value": f32(2, 2, 8).half()}, "value must have type float32"),
        ("write_kv_cache", {"key": f32(2, 3, 8), "value": f32(2, 3, 8)}, "as many heads"),
        ("attention", {"block_table": i32([1, 3], [0, 0])}, "block is outside the cache"),
        ("attention", {"block_table": i32([1, 2], [-1, 0])}, "block is outside the cache"),
        ("attention", {"seq_lens": i32(65, 1)}, "longer than its block table"),
        ("attention", {"seq_lens": i32(0, 1), "log_sum_exp": None}, "shorter than its queries"),
        ("attention", {"seq_lens": i32(-1, 1)}, "shorter than its queries"),
        ("attention", {"causal": False}, "be set for ALiBi"),
        ("attention", {"query_starts": i32(1, 1, 2)}, "begin at 0"),
        ("attention", {"query_starts": i32(0, 1, 3)}, "rise to the row count"),
        ("attention", {"query_starts": i32(0, 1, 0)}, "rise to the row count"),
        ("attention", {"query_starts": i32(0, 1, 1)}, "end at the row count"),
        ("attention", {"scale": -1.0}, "scale must be positive"),
        ("penalize", {"tokens": i32(0, 8)}, "outside the vocabulary"),
        ("penalize", {"spans": i32([0, 1, 3], [0, 0, 0])}, "outside the tokens"),
    ],
)
def test_a_wrong_value_is_named(kernel, changes, message):
    with pytest.raises(ValueError, match=message):
        call(kernel, **changes)


def test_a_damaged_compressed_weight_is_refused():
    steps, headers, escapes = cpu(compress=True).weights.pack(f32(40, 8).bfloat16())
    x = f32(2, 8).bfloat16()
    call("linear", x=x, weight=[steps, headers, escapes])
    with pytest.raises(ValueError, match="point into the escapes"):
        call("linear", x=x, weight=[steps, headers + 1, escapes])
    with pytest.raises(ValueError, match="end with the step -1"):
        call("linear", x=x, weight=[steps, headers, escapes + 1])


def test_a_recorded_call_takes_its_row_count_when_it_runs():
    program, out, left = _native.Program(cpu().runtime, 4), f32(8, 3), f32(8, 3)
    program.elementwise(out, left, None, 1.0, "add")
    assert not out.any()
    left += 1
    program.run(3, 0, len(program))
    assert out[:, 0].tolist() == [2] * 6 + [0] * 2
    for arguments in ((5, 0, 1), (-1, 0, 1), (1, 0, 2)):
        with pytest.raises(ValueError, match="within the program"):
            program.run(*arguments)


def test_a_recorded_call_checks_its_indices_when_it_runs():
    program, ids = _native.Program(cpu().runtime, 2), i64(0, 1)
    program.gather(CALLS["gather"]["out"], ids, CALLS["gather"]["table"])
    ids[1] = 5
    program.run(1, 0, 1)
    with pytest.raises(ValueError, match="outside the table"):
        program.run(2, 0, 1)


def test_a_runtime_needs_an_instruction_set_of_this_cpu_and_a_thread():
    with pytest.raises(ValueError, match="does not have the instruction set sve"):
        _native.Runtime("sve", 1)
    with pytest.raises(ValueError, match="at least 1"):
        _native.Runtime(_native.instruction_sets()[0], 0)
