"""Measure SmolLM2-1.7B in each weight format: speed, size and quality, beside llama.cpp's."""

from benchmarks import divergence
from benchmarks.engines import IK_LLAMA_CPP, LLAMA_CPP, MODELS, PITON, vllm_engine
from benchmarks.llama_cpp import LlamaCpp, gguf
from benchmarks.speed import WORKLOADS, new_samples, warm_up

MODEL = MODELS["1.7B"]
GGUF_TYPES = "Q4_K_M", "Q4_0", "Q8_0"
# Piton's own formats, by their `--quantization`.
OWN = {"int4": "int4", "int8": "int8", "bfloat16": None}


def _weights(name: str) -> str:
    return MODEL if name in OWN else str(gguf(MODEL, name))


def measure_speed(name: str, rounds: int) -> dict:
    """Return the rates of one format, by workload and engine. A batch runs once, for the peers."""
    rates = new_samples()
    peers = {x: LlamaCpp(MODEL, name, x) for x in (LLAMA_CPP, IK_LLAMA_CPP) if name not in OWN}
    with vllm_engine(PITON, _weights(name), OWN.get(name)) as piton:
        warm_up(piton)
        # Piton runs in the middle, next to both that it is compared with.
        order = [x for x in (LLAMA_CPP, PITON, IK_LLAMA_CPP) if x in (*peers, PITON)]
        for kind, workload in WORKLOADS.items():
            for _ in range(bool(peers) if kind == "batch" else rounds):
                for engine in order:
                    rates[kind][engine].append(peers.get(engine, piton).rate(workload))
    return rates


def measure_quality(name: str) -> dict:
    """Return the "kl", "top1" and "bytes" of one format, by engine."""
    results = {PITON: divergence.of_piton(MODEL, _weights(name), quantization=OWN.get(name))}
    if name not in OWN:
        size = gguf(MODEL, name).stat().st_size
        results[LLAMA_CPP] = divergence.of_llama_cpp(MODEL, name) | {"bytes": size}
    return results


def measure(rounds: int) -> dict:
    """Return each format's "speed" and "quality"."""
    return {
        name: {"speed": measure_speed(name, rounds), "quality": measure_quality(name)}
        for name in (*GGUF_TYPES, *OWN)
    }
