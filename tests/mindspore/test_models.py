"""Piton's own MindSpore Cells agree with transformers, and really are MindSpore Cells."""

from collections import Counter

import mindspore
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.checkpoints import (
    CONFIGS,
    EXPERT_CONFIGS,
    WINDOW,
    random_prompts,
    write_checkpoint,
)
from tests.support.cluster import cluster
from tests.support.drafters.checks import DRAFTED, FIXED_DRAFT_LENGTH
from tests.support.engines import SMOL, engine, generate, tokens_of, worker_of
from tests.support.oracle import (
    FLOAT32_BOUND,
    Oracle,
    assert_agrees_in_every_situation,
    assert_within_twice_its_own_error,
)
from vllm_piton.mindspore import register
from vllm_piton.mindspore.llama import Llama
from vllm_piton.plugin.models.mindspore.runtime import to_mindspore, to_torch

pytestmark, full = pytest.mark.mindspore, pytest.mark.full
MINDSPORE = {"model_impl": "mindspore"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
LENGTHS = 1, 31, 64, 101, 150


def changed(family, **changes):
    config = (CONFIGS | EXPERT_CONFIGS)[family]()
    return type(config).from_dict(config.to_dict() | changes)


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3", pytest.param("llama", marks=full)])
def test_a_tiny_model_agrees_in_chunks_from_a_prefix_and_after_preemption(tiny, family):
    prompts, crowd = random_prompts(*LENGTHS), random_prompts(60, 60, 60, seed=1)
    with engine(tiny(family), num_gpu_blocks_override=10, **MINDSPORE) as llm:
        assert_agrees_in_every_situation(llm, Oracle(tiny(family)), prompts, crowd)


def test_the_real_smollm2_agrees_and_loads_with_a_progress_bar(capfd):
    with engine(SMOL, dtype="auto", use_tqdm_on_load=True, **MINDSPORE) as llm:
        assert llm.model_config.dtype == torch.float32
        prompts = ["The capital of France is", "def fibonacci(n):" * 12]
        outputs = generate(llm, prompts, prompt_logprobs=2, max_tokens=6)
    assert "Loading safetensors checkpoint shards: 100%" in capfd.readouterr().err
    assert "Paris" in outputs[0].outputs[0].text
    assert Oracle(SMOL).worst_error(outputs) < FLOAT32_BOUND


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen2", {"tp": 2}),
        pytest.param("deepseek_v3", {"tp": 2}, marks=full),
        pytest.param("llama", {"tp": 2}, marks=full),
        pytest.param("deepseek_v3", {"tp": 2, "enforce_eager": True}, marks=full),
        pytest.param("llama", {"pcp": 2, "dcp": 2}, marks=full),
        pytest.param("deepseek_v3", {"tp": 2, "dcp": 2}, marks=full),
        pytest.param("deepseek_v3", {"pcp": 2}, marks=full),
        pytest.param("deepseek_v3", {"dp": 2}, marks=full),
    ],
    ids=str,
)
def test_several_ranks_agree(tiny, family, layout):
    with cluster(tiny(family), **layout, **MINDSPORE) as ranks:
        outputs = ranks.generate(random_prompts(*LENGTHS), prompt_logprobs=2)
        shapes = {x.shapes["model.layers.0.mlp.down_proj"] for x in ranks.ask("facts")}
    assert shapes == {(96, 160 // layout.get("tp", 1))}
    assert Oracle(tiny(family)).worst_error(outputs) < FLOAT32_BOUND


_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"rope_theta": 10000.0, "original_max_position_embeddings": 64}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
VARIANTS = {
    "llama3": ("llama", {"rope_parameters": _LLAMA3, "attention_bias": True, "head_dim": 32}, 1),
    "windows": ("qwen2", _WINDOWS | {"sliding_window": WINDOW}, 1),
    "plain-query": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}, 1),
    "one-kv-head": ("qwen2", {"num_key_value_heads": 1, "vocab_size": 392}, 2),
}


@pytest.mark.parametrize(
    "variant", [x if x == "one-kv-head" else pytest.param(x, marks=full) for x in VARIANTS]
)
def test_config_variants_agree(tmp_path, variant):
    family, changes, tp = VARIANTS[variant]
    model = write_checkpoint(changed(family, **changes), tmp_path)
    with cluster(model, tp, **MINDSPORE) as ranks:
        assert Oracle(model).worst_error(ranks.generate(random_prompts(*LENGTHS))) < FLOAT32_BOUND


