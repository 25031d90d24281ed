"""Quantized checkpoints under TP, PP, DP, EP and EPLB."""

import pytest
import torch

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.formats import CASES, dequantized_model, quantized_checkpoint
from tests.support.oracle import FLOAT32_BOUND, Oracle, assert_within_twice_its_own_error
from vllm_piton.quant.matrix import QuantizedMatrix

full = pytest.mark.full
PROMPTS = random_prompts(1, 2, 31, 101, 150)
EPLB = {
    "enable_eplb": True,
    "eplb_config": {"num_redundant_experts": 2, "step_interval": 4, "window_size": 4},
}


def served(case, **options):
    with cluster(quantized_checkpoint(case), **options) as ranks:
        outputs = ranks.generate(PROMPTS[:1]) + ranks.generate(PROMPTS, prompt_logprobs=2)
        return outputs, ranks.ask("facts")


def assert_agrees(outputs, case):
    exact = Oracle(dequantized_model(case, round_activations=False))
    assert_within_twice_its_own_error(
        outputs, exact, Oracle(dequantized_model(case, CASES[case].dtype))
    )


def test_a_w8a8_deepseek_with_dp_tp_and_ep_in_graph_mode():
    case = "modelslim-published-deepseek"
    outputs, facts = served(case, dtype="bfloat16", tp=2, dp=2, ep=True)
    assert_agrees(outputs, case)
    for rank_facts in facts:
        assert not rank_facts.on_host and set(rank_facts.collectives) == {
            "backbone",
            "backbone by all-to-all",
            "lm_head",
        }
        assert set(rank_facts.experts.values()) == {(2, 128)}
        assert {name.rpartition(".")[2] for name in rank_facts.quantized_layers} >= {
            "o_proj",
            "down_proj",
            "routed_experts",
        }


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("modelslim-legacy-smooth-c8-qwen2", {"tp": 2}),
        *(
            pytest.param(*value, marks=full)
            for value in (
                ("modelslim-w8a8-qwen3moe", {"tp": 2}),
                ("modelslim-w8a8-llama", {"tp": 2, "pp": 2}),
                ("modelslim-c8-asym-llama", {"tp": 8}),
                (
                    "modelslim-mixed-qkv-qwen2",
                    {"tp": 2, "settings": {"enable_matmul_allreduce": True}},
                ),
                ("modelslim-w4a8-group-qwen3moe", {"dp": 2, "ep": True, **EPLB}),
                ("ct-w8a8-static-qwen3moe", {"tp": 2, "ep": True, **EPLB}),
                (
                    "modelslim-published-deepseek",
                    {"dp": 2, "settings": {"layer_sharding": ["o_proj"]}},
                ),
            )
        ),
    ],
)
def test_formats_that_quantize_activations(case, options):
    outputs, facts = served(case, dtype="auto", **options)
    assert_agrees(outputs, case)
    assert all(
        any(name.endswith("o_proj") for name in rank_facts.quantized_layers) for rank_facts in facts
    )


@full
@pytest.mark.parametrize(
    ("case", "options", "stays_quantized"),
    [
        ("awq-w4-llama", {"tp": 4}, True),
        ("gptq-w4-actorder-llama", {"tp": 2}, False),
        ("ct-w4a16-deepseek", {"tp": 2, "dp": 2}, True),
        ("fp8-block-deepseek-ragged", {"tp": 2, "ep": True}, True),
    ],
)
def test_weight_only_formats(case, options, stays_quantized):
    outputs, facts = served(case, **options)
    assert Oracle(dequantized_model(case)).worst_error(outputs) < FLOAT32_BOUND
    for rank_facts in facts:
        assert (
            any(name.endswith("o_proj") for name in rank_facts.quantized_layers) == stays_quantized
        )


@pytest.mark.parametrize(
    ("group", "inputs", "shard_group_size"),
    [
        (384, range(96, 192), 96),
        (128, range(128, 384), 128),
        (128, range(192, 384), 64),
        (128, range(0, 192), 64),
        (128, range(0, 96), 32),
        (128, range(96, 192), 32),
        (128, range(0, 200), 128),
        (128, range(140, 200), 60),
        (128, range(100, 200), None),
    ],
)
def test_slicing_input_channels_preserves_the_dequantized_weights(group, inputs, shard_group_size):
    generator = torch.Generator().manual_seed(0)
    qweight = torch.randint(-8, 8, (5, 384), generator=generator).to(torch.int8)
    scales, zeros = torch.rand(2, 5, 384 // group, generator=generator)
    matrix = QuantizedMatrix(qweight, scales, 4, group, zeros=zeros)
    part = matrix.slice_inputs(inputs)
    assert (part and part.group_size) == shard_group_size
    assert not part or torch.equal(part.dequantized(), matrix.dequantized()[:, inputs])
