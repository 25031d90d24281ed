"""Measure MiniLM's embedding throughput on Piton against sentence-transformers."""

import re
from functools import partial

import torch
from sentence_transformers import SentenceTransformer

from benchmarks.engines import PITON, THREADS, vllm_engine
from benchmarks.machine import seconds
from benchmarks.perplexity import TEXT
from benchmarks.speed import new_samples

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# The default of sentence-transformers, and one size on either side.
BATCH_SIZES = 8, 32, 128


def texts_by_kind() -> dict[str, list[str]]:
    """Return the sentences of alice.txt, and its paragraphs of 250 to 800 characters."""
    paragraphs = [" ".join(x.split()) for x in TEXT.read_text().split("\n\n") if x.strip()]
    sentences = re.split(r"(?<=[.!?]) ", " ".join(paragraphs))
    # Texts under 800 characters fit the model's 256 tokens.
    short, long = ([x for x in texts if len(x) < 800] for texts in (sentences, paragraphs))
    return {"Sentences": short, "Paragraphs": [x for x in long if len(x) > 250]}


def measure(rounds: int) -> dict:
    """Return the texts per second of Piton, and of sentence-transformers at each batch size."""
    torch.set_num_threads(THREADS)
    rates, baseline = new_samples(), SentenceTransformer(MODEL, device="cpu")
    with vllm_engine(PITON, MODEL, options={"dtype": "auto", "max_model_len": None}) as engine:
        for kind, texts in texts_by_kind().items():
            engine.embedding_seconds(texts[:64])
            baseline.encode(texts[:64])
            for _ in range(2 * rounds - 1):
                rates[kind][PITON].append(len(texts) / engine.embedding_seconds(texts))
                for size in BATCH_SIZES:
                    elapsed = seconds(partial(baseline.encode, texts, batch_size=size))
                    rates[kind][str(size)].append(len(texts) / elapsed)
    return rates
