"""The kernels on many threads: the same bits, and enough tasks at the sizes of published models."""

from functools import cache

import numpy as np
import pytest
import torch

from tests.devices.cpu import test_attention, test_mla, test_moe, test_sample
from tests.support.kernels import assert_same_bits, cpu, normal, run_on
from tests.support.kv_caches import random_block_table
from tests.support.matrices import BlockSpec, QuantSpec, packed
from vllm_piton import ops
from vllm_piton.devices.cpu import _native
from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.kv_cache.spec import KVBlockShape
from vllm_piton.quant.levels import Levels
from vllm_piton.quant.matrix import ActivationQuant
from vllm_piton.settings import Settings

BF16 = torch.bfloat16
SPECS = {
    "int8": QuantSpec("int8", 128, ActivationQuant.HADAMARD, False, False, BF16, True),
    "int4": QuantSpec("int4", 128, ActivationQuant.NONE, True, False, BF16),
    "fp8": QuantSpec("float8", 128, ActivationQuant.NONE, False, False, BF16),
    "blocks": BlockSpec((4, Levels.NORMAL), 64, 8, ActivationQuant.HADAMARD, True, BF16),
}


@cache
def on_three_nodes(instruction_set):
    device = CpuDevice(Settings(cpu_instruction_set=instruction_set, cpu_threads=7))
    device.runtime = _native.Runtime(instruction_set, 7, [_native.Node(n, []) for n in (3, 1, 3)])
    return device


def assert_same_on_all(device, run):
    """Assert that `run(device)` returns the same tensor whatever the device's threads."""
    name = device.instruction_set
    expected = run(cpu(name, 1))
    for other in (*(cpu(name, threads) for threads in (2, 7, 96)), on_three_nodes(name)):
        assert_same_bits(run(other), expected)


def linear(m, n, k, format="bfloat16", is_gated=False):
    generator = torch.Generator()
    x = normal(generator, m, k, dtype=BF16)
    if format in SPECS:
        weight = packed(cpu(), SPECS[format].matrix(generator, n, k))
    else:
        matrix = normal(generator, n, k, dtype=BF16)
        # Each of these weights is outside its panel's palette.
        matrix[::7, ::401] *= 2.0**-40
        weight = packed(cpu(compress=format == "bf16_12"), matrix)
        assert (weight.format == "bf16_12") == (format == "bf16_12")
    operator, last = (ops.gated_linear, "silu") if is_gated else (ops.linear, torch.float32)
    return lambda device: run_on(device, operator, x, weight, None, n, last)


def attention(seq_lens, query_lens, num_heads, num_kv_heads, head_size, window=0):
    generator = torch.Generator()
    block_table, slots = random_block_table(generator, seq_lens, 32)
    case = test_attention.Case(
        KVBlockShape(32, num_kv_heads, head_size, head_size, BF16),
        seq_lens,
        query_lens,
        block_table,
        slots,
        *normal(generator, 2, len(slots), num_kv_heads, head_size, dtype=BF16),
        normal(generator, sum(query_lens), num_heads, head_size, dtype=BF16),
        (head_size**-0.5, window, 0.0, None, None),
    )

    def run(device):
        out, log_sum_exp = case.attend(device)
        return torch.cat((out.float(), log_sum_exp[..., None]), dim=-1)

    return run


def mla(seq_lens, query_lens, num_heads, latent_size=64, head_size=32):
    shape = KVBlockShape(32, 1, latent_size, 32, BF16, True)
    sizes = num_heads, head_size, head_size
    case = test_mla.Case(shape, sizes, seq_lens, query_lens, torch.Generator())
    return lambda device: case.attend(device, 40)


def moe(num_tokens, num_experts, hidden_size, intermediate_size):
    generator = torch.Generator()
    shapes = (2 * intermediate_size, hidden_size), (hidden_size, intermediate_size)
    return test_moe.Layer(
        normal(generator, num_tokens, hidden_size, dtype=BF16),
        torch.rand(num_tokens, 8, generator=generator),
        torch.rand(num_tokens, num_experts + 1, generator=generator).argsort()[:, :8].int() - 1,
        [normal(generator, num_experts, *x, dtype=BF16, scale=0.1) for x in shapes],
        [None, None],
        (num_experts, intermediate_size, "silu", 0.0, 0.0),
    ).run


def ssm_scan(num_tokens, num_heads, key_size, value_size):
    generator, none = torch.Generator(), torch.full((num_tokens,), -1, dtype=torch.int32)
    query, key = normal(generator, 2, num_tokens, num_heads, key_size, scale=key_size**-0.5)
    value = normal(generator, num_tokens, num_heads, value_size)
    beta = torch.rand(num_tokens, num_heads, generator=generator)
    state = torch.zeros(1, num_heads * key_size * value_size)
    starts = torch.tensor([0, num_tokens], dtype=torch.int32)
    arguments = query, key, value, -beta, beta, state, starts, none, none, 1.0, True, 1
    return lambda device: run_on(device, ops.ssm_scan, *arguments)


