"""Decoding with one LoRA adapter on every linear layer, in turns with an engine without LoRA."""

from dataclasses import replace

import peft
import transformers

from benchmarks.engines import BUILD_DIR, MODELS, PITON, vllm_engine
from benchmarks.speed import WORKLOADS, new_samples, warm_up

RANK = 16


def written(size: str) -> str:
    base = transformers.AutoModelForCausalLM.from_pretrained(MODELS[size])
    config = peft.LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(
        folder := str(BUILD_DIR / f"bench/adapter-{size}")
    )
    return folder


def measure(rounds: int) -> dict:
    rates, work = new_samples(), WORKLOADS["decode"]
    for size in ("135M", "360M"):
        adapted = replace(work, adapter=written(size))
        with (
            vllm_engine(PITON, MODELS[size]) as plain,
            vllm_engine(PITON, MODELS[size], options={"enable_lora": True}) as engine,
        ):
            warm_up(plain)
            engine.rate(adapted)
            for _ in range(2 * rounds - 1):
                rates[size]["adapter"].append(engine.rate(adapted))
                rates[size]["plain"].append(plain.rate(work))
                rates[size]["unused"].append(engine.rate(work))
    return rates
