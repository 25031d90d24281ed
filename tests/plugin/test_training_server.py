"""A real server takes prompt embeddings and returns routed experts, as vLLM's API defines both."""

import base64
import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, Qwen3MoeConfig

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import SMOL
from tests.support.oracle import FLOAT32_BOUND
from tests.support.server import serve
from tests.support.training import TrainingOracle, embedded

FLAGS = (
    *("--enable-prompt-embeds", "--enable-return-routed-experts"),
    *("--dtype=float32", "--max-model-len=256", "--kv-cache-memory-bytes=16M"),
)
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
EMBEDS = embedded(70)[0]["prompt_embeds"]


def encoded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer, folder = AutoTokenizer.from_pretrained(SMOL), tmp_path_factory.mktemp("moe")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 96, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    # More experts than a byte can name.
    experts = {"num_experts": 300, "num_experts_per_tok": 2}
    config = Qwen3MoeConfig(vocab_size=len(tokenizer), **sizes | heads | experts)
    return write_checkpoint(config, folder)


@pytest.fixture(scope="module")
def post(model, tmp_path_factory):
    with serve(model, *FLAGS, log=tmp_path_factory.mktemp("server") / "log") as server:
        yield lambda path, **body: server.http.post(f"{server.url}/v1/{path}", json=GREEDY | body)


def assert_agrees(model, prompt, choice, logprobs):
    ids = prompt.get("prompt_token_ids") or [0] * len(prompt["prompt_embeds"])
    routed = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    answer = SimpleNamespace(token_ids=choice["token_ids"], routed_experts=routed)
    output = SimpleNamespace(prompt_token_ids=ids, outputs=[answer])
    oracle = TrainingOracle(model, [prompt], [output])
    expected = oracle.logprobs(output)[len(ids) - 1 : -1].max(1).values
    assert (torch.tensor(logprobs) - expected).abs().max() < FLOAT32_BOUND
    assert routed.dtype == np.uint16 and routed.max() > 255
    oracle.assert_same_experts([output])


def test_a_completion_of_embeddings(post, model):
    (choice,) = post("completions", prompt_embeds=encoded(EMBEDS), logprobs=0).json()["choices"]
    assert_agrees(model, {"prompt_embeds": EMBEDS}, choice, choice["logprobs"]["token_logprobs"])


def test_a_chat_with_embeddings_among_its_text(post, model):
    parts = [{"type": "text", "text": "Go on:"}, {"type": "prompt_embeds", "data": encoded(EMBEDS)}]
    messages = [{"role": "user", "content": parts}]
    answer = post("chat/completions", messages=messages, logprobs=True).json()
    ids, (choice,) = answer["prompt_token_ids"], answer["choices"]
    is_token = torch.tensor(ids) != max(ids, key=ids.count)
    embeds = torch.zeros(len(ids), 96).index_put_((~is_token,), EMBEDS)
    prompt = {
        "prompt_embeds": embeds,
        "prompt_token_ids": ids,
        "prompt_is_token_ids": is_token.tolist(),
    }
    assert_agrees(model, prompt, choice, [x["logprob"] for x in choice["logprobs"]["content"]])


@pytest.mark.parametrize(
    ("embeds", "options", "message"),
    [
        (EMBEDS[:, :48], {}, "hidden_size 48"),
        (EMBEDS.int(), {}, "torch.int32"),
        (EMBEDS * torch.nan, {}, "NaN or infinite"),
        (EMBEDS, {"prompt_logprobs": 1}, "prompt_logprobs"),
    ],
    ids=["width", "dtype", "nan", "prompt logprobs"],
)
def test_a_bad_request_gets_a_400(post, embeds, options, message):
    refused = post("completions", prompt_embeds=encoded(embeds), **options)
    assert refused.status_code == 400 and message in refused.json()["error"]["message"]
    assert post("completions", prompt="Hello").is_success
