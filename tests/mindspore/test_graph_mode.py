"""A Cell of Piton's layers is replayed as a graph, and any other runs eagerly, to the same text."""

import operator

import mindspore
import numpy as np
import pytest
import torch
from mindspore import Tensor, mint, nn, ops

from tests.support.checkpoints import random_prompts
from tests.support.engines import engine, generate, worker_of
from tests.support.oracle import FLOAT32_BOUND, Oracle
from vllm_piton.graph.ir import NotReplayableError
from vllm_piton.mindspore import register
from vllm_piton.mindspore.llama import Llama
from vllm_piton.plugin.models.mindspore import runtime
from vllm_piton.plugin.models.mindspore.traced import TracedTensor

pytestmark, full = pytest.mark.mindspore, pytest.mark.full
MINDSPORE = {"model_impl": "mindspore"}
PROMPTS = random_prompts(1, 31, 101)


@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("qwen2", marks=full)])
def test_pitons_cells_are_replayed_without_host_nodes(tiny, family):
    steps = []
    with engine(tiny(family), **MINDSPORE) as llm:
        worker_of(llm).model.cell.register_forward_hook(lambda *_: steps.append(1))
        outputs, graphs = generate(llm, PROMPTS), worker_of(llm).runner.forward.graphs
    assert {name: (x.why_eager, x.host_nodes) for name, x in graphs.items()} == {
        "backbone": (None, []),
        "lm_head": (None, []),
    }
    assert not steps and Oracle(tiny(family)).worst_error(outputs) < FLOAT32_BOUND


def llama_ending_in(function):
    class Changed(Llama):
        def construct(self, token_ids, positions):
            return function(super().construct(token_ids, positions))

    return Changed


def halve_in_place(x):
    alias = x
    alias *= 0.5
    return x if alias is x else alias


@pytest.mark.parametrize(
    ("halve", "why_eager"),
    [
        (lambda x: ops.mul(x, 0.5), "test_graph_mode.py:"),
        pytest.param(lambda x: (x + x) / 4, None, marks=full),
        pytest.param(lambda x: x * Tensor(0.5), "needs a real MindSpore tensor", marks=full),
        pytest.param(lambda x: x * 0.5 if isinstance(x, Tensor) else x, "needs a real", marks=full),
        pytest.param(halve_in_place, "needs a real", marks=full),
        pytest.param(
            lambda x: x * 0.5 if x.shape[0] < 20 else ops.mul(x, 0.5),
            "branches on the token count",
            marks=full,
        ),
    ],
)
def test_what_construct_computes_is_never_left_out(tiny, halve, why_eager):
    register("LlamaForCausalLM", llama_ending_in(halve))
    with engine(tiny("llama"), **MINDSPORE) as llm:
        outputs = generate(llm, PROMPTS, prompt_logprobs=2)
        reason = worker_of(llm).runner.forward.graphs["backbone"].why_eager
    assert why_eager in reason if why_eager else reason is None
    oracle = Oracle(tiny("llama"))
    oracle.model.model.norm.register_forward_hook(lambda module, inputs, output: output * 0.5)
    assert oracle.worst_error(outputs) < FLOAT32_BOUND


@pytest.fixture
def x():
    runtime.start("CPU", torch.device("cpu"), 1)
    return torch.randn(3, 8)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (2 * x + 1.5) * x - x / 3 + (1 + x[:, :1]),
        lambda x: x.reshape(x.shape[0], x.ndim, -1)[..., 1::2],
        lambda x: x.reshape((-1, 4))[:, None, -3:],
        lambda x: x[:, 5] if x.dtype == mindspore.float32 else x,
    ],
)
def test_a_stand_in_computes_what_mindspore_does(x, function):
    expected = runtime.to_torch(function(runtime.to_mindspore(x)))
    torch.testing.assert_close(function(TracedTensor(x)).tensor, expected)


@pytest.mark.parametrize(
    "function",
    [
        *(bool, len, list, float, Tensor, np.asarray, operator.neg, operator.index),
        *(ops.silu, ops.sigmoid, ops.zeros_like, ops.shape, ops.stop_gradient, mint.exp, nn.ReLU()),
        lambda x: x.asnumpy(),
        lambda x: x == 0,
        lambda x: x > 0,
        lambda x: x[[0, 1]],
        lambda x: x[Tensor([0])],
        lambda x: x + TracedTensor(x.tensor.half()),
        lambda x: TracedTensor(x.tensor.long()) / 2,
        lambda x: isinstance(x, Tensor),
        lambda x: hasattr(x, "astype"),
        lambda x: operator.iadd(x, x),
        lambda x: operator.setitem(x, 0, 0),
        lambda x: Tensor(2.0) * x,
        lambda x: ops.cat((x, x)),
        lambda x: ops.gather(ops.ones(4), x, 0),
        lambda x: ops.ones(4)[x],
        lambda x: ops.MatMul(transpose_b=True)(x, x),
        lambda x: mint.nn.functional.linear(x, ops.ones((2, 8))),
    ],
)
def test_a_stand_in_refuses_all_else(x, function):
    with pytest.raises((NotReplayableError, TypeError, ValueError, RuntimeError, IndexError)):
        function(TracedTensor(x))
