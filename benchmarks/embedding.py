"""MiniLM's embeddings of one text's sentences and paragraphs, against sentence-transformers."""

import re
from functools import partial

import torch
from sentence_transformers import SentenceTransformer

from benchmarks.engines import PITON, THREADS, vllm_engine
from benchmarks.machine import seconds
from benchmarks.perplexity import TEXT
from benchmarks.speed import new_samples

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# The peer's default, and one to either side.
BATCH_SIZES = 8, 32, 128


def work() -> dict[str, list[str]]:
    paragraphs = [" ".join(each.split()) for each in TEXT.read_text().split("\n\n") if each.strip()]
    sentences = re.split(r"(?<=[.!?]) ", " ".join(paragraphs))
    # These fit the model's 256 tokens.
    short, long = ([x for x in own if len(x) < 800] for own in (sentences, paragraphs))
    return {"Sentences": short, "Paragraphs": [each for each in long if len(each) > 250]}


def measure(rounds: int) -> dict:
    torch.set_num_threads(THREADS)
    rates, peer = new_samples(), SentenceTransformer(MODEL, device="cpu")
    with vllm_engine(PITON, MODEL, options={"dtype": "auto", "max_model_len": None}) as engine:
        for kind, texts in work().items():
            engine.embedding_seconds(texts[:64])
            peer.encode(texts[:64])
            for _ in range(2 * rounds - 1):
                rates[kind][PITON].append(len(texts) / engine.embedding_seconds(texts))
                for size in BATCH_SIZES:
                    took = seconds(partial(peer.encode, texts, batch_size=size))
                    rates[kind][str(size)].append(len(texts) / took)
    return rates
