"""A user's Cell is built from Piton's layers as the guide shows, and is told of any misuse."""

import re
from pathlib import Path

import mindspore
import pytest
import torch
import transformers
from mindspore import nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.checkpoints import random_prompts
from tests.support.engines import engine, generate, worker_of
from tests.support.formats import dequantized_model, quantized_checkpoint
from tests.support.oracle import FLOAT32_BOUND, ROUNDED_LENGTHS, Oracle, assert_rounds_as
from vllm_piton.errors import StartupError
from vllm_piton.mindspore import layers, register
from vllm_piton.mindspore.llama import Llama
from vllm_piton.plugin.models.mindspore.runtime import to_mindspore, to_torch

pytestmark, full = pytest.mark.mindspore, pytest.mark.full
MINDSPORE = {"model_impl": "mindspore"}
GUIDE = (Path(__file__).parents[2] / "docs/guides/mindspore.md").read_text()


def class_in_the_guide(name):
    (code,) = (x for x in re.findall(r"```python\n(.*?)```", GUIDE, re.S) if f"class {name}" in x)
    exec(code, namespace := {})
    return namespace[name]


class Block(nn.Cell):
    def __init__(self, config, rank):
        super().__init__()
        size, epsilon = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = layers.RMSNorm(rank, size, epsilon)
        self.self_attn = class_in_the_guide("Qwen3Attention")(config, rank)
        self.post_attention_layernorm = layers.RMSNorm(rank, size, epsilon)
        self.mlp = nn.Cell()
        sizes = config.num_experts, config.num_experts_per_tok, size, config.moe_intermediate_size
        self.mlp.experts = layers.FusedMoE(rank, *sizes, renormalize=config.norm_topk_prob)

    def construct(self, x, positions, rotary):
        x = x + self.self_attn(self.input_layernorm(x), positions, rotary)
        return x + self.mlp.experts(self.post_attention_layernorm(x))


class Qwen3Moe(nn.Cell):
    weight_prefix = "model."

    def __init__(self, config, rank):
        super().__init__()
        self.embed_tokens = layers.Embedding(rank, config.vocab_size, config.hidden_size)
        self.rotary = layers.RotaryEmbedding(rank, config, config.head_dim)
        self.layers = nn.CellList([Block(config, rank) for _ in range(config.num_hidden_layers)])
        self.norm = layers.RMSNorm(rank, config.hidden_size, config.rms_norm_eps)
        self.lm_head = layers.LMHead(rank, config.vocab_size, config.hidden_size)

    def construct(self, token_ids, positions):
        x = self.embed_tokens(token_ids)
        for layer in self.layers:
            x = layer(x, positions, self.rotary)
        return self.norm(x)

    def logits(self, hidden):
        return self.lm_head(hidden)


def test_a_users_cell_agrees(tiny):
    register("Qwen3MoeForCausalLM", Qwen3Moe)
    with engine(tiny("qwen3_moe"), **MINDSPORE) as llm:
        outputs = generate(llm, random_prompts(1, 31, 101), prompt_logprobs=2)
        assert worker_of(llm).runner.forward.graphs["backbone"].why_eager is None
    assert Oracle(tiny("qwen3_moe")).worst_error(outputs) < FLOAT32_BOUND


@full
def test_a_users_cell_takes_w8a8():
    register("Qwen3MoeForCausalLM", Qwen3Moe)
    with engine(str(quantized_checkpoint(case := "modelslim-w8a8-qwen3moe")), **MINDSPORE) as llm:
        outputs = generate(llm, random_prompts(*ROUNDED_LENGTHS), prompt_logprobs=2)
    oracles = (Oracle(dequantized_model(case, round_activations=x)) for x in (True, False))
    assert_rounds_as(outputs, *oracles)


class Rank:
    index, size, dtype = 0, 1, mindspore.float32


@full
def test_a_scaled_rope_rotates_the_part_of_a_head_that_it_is_told_to(tiny):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    rope |= {"rope_theta": 1e4, "partial_rotary_factor": 0.5}
    config = transformers.PhiConfig(hidden_size=64, num_attention_heads=2, rope_parameters=rope)

    class WithRotary(Llama):
        def __init__(self, llama_config, rank):
            super().__init__(llama_config, rank)
            built.append(layers.RotaryEmbedding(rank, config, 32, 16))
            self.half_rotary = built[0]

    built, x, positions = [], torch.randn(3, 2, 32), torch.tensor([0, 9, 200])
    register("LlamaForCausalLM", WithRotary)
    with engine(tiny("llama"), **MINDSPORE):
        rotated = to_torch(built[0](*map(to_mindspore, (positions, x, x)))[1])
    frequencies, factor = ROPE_INIT_FUNCTIONS["yarn"](config)
    turns = torch.polar(torch.tensor(factor), positions[:, None, None] * frequencies)
    pairs = torch.complex(x[..., :8], x[..., 8:16]) * turns
    torch.testing.assert_close(rotated, torch.cat((pairs.real, pairs.imag, x[..., 16:]), -1))


class WrongWidth(Llama):
    def construct(self, token_ids, positions):
        return self.model.norm(self.model.embed_tokens(token_ids)[:, :8])


class WrongDtype(Llama):
    def construct(self, token_ids, positions):
        return self.model.norm(self.model.embed_tokens(token_ids).half())


class FloatTokenIds(Llama):
    def construct(self, token_ids, positions):
        return self.model.embed_tokens(token_ids.float())


class LayerOutsideTheModel(Llama):
    def __init__(self, config, rank):
        super().__init__(config, rank)
        self.norms = {"last": layers.RMSNorm(rank, config.hidden_size, 1e-6)}

    def construct(self, token_ids, positions):
        return self.norms["last"](super().construct(token_ids, positions))


class LoadedTwice(Llama):
    def __init__(self, config, rank):
        super().__init__(config, rank)
        self.model.layers[0].mlp.up_proj = layers.Linear(rank, 96, 160)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (WrongWidth, r"RMSNorm takes \[num_tokens, 96\] or .*, not \[\d+, 8\]"),
        *(
            pytest.param(*case, marks=full)
            for case in (
                (WrongDtype, "RMSNorm takes a tensor in Float32, not in Float16"),
                (FloatTokenIds, "Embedding takes integers"),
                (LayerOutsideTheModel, "This RMSNorm is no part of the model"),
                (LoadedTwice, "would load model.layers.0.mlp.up_proj.weight"),
            )
        ),
    ],
)
def test_a_cell_that_misuses_a_layer_does_not_start(tiny, cell, message):
    register("LlamaForCausalLM", cell)
    with (
        pytest.raises((StartupError, ValueError), match=message),
        engine(tiny("llama"), **MINDSPORE),
    ):
        pass


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: layers.GatedLinear(Rank, 8, 8, activation="mish"), "no activation mish"),
        (lambda: layers.FusedMoE(Rank, 8, 2, 8, 8, scoring="tanh"), "and not by tanh"),
        (lambda: layers.FusedMoE(Rank, 8, 3, 8, 8, num_groups=4), "cannot choose 3 of 8"),
        (lambda: layers.FusedMoE(Rank, 8, 1, 8, 8, num_groups=3), "of 3 equal groups"),
        (lambda: layers.RotaryEmbedding(Rank, None, 16, 32), "cannot rotate 32"),
    ],
)
def test_a_layer_refuses_arguments_that_it_cannot_follow(create, message):
    with pytest.raises(StartupError, match=message):
        create()


def test_the_guide_lists_every_layer():
    assert all(f"| `{name}(" in GUIDE for name in layers.__all__)
