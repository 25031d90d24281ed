"""Files from llama.cpp's tools agree with transformers on the weights that `gguf` decodes."""

import math

import gguf
import pytest
import torch
import transformers

from benchmarks import llama_cpp
from benchmarks.engines import MODELS
from tests.support.checkpoints import random_prompts
from tests.support.engines import engine, generate, quantized_bytes_of, worker_of
from tests.support.llama_cpp.cases import CASES, MORE_CASES
from tests.support.llama_cpp.files import decoded_tensors
from tests.support.oracle import FLOAT32_BOUND, Oracle, assert_within_twice_its_own_error

pytestmark = pytest.mark.llama_cpp
full = pytest.mark.full
PROMPTS = random_prompts(1, 31, 150)
ROOMY = {"kv_cache_memory_bytes": 256 << 20}


def quantized_bytes_in(file):
    """Return the size of the quantized tensors, without MLA's `kv_b_proj` and any MTP layer."""
    reader = gguf.GGUFReader(file)
    layers = [x.name.partition("nextn")[0] for x in reader.tensors if "nextn" in x.name]
    return sum(
        x.n_bytes
        for x in reader.tensors
        if gguf.GGML_QUANT_SIZES[x.tensor_type][0] > 1
        and not x.name.endswith(("k_b.weight", "v_b.weight"))
        and not x.name.startswith(tuple(layers))
    )


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(x, marks=full) for x in MORE_CASES)])
def test_a_family_agrees_and_keeps_the_files_width(converted, name):
    file, oracle, _ = converted(name)
    with engine(file, **ROOMY) as llm:
        outputs, held = generate(llm, PROMPTS, prompt_logprobs=2), quantized_bytes_of(llm)
        body = worker_of(llm).runner.forward.graphs["backbone"]
    assert oracle.worst_error(outputs) < FLOAT32_BOUND
    assert (body.why_eager, body.host_nodes) == (None, [])
    # One has types without a kernel, and one has experts whose gate and up differ.
    if name not in ("llama, widened", "glm4_moe"):
        assert quantized_bytes_in(file) <= held <= 1.1 * quantized_bytes_in(file)


def with_decoded_weights(name, type):
    """Return a real model whose rows are replaced by those that `gguf` decodes of its file."""
    before, after = (decoded_tensors(llama_cpp.gguf(name, x)) for x in ("bf16", type))
    rows = {
        hash(row.tobytes()): decoded
        for key, x in before.items()
        for row, decoded in zip(*(y.reshape(-1, x.shape[-1]) for y in (x, after[key])), strict=True)
    }
    oracle = Oracle(name)
    for matrix in (x.data.flatten(0, -2) for x in oracle.model.parameters() if x.dim() > 1):
        for row in matrix.numpy():
            row[:] = rows[hash(row.tobytes())]
    return oracle


def round_inputs(_, inputs):
    blocks = inputs[0].float().unflatten(-1, (-1, 32))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=math.ulp(1)) / 127
    return ((blocks / scales).round() * scales).flatten(-2).to(inputs[0].dtype)


@pytest.mark.parametrize("size", ["135M", pytest.param("granite", marks=full)])
def test_a_real_model_agrees_and_chats_with_no_other_file(size):
    name, question = MODELS[size], [{"role": "user", "content": "What is the capital of France?"}]
    file, original = (
        llama_cpp.gguf(name, "Q4_K_M"),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    story = original.encode(llama_cpp.__doc__ * 20)[:150]
    with engine(str(file), skip_tokenizer_init=False, **ROOMY) as llm:
        outputs = generate(llm, [story[:7], story], prompt_logprobs=2)
        params = llm.get_default_sampling_params()
        params.temperature, params.max_tokens = 0, 100
        (answer,) = llm.chat(question, params, use_tqdm=False)
    chat = original.apply_chat_template(question, add_generation_prompt=True)
    assert answer.prompt_token_ids == chat["input_ids"]
    assert "Paris" in answer.outputs[0].text and answer.outputs[0].finish_reason == "stop"
    assert with_decoded_weights(name, "Q4_K_M").worst_error(outputs) < FLOAT32_BOUND


def test_the_default_dtype_is_within_twice_the_error_of_rounding_alike(converted):
    file, exact, _ = converted("qwen2")
    with engine(file, dtype="auto") as llm:
        assert llm.model_config.dtype == torch.bfloat16
        outputs = generate(llm, PROMPTS, prompt_logprobs=2)
    rounded = exact.rounded()
    for layer in (x for x in rounded.model.modules() if isinstance(x, torch.nn.Linear)):
        layer.register_forward_pre_hook(round_inputs)
    assert_within_twice_its_own_error(outputs, exact, rounded)
