"""Measure decode with a LoRA adapter on every linear layer, against an engine without LoRA."""

from dataclasses import replace

import peft
import transformers

from benchmarks.engines import BUILD_DIR, MODELS, PITON, vllm_engine
from benchmarks.speed import WORKLOADS, new_samples, warm_up

LORA_RANK = 16


def write_adapter(size: str) -> str:
    """Save a random adapter for the SmolLM2 model of this size, and return its folder."""
    base = transformers.AutoModelForCausalLM.from_pretrained(MODELS[size])
    config = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(
        folder := str(BUILD_DIR / f"bench/adapter-{size}")
    )
    return folder


def measure(rounds: int) -> dict:
    """Return the decode rates without LoRA, with the adapter, and with LoRA enabled but unused."""
    rates, workload = new_samples(), WORKLOADS["decode"]
    for size in ("135M", "360M"):
        adapted = replace(workload, adapter=write_adapter(size))
        with (
            vllm_engine(PITON, MODELS[size]) as plain,
            vllm_engine(PITON, MODELS[size], options={"enable_lora": True}) as engine,
        ):
            warm_up(plain)
            engine.rate(adapted)
            for _ in range(2 * rounds - 1):
                rates[size]["adapter"].append(engine.rate(adapted))
                rates[size]["plain"].append(plain.rate(workload))
                rates[size]["unused"].append(engine.rate(workload))
    return rates
