"""Quantized checkpoints from the real tools match transformers on their dequantized weights."""

import re

import pytest
import torch

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.engines import engine, generate, quantized_weights_of, worker_of
from tests.support.formats import (
    CASES,
    dequantized_model,
    dequantized_weights,
    quantized_checkpoint,
    source_model,
)
from tests.support.oracle import (
    FLOAT32_BOUND,
    ROUNDED_LENGTHS,
    Oracle,
    assert_rounds_as,
    assert_within_twice_its_own_error,
)
from tests.support.server import serve

full = pytest.mark.full
TRANSFORMED = "modelslim-quarot-qwen3", "modelslim-quarot-qwen3-1.7b", "modelslim-flatquant-qwen3"
QUICK = {
    "modelslim-published-deepseek",
    "modelslim-legacy-smooth-c8-qwen2",
    "modelslim-w4a8-group-qwen3moe",
    "ct-w4a16-asym-actorder-qwen2",
    "fp8-block-deepseek-ragged",
    "awq-w4-llama",
    "modelopt-nvfp4-side-file-llama",
    "gptq-w4-actorder-mixtral",
}


@pytest.mark.parametrize(
    "case",
    [pytest.param(x, marks=() if x in QUICK else full) for x in CASES if x not in TRANSFORMED],
)
def test_a_format_matches_transformers_stays_quantized_and_replays_without_host_nodes(case):
    with engine(str(quantized_checkpoint(case))) as llm:
        outputs = generate(llm, random_prompts(*ROUNDED_LENGTHS), prompt_logprobs=2)
        body, num_quantized = (
            worker_of(llm).runner.forward.graphs["backbone"],
            quantized_weights_of(llm),
        )
    assert (body.why_eager, body.host_nodes) == (None, [])
    # MLA absorbs kv_b_proj into both the query and the output, so that weight stays in float.
    assert num_quantized >= sum(
        w.numel() for name, w in dequantized_weights(case).items() if "kv_b" not in name
    )
    assert_rounds_as(
        outputs,
        *(Oracle(dequantized_model(case, round_activations=rounds)) for rounds in (True, False)),
    )


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        ("modelslim-published-deepseek", "bfloat16"),
        pytest.param("modelslim-w8a8-fp16-qwen2", "float16", marks=full),
        pytest.param("fp8-block-deepseek", "bfloat16", marks=full),
        pytest.param("awq-w4-qwen2", "float16", marks=full),
    ],
)
def test_half_precision_is_within_twice_the_oracles_own_error(case, dtype):
    with engine(str(quantized_checkpoint(case)), dtype=dtype) as llm:
        outputs = generate(llm, random_prompts(*ROUNDED_LENGTHS), prompt_logprobs=2)
    exact = Oracle(dequantized_model(case, round_activations=False))
    assert_within_twice_its_own_error(
        outputs, exact, Oracle(dequantized_model(case, getattr(torch, dtype)))
    )


@full
def test_a_w8a8_deepseek_serves_in_graph_mode(tmp_path):
    case, (prompt,) = "modelslim-published-deepseek", random_prompts(70)
    flags = (
        "--quantization=ascend",
        "--dtype=float32",
        "--skip-tokenizer-init",
        "--kv-cache-memory-bytes=64M",
    )
    with serve(str(quantized_checkpoint(case)), *flags, log=tmp_path / "log") as server:
        answer = server.client.completions.create(
            model=str(quantized_checkpoint(case)),
            prompt=prompt,
            temperature=0,
            max_tokens=1,
            extra_body={"return_token_ids": True},
        )
    assert re.search(r"model's backbone: \d+ nodes, 0 on the host", server.log.read_text())
    assert answer.choices[0].token_ids == [
        Oracle(dequantized_model(case)).logits(prompt)[-1].argmax()
    ]


@full
def test_kv_cache_dtype_overrides_the_checkpoints_int8_kv_cache():
    case = "modelslim-c8-asym-llama"
    for flag, stored in (("auto", torch.int8), ("float16", torch.float16)):
        with engine(str(quantized_checkpoint(case)), dtype="float16", kv_cache_dtype=flag) as llm:
            assert {
                layer.keys.dtype for layer in worker_of(llm).runner.kv_cache.layers.values()
            } == {stored}


@full
def test_ranks_take_their_rows_of_a_quantized_embedding_and_lm_head():
    case = "ct-w4a16-vocab-qwen2"
    with cluster(str(quantized_checkpoint(case)), tp=2) as ranks:
        outputs = ranks.generate(random_prompts(*ROUNDED_LENGTHS), prompt_logprobs=2)
    assert Oracle(dequantized_model(case)).worst_error(outputs) < FLOAT32_BOUND


@pytest.mark.parametrize(
    ("case", "tp"),
    [
        pytest.param(case, tp, marks=() if (case, tp) == (TRANSFORMED[0], 1) else full)
        for case in TRANSFORMED
        for tp in (1, 2)
    ],
)
def test_a_checkpoint_that_transforms_its_inputs_stays_near_its_float_source(case, tp):
    with cluster(str(quantized_checkpoint(case)), tp=tp) as ranks:
        outputs = ranks.generate(random_prompts(31, 150), prompt_logprobs=1)
        assert not any(work for rank in ranks.ask("host_work") for work in rank.values())
    exact, plain = Oracle(source_model(case)), source_model(case)
    for layer in (x for x in plain.model.modules() if isinstance(x, torch.nn.Linear)):
        layer.weight.data = round_rows(layer.weight.data)
        layer.register_forward_pre_hook(lambda _, inputs: round_rows(inputs[0]))
    assert_within_twice_its_own_error(outputs, exact, Oracle(plain))


def round_rows(x):
    """Round to int8 and back, as plain W8A8 does."""
    scales = x.abs().amax(-1, keepdim=True) / 127
    return (x / scales).round() * scales
