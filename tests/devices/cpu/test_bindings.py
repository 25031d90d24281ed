"""The native bindings refuse invalid arguments with ValueError, before any kernel runs."""

from dataclasses import replace

import pytest
import torch

from tests.support.kernels import cpu
from tests.support.kv_caches import blank_kv_cache
from tests.support.matrices import QuantSpec
from vllm_piton import ops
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


def quantized(**changes):
    """Return a packed int4 weight, with a function applied to each named field."""
    spec = QuantSpec("int4", 32, ActivationQuant.STATIC, True, True, torch.float16)
    weight = cpu().weights.pack(spec.matrix(torch.Generator(), 40, 8))
    return replace(
        weight, **{name: change(getattr(weight, name)) for name, change in changes.items()}
    )


def valid_calls():
    """Return valid keyword arguments for each kernel that most models use."""
    shape = KVBlockShape(32, 2, 8, 8, torch.float32)
    weight, cache = cpu().weights.pack(f32(40, 8)), cache_of(shape)
    batch = {
        "query_start_loc": i32(0, 1, 2),
        "seq_lens": i32(33, 1),
        "block_table": i32([1, 2], [0, 0]),
    }
    rotation = {"positions": i64(0, 4), "cos_sin": f32(5, 8), "interleaved": False}
    write = {"key": f32(2, 2, 8), "value": f32(2, 2, 8), "slot_mapping": i64(-1, 95)}
    write |= cache_of(replace(shape, scaled_by="channel"))
    per_row = {"top_k": i64(0, 0), "top_p": f32(2), "min_p": f32(2), "seeds": i64(0, 0)}
    return {
        "linear": {"out": f32(2, 40), "x": f32(2, 8), "weight": weight, "bias": f32(40)}
        | {"out_features": 40, "dtype": torch.float32},
        "gated_linear": {"out": f32(2, 32), "x": f32(2, 8), "bias": f32(64)}
        | {"weight": cpu().weights.pack(f32(64, 8)), "out_features": 64, "act_fn": "silu"},
        "gather": {"out": f32(2, 8), "ids": i64(0, 4), "table": f32(5, 8)},
        "embedding": {"out": f32(2, 8), "ids": i64(0, 39), "weight": weight}
        | {"vocab_size": 40, "hidden_size": 8, "dtype": torch.float32, "vocab_start": None},
        "add_rms_norm": {name: f32(2, 8) for name in ("out", "sum", "x", "residual")}
        | {"weight": f32(8), "epsilon": 1e-5},
        "layer_norm": {"out": f32(2, 8), "x": f32(2, 8)}
        | {"weight": f32(8), "bias": f32(8), "epsilon": 1e-5},
        "activation": {"out": f32(2, 8), "x": f32(2, 8), "act_fn": "silu"},
        "gated_activation": {"out": f32(2, 4), "x": f32(2, 8), "act_fn": "silu"},
        "elementwise": {name: f32(2, 8) for name in ("out", "left", "right")}
        | {"scalar": 0.0, "operation": "add"},
        "rotary": {name: f32(2, 2, 8) for name in ("query_out", "key_out", "query", "key")}
        | rotation,
        "write_kv_cache": write,
        "read_kv_cache": {name: f32(2, 2, 8) for name in ("key", "value")}
        | {name: f32(3, 2, 1, 32, 32) for name in ("key_cache", "value_cache")}
        | {"slot_mapping": i64(0, 95)},
        "rope_write_kv_cache": {"out": f32(2, 2, 8), "query": f32(2, 2, 8)} | rotation | write,
        "moe_route": {
            "topk_weights": f32(2, 2),
            "topk_ids": i32([0, 0], [0, 0]),
            "logits": f32(2, 6),
        }
        | {"correction_bias": f32(6), "top_k": 2, "num_groups": 3, "topk_groups": 1}
        | {"scoring": "sigmoid", "renormalize": True, "scale": 1.0, "fixed_ids": None},
        "moe_experts": {
            "out": f32(2, 8),
            "x": f32(2, 8),
            "topk_weights": f32(2, 2),
            "topk_ids": i32([0, 2], [-1, 1]),
        }
        | {"gate_up": cpu().weights.pack(f32(3, 64, 8)), "gate_up_bias": f32(3, 64)}
        | {"down": cpu().weights.pack(f32(3, 8, 5)), "down_bias": f32(3, 8)}
        | {
            "num_experts": 3,
            "intermediate_size": 5,
            "act_fn": "silu",
            "limit": 0.0,
            "up_constant": 0.0,
        },
        "mla_attention": {"out": f32(2, 4, 8), "log_sum_exp": f32(2, 4)}
        | {name: f32(2, 4, 8) for name in ("query", "query_rope")}
        | cache_of(replace(shape, num_heads=1, is_mla=True, scaled_by="token"))
        | batch
        | {name: cpu().weights.pack(f32(4, 8, 8)) for name in ("absorb", "key_up", "value_up")}
        | {"kv_lora_rank": 8, "scale": 1.0, "expand_threshold": 0, "causal": True},
        "merge_attention": {"out": f32(2, 4, 8), "log_sum_exp": f32(2, 4)}
        | {"partial_out": f32(2, 3, 4, 8), "partial_lse": f32(2, 3, 4)},
        "paged_attention": {
            "out": f32(2, 4, 8),
            "log_sum_exp": f32(2, 4),
            "query": f32(2, 4, 8),
            **cache,
        }
        | batch
        | {"scale": 1.0, "window": 0, "soft_cap": 0.0, "sinks": f32(4), "alibi_slopes": f32(4)}
        | {"causal": True},
        "bias_logits": {"logits": f32(2, 8), "table_rows": i32(0, -1), "biases": f32(1, 8)}
        | {"indices": i64(0, 15), "values": f32(2)},
        "restrict_logits": {
            "logits": f32(2, 8),
            "table_rows": i32(1, -1),
            "bitmasks": i32([5], [6]),
        }
        | {"indices": i64(0, 15), "values": f32(2)},
        "penalize": {
            "logits": f32(2, 8),
            "token_ids": i32(0, 7),
            "history_offsets": i32([0, 1, 2], [0, 0, 0]),
        }
        | {"penalties": f32(2, 3)},
        "sample": {"token_ids": i64(0, 0), "logits": f32(2, 8), "temperature": f32(2), **per_row}
        | {"positions": i64(0, 0)},
    }


