"""Pooling models (embed, classify, score) agree with sentence-transformers and transformers."""

import pytest
import torch
import transformers
from vllm import PoolingParams

from tests.support.checkpoints import CONFIGS, random_prompts, write_checkpoint
from tests.support.cluster import cluster
from tests.support.engines import engine, worker_of
from tests.support.families.adapters import LoraCase, make_lora
from tests.support.families.encoders import ENCODERS, checkpoint, hidden_states_of
from tests.support.families.images import byte_tokenizer
from tests.support.inspection import host_work
from tests.support.oracle import Oracle
from tests.support.server import serve

full = pytest.mark.full
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
POOLING = {"runner": "pooling", "max_num_batched_tokens": 256}
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "a",
    "Les chats dorment seize heures par jour, 猫も。",
    "A piton is a metal spike that a climber drives into a crack. " * 12,
]


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=2e-4, rtol=0)


def test_the_real_embedder_matches_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    with engine(EMBEDDER, **POOLING) as llm:
        assert not any(host_work(worker_of(llm)).values())
        outputs = llm.embed(TEXTS * 3, use_tqdm=False)

    expected = SentenceTransformer(EMBEDDER, device="cpu").encode(TEXTS * 3, convert_to_tensor=True)
    assert_close([output.outputs.embedding for output in outputs], expected)


def reference_scores(query):
    from sentence_transformers import CrossEncoder

    pairs = [(query, text) for text in TEXTS]
    return CrossEncoder(RERANKER, device="cpu").predict(pairs, convert_to_tensor=True)


def test_the_real_reranker_matches_sentence_transformers():
    with engine(RERANKER, **POOLING) as llm:
        assert not any(host_work(worker_of(llm)).values())
        outputs = llm.score("How many live in Berlin?", TEXTS, use_tqdm=False)

    assert_close(
        [output.outputs.score for output in outputs], reference_scores("How many live in Berlin?")
    )


@full
def test_a_server_reranks_with_no_flag_and_refuses_a_text_that_is_too_long(tmp_path):
    with serve(RERANKER, log=tmp_path / "log") as server:
        long, usual = (
            server.http.post(
                f"{server.url}/rerank", json={"query": "What is a piton?", "documents": documents}
            )
            for documents in (["word " * 600], TEXTS)
        )

    assert long.status_code == 400
    assert usual.json()["results"][0]["index"] == 3


@full
@pytest.mark.parametrize(
    ("family", "layout"), [*((x, {}) for x in ENCODERS), ("bert", {"tp": 2})], ids=str
)
def test_an_encoder_returns_each_tokens_hidden_state(family, layout):
    prompts, model = random_prompts(1, 31, 101, 150), checkpoint(family)
    with cluster(model, pooler_config={"task": "token_embed"}, **POOLING | layout) as ranks:
        outputs = ranks.generate(prompts, [PoolingParams(task="token_embed", use_activation=False)])

    for prompt, output in zip(prompts, outputs, strict=True):
        assert_close(output.outputs.data, hidden_states_of(model, prompt))


@pytest.mark.parametrize("layout", [{}, pytest.param({"pp": 2}, marks=full)], ids=str)
def test_a_decoder_classifies_in_chunks_and_after_a_prefix(tmp_path, layout):
    config, auto_class = CONFIGS["qwen3"](), transformers.AutoModelForSequenceClassification
    config.num_labels = 3
    model, prompts = write_checkpoint(config, tmp_path, auto_class), random_prompts(1, 31, 150)
    with cluster(model, runner="pooling", **layout) as ranks:
        for _ in range(2):
            outputs = ranks.generate(prompts, [PoolingParams(task="classify")])

    assert outputs[-1].num_cached_tokens == 128
    oracle = auto_class.from_pretrained(model).requires_grad_(False)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_close(output.outputs.data, oracle(torch.tensor([prompt])).logits[0].softmax(0))


def test_a_failed_request_gives_its_cause_offline(tiny, tmp_path):
    config, auto_class = CONFIGS["qwen3"](), transformers.AutoModelForSequenceClassification
    model, (prompt,) = write_checkpoint(config, tmp_path, auto_class), random_prompts(31)
    adapters = [make_lora(Oracle(tiny("llama"))).request, None]
    with engine(model, runner="pooling", enable_lora=True) as llm:
        prompts = [{"prompt_token_ids": prompt}] * 2
        failed, served = llm.classify(prompts, lora_request=adapters, use_tqdm=False)

    assert "cannot be used" in failed.error.message and not failed.outputs.probs
    expected = auto_class.from_pretrained(model)(torch.tensor([prompt])).logits[0].softmax(0)
    assert served.outputs.probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("method", "layout"),
    [
        ("from_2_way_softmax", {"tp": 2}),
        pytest.param("from_2_way_softmax", {"pp": 2}, marks=full),
        pytest.param("from_2_way_softmax", {}, marks=full),
        pytest.param("no_post_processing", {"tp": 2}, marks=full),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_tied", [True, pytest.param(False, marks=full)])
def test_a_reranker_takes_its_classifier_from_the_lm_head(tmp_path, method, layout, is_tied):
    """As in vLLM's recipes for Qwen3-Reranker. The tokens are in different ranks' shards."""
    (config := CONFIGS["qwen3"]()).tie_word_embeddings = is_tied
    model, prompts, ids = write_checkpoint(config, tmp_path), random_prompts(1, 31, 150), [300, 70]
    (tokenizer := byte_tokenizer()).save_pretrained(model)
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": tokenizer.convert_ids_to_tokens(ids),
        "method": method,
    }
    with cluster(model, runner="pooling", hf_overrides=overrides, **layout) as ranks:
        outputs = ranks.generate(prompts, [PoolingParams(task="classify")])

    for prompt, output in zip(prompts, outputs, strict=True):
        expected = Oracle(model).logits(prompt)[-1, ids].softmax(0)
        assert_close(output.outputs.data, expected[1:] if "2_way" in method else expected)


@pytest.mark.parametrize("layout", [{}, pytest.param({"tp": 2}, marks=full)], ids=str)
def test_an_adapter_brings_its_own_classifier_head(tmp_path, layout):
    config, auto_class = CONFIGS["qwen3"](), transformers.AutoModelForSequenceClassification
    model, prompts = write_checkpoint(config, tmp_path, auto_class), random_prompts(1, 31, 150)
    base = Oracle(auto_class.from_pretrained(model))
    cases = [
        make_lora(base, task_type="SEQ_CLS", target_modules=["q_proj"]),
        make_lora(base, target_modules=["score", "v_proj"]),
        LoraCase(None, base),
    ]
    requests = [(case, prompt) for prompt in prompts for case in cases]
    with cluster(model, runner="pooling", enable_lora=True, max_loras=2, **layout) as ranks:
        asked = [case.asking(prompt) for case, prompt in requests]
        outputs = ranks.generate(asked, [PoolingParams(task="classify")], together=True)

    assert not [x for x in outputs if isinstance(x, str)]
    for (case, prompt), output in zip(requests, outputs, strict=True):
        assert_close(output.outputs.data, case.oracle.logits(prompt).softmax(0))