@full
@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3"])
def test_float16_is_as_close_as_transformers_own(tiny, family):
    with engine(tiny(family), dtype="float16", **MINDSPORE) as llm:
        outputs = generate(llm, random_prompts(*LENGTHS), prompt_logprobs=2)
    exact, rounded = Oracle(tiny(family)), Oracle(tiny(family), torch.float16)
    assert_within_twice_its_own_error(outputs, exact, rounded)


@pytest.mark.parametrize(
    "options",
    [
        {"speculative_config": NGRAM, "additional_config": FIXED_DRAFT_LENGTH},
        pytest.param({"kv_cache_dtype": "int8_per_token_head"}, marks=full),
    ],
    ids=str,
)
def test_a_cell_samples_the_same_tokens_as_the_torch_model(tiny, options):
    prompts = [x * 2 for x in random_prompts(5, 110)]
    sampling = {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.5, "seed": 3}
    texts = []
    for model_impl in ({}, MINDSPORE):
        with engine(tiny("llama"), **options, **model_impl) as llm:
            texts.append(tokens_of(generate(llm, prompts) + generate(llm, prompts, **sampling)))
            drafted = sum(x.value for x in llm.get_metrics() if x.name.endswith(DRAFTED))
    assert drafted or "speculative_config" not in options
    assert texts[0] == texts[1]


class TorchCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names[func.name()] += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("family", "attention"), [("qwen2", "paged_attention"), ("deepseek_v3", "mla_attention")]
)
def test_an_eager_step_runs_the_cells_on_mindspore_tensors(tiny, family, attention):
    oracle, prompts, halved = Oracle(tiny(family)), random_prompts(40), []

    def halve(cell, inputs, output):
        halved.append(output)
        return output * 0.5

    with engine(tiny(family), enforce_eager=True, **MINDSPORE) as llm:
        layers = worker_of(llm).model.cell.model.layers
        for layer in layers:
            layer.mlp.register_forward_hook(halve)
        with TorchCalls() as calls:
            outputs = generate(llm, prompts, max_tokens=3)

    assert len(halved) == calls.names[f"piton::{attention}"] == 3 * len(layers)
    assert all(isinstance(x, mindspore.Tensor) for x in halved)
    assert oracle.worst_error(outputs) > 10 * FLOAT32_BOUND
    for layer in oracle.model.model.layers:
        layer.mlp.register_forward_hook(lambda module, inputs, output: output * 0.5)
    assert oracle.worst_error(outputs) < FLOAT32_BOUND


class PlainNorm(mindspore.nn.Cell):
    def __init__(self, config, rank):
        super().__init__()
        self.weight = mindspore.Parameter(mindspore.ops.zeros(config.hidden_size, rank.dtype))
        self.epsilon = config.rms_norm_eps

    def construct(self, x, residual):
        x = x + residual
        return x * ((x * x).mean(-1, keepdim=True) + self.epsilon).rsqrt() * self.weight, x


def test_tensors_cross_without_a_copy(tiny):
    class WithParameter(Llama):
        def __init__(self, config, rank):
            super().__init__(config, rank)
            self.model.norm = PlainNorm(config, rank)

    register("Qwen2ForCausalLM", WithParameter)
    with engine(tiny("qwen2"), **MINDSPORE) as llm:
        model, seen = worker_of(llm).model, {}
        layer = model.cell.model.layers[0].self_attn
        layer.qkv_proj.register_forward_hook(lambda c, args, result: seen.update(value=result[2]))
        layer.o_proj.register_forward_hook(lambda c, args, result: seen.update(taken=args[0]))
        model.attention[0].register_forward_hook(
            lambda m, args, result: seen.update(torchs_value=args[2], attended=result)
        )
        outputs = generate(llm, random_prompts(9), max_tokens=1)
        ((name, parameter),) = model.cell.parameters_and_names()
        assert parameter.data_ptr() == dict(model.named_parameters())[name].data_ptr()
        assert name in worker_of(llm).runner.forward.graphs["backbone"].why_eager
    assert seen["value"].data_ptr() == seen["torchs_value"].data_ptr()
    assert seen["taken"].data_ptr() == seen["attended"].data_ptr()
    assert Oracle(tiny("qwen2")).worst_error(outputs) < FLOAT32_BOUND

    view = to_torch(to_mindspore(whole := torch.zeros(4, 6))[1:, 2:5])
    whole[1, 2] = 7
    assert (view.shape, view[0, 0]) == ((3, 3), 7)