def valid_model_specific_calls():
    """Return valid keyword arguments for DSA, SSM, encoder, LoRA and hyper-connection kernels."""
    shape = KVBlockShape(32, 1, 8, 8, torch.float32, True, "token", True)
    latents, keys = cache_of(shape), cache_of(replace(shape, head_size_v=0))
    del latents["channel_scales"], keys["channel_scales"], keys["value_cache"]
    contexts = {
        "req_indices": i32(0, 1),
        "context_lens": i32(33, 1),
        "block_table": i32([1, 2], [0, 0]),
    }
    blocks = {"src_blocks": i32(-1, 2), "dst_blocks": i32(1, 2)}

    def zeros_named(names, *sizes):
        return {name: f32(*sizes) for name in names.split()}

    return {
        "write_dsa_cache": zeros_named("key value", 2, 1, 8)
        | latents
        | {"slot_mapping": i64(-1, 95)},
        "indexer_topk": {
            "topk_indices": i32([0, 0], [0, 0]),
            "query": f32(2, 3, 8),
            "weights": f32(2, 3),
        }
        | keys
        | contexts
        | {"top_k": 2},
        "dsa_attention": {"out": f32(2, 3, 8), "log_sum_exp": f32(2, 3)}
        | zeros_named("query query_rope", 2, 3, 8)
        | latents
        | contexts
        | {
            "topk_indices": i32([0, 9], [0, -1]),
            "window": 0,
            "cp_rank": 0,
            "cp_size": 1,
            "cp_interleave": 1,
        }
        | {"scale": 1.0, "sinks": f32(3)},
        "block_topk": {"topk_blocks": f32(2, 3, 2).int(), "query": f32(2, 3, 8)}
        | keys
        | contexts
        | {"sparse_block_size": 32, "num_local_blocks": 1, "top_k": 2},
        "block_sparse_attention": zeros_named("out query", 2, 4, 8)
        | cache_of(KVBlockShape(32, 2, 8, 8, torch.float32))
        | {"req_indices": i32(0, 1), "num_keys": i32(33, 1), "block_table": i32([1, 2], [0, 0])}
        | {"topk_blocks": i32([[0, 1]] * 2, [[0, -1]] * 2), "sparse_block_size": 32, "scale": 1.0},
        "causal_conv1d": zeros_named("out x weight", 2, 8)
        | {"bias": f32(8), "conv_state": f32(3, 8), "query_offsets": i32(0, 0)}
        | blocks
        | {"act_fn": "silu"},
        "ssm_scan": zeros_named("out query key value", 2, 2, 4)
        | zeros_named("log_decay beta", 2, 2)
        | {
            "ssm_state": f32(3, 32),
            "query_start_loc": i32(0, 1, 2),
            **blocks,
            "scale": 1.0,
            "delta_rule": True,
            "max_decode_len": 1,
        },
        "dense_attention": zeros_named("out query key value", 2, 2, 8)
        | {"query_start_loc": i32(0, 1, 2), "scale": 1.0, "window": 0},
        "apply_lora": zeros_named("out base x", 2, 8)
        | {"lora_a": f32(2, 16, 8), "lora_b": f32(2, 8, 8)}
        | {"lora_ranks": i32(8, 3), "slice_bounds": i32(0, 4, 8), "lora_indices": i32(-1, 1)},
        "hyper_connection_post": zeros_named("out streams", 2, 2, 8)
        | {"x": f32(2, 8), "mixing": f32(2, 6)},
    }


