"""Starts an engine, and describes its plans."""

import os
import random
from array import array
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from vllm_piton import ops
from vllm_piton.batch.options import SamplingOptions
from vllm_piton.batch.request import Request
from vllm_piton.batch.step import Step
from vllm_piton.errors import StartupError
from vllm_piton.graph import report
from vllm_piton.plugin.compat.device_choice import chosen_device
from vllm_piton.plugin.compat.versions import require_supported_vllm

if TYPE_CHECKING:
    from vllm_piton.plugin.engine.worker import PitonWorker

_ROUNDS = 5


def explain(model: str, flags: list[str], context: int) -> str:
    """`flags` are vLLM's. Kernels are timed on a prompt of `context` tokens and on its last one."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    require_supported_vllm()
    if chosen_device() == "off":
        raise StartupError("Piton is not active here. Set PITON_DEVICE=cpu.")
    from vllm import EngineArgs, LLMEngine
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from vllm_piton.plugin.config.preflight import require_model

    require_model(model, flags)
    parser: Any = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="piton explain MODEL"))
    arguments = EngineArgs.from_cli_args(parser.parse_args([f"--model={model}", *flags]))
    engine: Any = LLMEngine.from_engine_args(arguments)
    # Every rank times its plan, since they make its collectives together.
    lines, *_ = engine.collective_rpc(lambda wrapper: list(_describe(wrapper.worker, context)))
    return "\n".join(lines)


@torch.inference_mode()
def _describe(worker: "PitonWorker", context: int) -> Iterator[str]:
    forward, config = worker.runner.forward, worker.vllm_config
    yield from (f"{name}: {fact}" for name, fact in worker.hardware.describe().items())
    if not forward.graphs:
        yield "\nThere is no plan: --enforce-eager turns graph mode off."

    context = min(
        context, config.model_config.max_model_len, config.scheduler_config.max_num_batched_tokens
    )
    prompt = random.Random(0).choices(range(config.model_config.get_vocab_size()), k=context)
    # Any blocks will do, since the engine serves nothing.
    usable = (config.cache_config.num_gpu_blocks or 0) - 1
    sizes = (group.block_size for group in worker.runner.kv_cache_config.kv_cache_groups)
    blocks = [[1 + nth % usable for nth in range(-(-context // size))] for size in sizes]
    for name, graphed in forward.graphs.items():
        yield f"\n{name}: {report.summary(graphed)}"
        if not graphed.replayable.any():
            continue
        timings = {}
        steps = (
            {"one row": 1} if name == "head" else {"decode": 1, f"prefill of {context}": context}
        )
        for title, rows in steps.items():
            tokens, spread = array("i", prompt), worker.parallel.context_parallel
            request = Request("", tokens, context, context - rows, blocks, SamplingOptions())
            step, own = Step([(request, rows, ())]), spread.num_local_tokens(rows)
            mode = forward.padded(own, spread.uses_ring(step))[0]
            padded = own + -own % graphed.token_multiple
            if name in ("head", mode.name) and graphed.covers(padded):
                forward.fill(mode, step, padded)
                stages, units = graphed.replay.replay_nodes, padded // graphed.token_multiple
                with ops.use_kernels(worker.hardware.kernels), forward.context(mode, padded):
                    timings[title] = report.seconds_by_name(stages, units, _ROUNDS)
        yield from report.details(graphed, timings)
    for name, graphed in worker.graphs.items():
        if graphed not in forward.graphs.values():
            yield f"\n{name}: {report.summary(graphed)}"
            yield from report.details(graphed, {}) if graphed.replayable.any() else ()