def convolution(num_tokens, channels):
    generator, none = torch.Generator(), torch.full((num_tokens,), -1, dtype=torch.int32)
    x, weight = (normal(generator, rows, channels, dtype=BF16) for rows in (num_tokens, 4))
    state, offsets = x.new_zeros(1, 3 * channels), torch.arange(num_tokens, dtype=torch.int32)
    arguments = x, weight, None, state, offsets, none, none, "silu"
    return lambda device: run_on(device, ops.causal_conv1d, *arguments)


def indexer(num_entries, top_k):
    generator, num_blocks = torch.Generator(), num_entries // 32
    query, weights = normal(generator, 2, 4, 32), normal(generator, 2, 4)
    keys, table = normal(generator, num_blocks, 1, 32, 32), torch.arange(num_blocks)[None].int()
    contexts = torch.zeros(2).int(), torch.full((2,), num_entries).int(), table
    return lambda device: run_on(
        device, ops.indexer_topk, query, weights, keys, None, *contexts, top_k
    )


def sample(num_logits, vocab_size, **options):
    logits = normal(torch.Generator(), num_logits, vocab_size, scale=3).round()
    params = test_sample.arguments(num_logits, seeds=torch.arange(num_logits), **options)
    return lambda device: run_on(device, ops.sample, logits, *params)


@pytest.mark.parametrize("format", ["bfloat16", "bf16_12", *SPECS])
@pytest.mark.parametrize(
    ("m", "n", "k", "is_gated"),
    [(1, 300, 4200, False), (37, 128, 2200, True), (300, 97, 1100, False)],
)
def test_a_gemm_has_the_same_bits_however_it_is_split(device, format, m, n, k, is_gated):
    assert_same_on_all(device, linear(m, n, k, format, is_gated))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: attention([9000, 3, 1300], [1, 3, 70], 6, 2, 32), id="attention"),
        pytest.param(lambda: attention([5000], [2], 14, 1, 32, window=3001), id="window"),
        pytest.param(lambda: mla([4000, 700], [1, 1], 40), id="absorbed MLA"),
        pytest.param(lambda: mla([1200], [45], 3), id="expanded MLA"),
        pytest.param(lambda: moe(200, 12, 1100, 32), id="MoE"),
        pytest.param(lambda: ssm_scan(20, 3, 33, 100), id="SSM scan"),
        pytest.param(lambda: convolution(90, 1000), id="convolution"),
        pytest.param(lambda: indexer(3200, 100), id="indexer"),
        pytest.param(lambda: sample(5, 40_001), id="sampling"),
        pytest.param(lambda: sample(5, 40_001, temperature=0.0), id="greedy"),
        pytest.param(lambda: sample(5, 40_001, top_p=0.99), id="top-p alone"),
        pytest.param(lambda: sample(5, 40_001, top_k=9000, top_p=0.9), id="top-p"),
    ],
)
def test_a_kernel_has_the_same_bits_on_any_threads(device, make):
    assert_same_on_all(device, make())


@pytest.mark.parametrize(
    ("kernel", "make"),
    [
        pytest.param("linear", lambda: linear(1, 2048, 4096), id="Qwen3's o_proj"),
        pytest.param("linear", lambda: linear(2048, 128, 64), id="a router's prefill"),
        pytest.param("paged_attention", lambda: attention([32_000], [1], 8, 1, 32), id="GQA"),
        pytest.param("mla_attention", lambda: mla([32_000], [1], 128), id="long MLA decode"),
        pytest.param("mla_attention", lambda: mla([1800] * 8, [1] * 8, 128), id="MLA batch"),
        pytest.param("mla_attention", lambda: mla([32_000], [40], 1, 32), id="long MLA prefill"),
        pytest.param("moe_experts", lambda: moe(2048, 128, 32, 32), id="MoE prefill"),
        pytest.param("ssm_scan", lambda: ssm_scan(8, 32, 128, 128), id="Qwen3-Next's scan"),
        pytest.param("causal_conv1d", lambda: convolution(256, 8192), id="its convolution"),
    ],
)
def test_large_work_gives_each_of_96_threads_but_the_poster_a_task(kernel, make):
    run = make()
    (call,) = (x for x in cpu().trace(lambda: run(cpu()), 96) if x.kernel.startswith(kernel))
    # Of the jobs that read the weights or a cache. The convolution has only one job.
    jobs = [job for job in call.jobs if job.bytes] or call.jobs
    assert jobs and all(np.diff(job.shares[1:]).min() > 0 for job in jobs)


@pytest.mark.parametrize(
    ("num_threads", "num_tokens", "is_spared"), [(96, 1, True), (96, 300, False), (16, 1, False)]
)
def test_only_a_small_step_on_many_threads_spares_the_poster(num_threads, num_tokens, is_spared):
    run = linear(num_tokens, 4096, 256)
    _, call = cpu().trace(lambda: run(cpu()), num_threads)
    assert (call.jobs[-1].shares[1] == 0) == is_spared


def test_a_trace_gives_the_same_result_and_counts_the_bytes_of_the_weight():
    run, results = linear(3, 256, 2048), []
    host, call = cpu().trace(lambda: results.append(run(cpu())), 96)
    assert_same_bits(results[0], run(cpu()))
    assert (host.kernel, call.kernel) == ("host", "linear 256x2048")
    assert sum(job.bytes for job in call.jobs) == 256 * 2048 * 2
    assert host.serial_seconds > 0 and all(job.seconds.min() > 0 for job in call.jobs)