CALLS = valid_calls() | valid_model_specific_calls()
CALLS["moe_experts_with_lora"] = (
    CALLS["moe_experts"]
    | {"gate_up_a": f32(3, 16, 8), "gate_up_b": f32(3, 8, 64)}
    | {"down_a": f32(3, 8, 5), "down_b": f32(3, 8, 8)}
    | {"lora_ranks": i32(8, 0, 8), "lora_indices": i32(0, -1)}
)
ARRAYS = [
    (kernel, name)
    for kernel in CALLS
    for name, value in CALLS[kernel].items()
    if torch.is_tensor(value)
]


def call(kernel, **changes):
    """Call a kernel with its valid arguments, except for `changes`."""
    assert changes.keys() <= CALLS[kernel].keys()
    getattr(cpu().runtime, kernel)(**CALLS[kernel] | changes)


@pytest.mark.parametrize(("kernel", "name"), ARRAYS)
def test_each_array_is_checked_for_dtype_rank_and_stride(kernel, name):
    call(kernel)
    array = CALLS[kernel][name]
    strided = array.repeat_interleave(2, dim=-1)[..., ::2]
    for wrong in (array.double(), array.to(torch.int16), array[None, None], array.sum(), strided):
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
        ("linear", {"x": f32(2, 8).bfloat16()}, "x must have dtype float32"),
        ("linear", {"out": f32(1, 40).expand(2, 40)}, "keep its rows apart"),
        ("linear", {"weight": ops.unpacked_weight(f32(40, 8))}, "format of the CPU, not unpacked"),
        (
            "linear",
            {"weight": ops.PackedWeight("bf16_12", torch.zeros(2, 16, 96).byte())},
            "`headers`",
        ),
        ("linear", {"weight": quantized(scales=lambda _: None)}, "`scales`"),
        ("linear", {"weight": quantized(format=lambda _: "int8")}, "weight must have shape"),
        *(
            (
                "linear",
                {"weight": quantized(**{name: lambda x: torch.cat((x, x), dim=1)})},
                "must have shape",
            )
            for name in ("data", "scales", "zeros", "bias", "perm", "input_scale_offset")
        ),
        ("linear", {"weight": quantized(perm=lambda perm: perm + 1)}, "stay within K"),
        ("linear", {"weight": quantized(act_quant=lambda _: 5)}, "be an ActivationQuant"),
        ("linear", {"weight": quantized(group_size=lambda _: 37)}, "multiple of 32"),
        ("indexer_topk", {"req_indices": i32(0, 2)}, "outside"),
        ("dsa_attention", {"context_lens": i32(65, 1)}, "longer than its block table"),
        ("block_topk", {"context_lens": i32(65, 1)}, "longer than its block table"),
        ("block_topk", {"sparse_block_size": 48}, "whole panels"),
        ("block_topk", {"num_local_blocks": 3}, "from 1 to top_k"),
        ("block_sparse_attention", {"req_indices": i32(0, 2)}, "request is outside"),
        ("block_sparse_attention", {"num_keys": i32(65, 1)}, "more than its selected blocks"),
        ("block_sparse_attention", {"num_keys": i32(33, 0)}, "no keys"),
        ("block_sparse_attention", {"num_keys": i32(33, 33)}, "selected block is outside"),
        ("block_sparse_attention", {"topk_blocks": f32(2, 2, 2).int() + 2}, "selected block is"),
        ("block_sparse_attention", {"block_table": i32([1, 3], [0, 0])}, "outside the KV cache"),
        ("block_sparse_attention", {"sparse_block_size": 48}, "whole KV cache blocks"),
        ("causal_conv1d", {"src_blocks": i32(0, 3)}, "outside"),
        ("ssm_scan", {"dst_blocks": i32(1, 3)}, "outside"),
        ("apply_lora", {"lora_indices": i32(0, 2)}, "outside"),
        ("apply_lora", {"lora_ranks": i32(8, 9)}, "above the maximum"),
        ("moe_route", {"num_groups": 4}, "divide the experts"),
        ("moe_route", {"top_k": 3}, "within the experts of the best groups"),
        ("moe_experts", {"topk_ids": i32([0, 3], [0, 0])}, "outside the stack"),
        ("moe_experts", {"topk_ids": i32([0, -2], [0, 0])}, "outside the stack"),
        ("moe_experts_with_lora", {"lora_indices": i32(0, 1)}, "outside"),
        ("moe_experts_with_lora", {"lora_ranks": i32(8, 9, 0)}, "above the maximum"),
        ("moe_experts", {"num_experts": 4}, "weight must have shape"),
        ("write_kv_cache", {"channel_scales": None}, "either token_scales or channel_scales"),
        ("mla_attention", {"block_table": i32([1, 3], [0, 0])}, "block is outside the KV cache"),
        ("mla_attention", {"kv_lora_rank": 33}, "key_cache must have shape"),
        ("gated_linear", {"out_features": 40}, "whole panels"),
        ("activation", {"act_fn": "mish"}, "one of identity silu"),
        ("gather", {"ids": i64(0, 5)}, "outside the table"),
        ("embedding", {"ids": i64(-1, 0)}, "outside the table"),
        ("embedding", {"ids": i64(0, 40)}, "outside the table"),
        ("gated_activation", {"x": f32(2, 9)}, "even width"),
        ("merge_attention", {"partial_out": f32(2, 3, 5, 8)[:, :, :4]}, "follow one another"),
        ("rotary", {"positions": i64(0, 5)}, "outside the RoPE table"),
        ("rotary", {"cos_sin": f32(5, 10)}, "at most the head size"),
        ("write_kv_cache", {"slot_mapping": i64(0, 96)}, "slot is outside the KV cache"),
        ("write_kv_cache", {"slot_mapping": i64(-2, 0)}, "slot is outside the KV cache"),
        ("read_kv_cache", {"slot_mapping": i64(0, 96)}, "slot is outside the KV cache"),
        ("read_kv_cache", {"slot_mapping": i64(-1, 0)}, "slot is outside the KV cache"),
        ("rope_write_kv_cache", {"positions": i64(-1, 0)}, "outside the RoPE table"),
        ("write_kv_cache", {"value": f32(2, 2, 8).half()}, "value must have dtype float32"),
        ("write_kv_cache", {"key": f32(2, 3, 8), "value": f32(2, 3, 8)}, "as many heads"),
        ("paged_attention", {"block_table": i32([1, 3], [0, 0])}, "block is outside the KV cache"),
        ("paged_attention", {"block_table": i32([1, 2], [-1, 0])}, "block is outside the KV cache"),
        ("paged_attention", {"seq_lens": i32(65, 1)}, "longer than its block table"),
        ("paged_attention", {"seq_lens": i32(-1, 1)}, "shorter than its queries"),
        ("paged_attention", {"causal": False}, "be set for ALiBi"),
        ("paged_attention", {"query_start_loc": i32(1, 1, 2)}, "begin at 0"),
        ("paged_attention", {"query_start_loc": i32(0, 1, 3)}, "rise to num_tokens"),
        ("paged_attention", {"query_start_loc": i32(0, 1, 0)}, "rise to num_tokens"),
        ("paged_attention", {"query_start_loc": i32(0, 1, 1)}, "end at num_tokens"),
        ("paged_attention", {"scale": -1.0}, "scale must be positive"),
        ("bias_logits", {"table_rows": i32(0, 1)}, "outside the table"),
        ("restrict_logits", {"indices": i64(0, 16)}, "outside the logits"),
        ("penalize", {"token_ids": i32(0, 8)}, "outside the vocabulary"),
        ("penalize", {"history_offsets": i32([0, 1, 3], [0, 0, 0])}, "outside token_ids"),
    ],
)
def test_a_wrong_value_is_named(kernel, changes, message):
    with pytest.raises(ValueError, match=message):
        call(kernel, **changes)


@pytest.mark.parametrize("kernel", ["paged_attention", "mla_attention"])
def test_a_request_without_keys_gives_zeros_without_a_log_sum_exp(kernel):
    out = torch.ones_like(CALLS[kernel]["out"])
    call(kernel, out=out, seq_lens=i32(0, 1), log_sum_exp=None)
    assert not out[0].any()


def test_a_damaged_compressed_weight_is_refused():
    weight = cpu(compress=True).weights.pack(f32(40, 8).bfloat16())
    x = f32(2, 8).bfloat16()
    call("linear", x=x, weight=weight)
    with pytest.raises(ValueError, match="point into the escapes"):
        call("linear", x=x, weight=replace(weight, headers=weight.headers + 1))
    with pytest.raises(ValueError, match="end with the step -1"):
        call("linear", x=x, weight=replace(weight, escapes=weight.escapes + 1))


def test_a_recorded_call_takes_its_token_count_when_it_runs():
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
