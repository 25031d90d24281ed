"""Quantized checkpoints from the real tools match transformers on their dequantized weights."""

import re

import pytest
import torch

from tests.support.checkpoints import random_prompts
from tests.support.engines import engine, generate, quantized_weights_of, worker_of
from tests.support.formats import (
    CASES,
    dequantized_model,
    dequantized_weights,
    quantized_checkpoint,
)
from tests.support.oracle import (
    ROUNDED_LENGTHS,
    Oracle,
    assert_rounds_as,
    assert_within_twice_its_own_error,
)
from tests.support.server import serve

full = pytest.mark.full
QUICK = {
    "modelslim-published-deepseek",
    "modelslim-legacy-smooth-c8-qwen2",
    "modelslim-w4a8-group-qwen3moe",
    "ct-w4a16-asym-actorder-qwen2",
    "fp8-block-deepseek-ragged",
    "awq-w4-llama",
    "gptq-w4-actorder-mixtral",
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in QUICK else full) for case in CASES]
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
