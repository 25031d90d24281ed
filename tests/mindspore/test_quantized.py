"""Quantized weights: Piton's Cells keep them quantized, and MindSpore's parameters refuse them."""

import shutil

import pytest
from mindspore import Parameter, nn, ops
from safetensors.torch import load_file, save_file

from tests.parallel.test_quantized import PROMPTS, assert_agrees
from tests.plugin.loader.test_online_quantization import quantize
from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.engines import engine, generate, quantized_weights_of
from tests.support.formats import (
    dequantized_model,
    dequantized_weights,
    quantized_checkpoint,
    source_model,
)
from tests.support.formats.store import case_folder
from tests.support.oracle import ROUNDED_LENGTHS, Oracle, assert_rounds_as
from vllm_piton.errors import StartupError
from vllm_piton.mindspore import register
from vllm_piton.mindspore.llama import Llama

pytestmark, full = pytest.mark.mindspore, pytest.mark.full
MINDSPORE = {"model_impl": "mindspore"}
DEEPSEEK, SMOOTHED = "modelslim-published-deepseek", "modelslim-smooth-qwen2"


def oracles(case):
    return (Oracle(dequantized_model(case, round_activations=x)) for x in (True, False))


@pytest.mark.parametrize(
    ("case", "eager"),
    [
        (DEEPSEEK, False),
        pytest.param(DEEPSEEK, True, marks=full),
        pytest.param(SMOOTHED, True, marks=full),
        *(
            pytest.param(case, False, marks=full)
            for case in (
                SMOOTHED,
                "modelslim-legacy-smooth-c8-qwen2",
                "modelslim-mixed-qkv-qwen2",
                "modelslim-w4a8-experts-deepseek",
                "fp8-block-deepseek",
                "ct-w4a16-vocab-qwen2",
                "awq-w4-llama",
            )
        ),
    ],
)
def test_a_quantized_checkpoint_agrees_and_stays_quantized(case, eager):
    with engine(str(quantized_checkpoint(case)), enforce_eager=eager, **MINDSPORE) as llm:
        outputs = generate(llm, random_prompts(*ROUNDED_LENGTHS), prompt_logprobs=2)
        num_quantized = quantized_weights_of(llm)
    # MLA absorbs kv_b_proj into both the query and the output, so that weight stays in float.
    weights = dequantized_weights(case).items()
    assert num_quantized >= sum(x.numel() for name, x in weights if "kv_b" not in name)
    assert_rounds_as(outputs, *oracles(case))


@full
@pytest.mark.parametrize("case", [DEEPSEEK, SMOOTHED])
def test_tp_ranks_shard_a_quantized_checkpoint(case):
    with cluster(quantized_checkpoint(case), tp=2, **MINDSPORE) as ranks:
        assert_agrees(ranks.generate(PROMPTS, prompt_logprobs=2), case)


@full
def test_a_float_checkpoint_is_quantized_as_it_loads():
    with engine(str(case_folder(DEEPSEEK) / "source"), quantization="int4", **MINDSPORE) as llm:
        outputs = generate(llm, random_prompts(*ROUNDED_LENGTHS), prompt_logprobs=2)
        num_quantized = quantized_weights_of(llm)
    rounding, unrounded = source_model(DEEPSEEK), source_model(DEEPSEEK)
    assert num_quantized >= quantize(rounding, 4, True) == quantize(unrounded, 4, False)
    assert_rounds_as(outputs, Oracle(rounding), Oracle(unrounded))


class Plain(nn.Cell):
    """A layer with a MindSpore parameter for its weight."""

    def __init__(self, *shape):
        super().__init__()
        self.weight = Parameter(ops.zeros(shape))


class OnlyParameters(Plain):
    def __init__(self, config, rank):
        super().__init__(4)
        rank.attention(config.num_attention_heads, config.num_key_value_heads, 16)

    def logits(self, hidden):
        return hidden


class PlainProjection(Llama):
    def __init__(self, config, rank):
        super().__init__(config, rank)
        self.model.layers[1].mlp.down_proj = Plain(config.hidden_size, config.intermediate_size)


class PlainNorm(Llama):
    def __init__(self, config, rank):
        super().__init__(config, rank)
        self.model.layers[1].input_layernorm = Plain(config.hidden_size)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (OnlyParameters, "cannot take quantized weights, since it has none of Piton's linear"),
        pytest.param(
            PlainProjection, r"1\.mlp\.down_proj\.weight is a MindSpore param", marks=full
        ),
        pytest.param(PlainNorm, r"layers\.1\.input_layernorm\.bias has no place", marks=full),
    ],
)
def test_a_quantized_checkpoint_is_refused_where_it_meets_a_mindspore_parameter(cell, message):
    register("Qwen2ForCausalLM", cell)
    with (
        pytest.raises(StartupError, match=message),
        engine(str(quantized_checkpoint(SMOOTHED)), **MINDSPORE),
    ):
        pass


@full
def test_online_quantization_is_refused_where_it_would_do_nothing(tiny):
    register("LlamaForCausalLM", OnlyParameters)
    with (
        pytest.raises(StartupError, match="cannot take quantized weights"),
        engine(tiny("llama"), quantization="int8", **MINDSPORE),
    ):
        pass


@full
def test_a_quantized_checkpoint_without_a_bias_is_refused(tmp_path):
    folder = shutil.copytree(quantized_checkpoint("awq-w4-qwen2"), tmp_path / "model")
    tensors = load_file(file := folder / "model.safetensors")
    del tensors["model.layers.1.self_attn.k_proj.bias"]
    save_file({name: x.clone() for name, x in tensors.items()}, file)
    with (
        pytest.raises(StartupError, match=r"does not have all of .*\.1\.self_attn\.qkv_proj\.bias"),
        engine(str(folder), **MINDSPORE),
    ):
        pass
