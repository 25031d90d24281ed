"""`piton explain`: starts an engine, and reports its captured graphs with each kernel's time."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from vllm_piton import ops
from vllm_piton.errors import StartupError
from vllm_piton.graph import report
from vllm_piton.plugin.compat.device_choice import chosen_device
from vllm_piton.plugin.compat.versions import require_supported_vllm
from vllm_piton.plugin.tools.synthetic_steps import StepShape, StepTimer, synthetic_step
from vllm_piton.scaling import report as scaling_report
from vllm_piton.scaling.model import Machine

if TYPE_CHECKING:
    from vllm_piton.plugin.engine.worker import PitonWorker

_NUM_ROUNDS, _NUM_TRACES = 5, 3


def explain(
    model: str,
    flags: list[str],
    context: int,
    machine: Machine | None = None,
    num_requests: int = 1,
) -> str:
    """Return the report for `model`, on an engine that is started with vLLM's `flags`.

    Kernels are timed on a prefill of `context` tokens, and on a decode step at that length. With
    a `machine`, the report has their computed times on that, for a decode of `num_requests`.
    """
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
    layout = (
        arguments.tensor_parallel_size,
        arguments.pipeline_parallel_size,
        arguments.data_parallel_size,
        arguments.prefill_context_parallel_size,
    )
    if machine and max(layout) > 1:
        raise StartupError("--cores models one rank on all cores. Leave out the parallel sizes.")
    engine: Any = LLMEngine.from_engine_args(arguments)
    if machine:
        (lines,) = engine.collective_rpc(
            lambda wrapper: list(_describe_scaling(wrapper.worker, context, machine, num_requests))
        )
        return "\n".join(lines)
    # Every rank runs the timing, because the graphs hold collectives.
    lines, *_ = engine.collective_rpc(lambda wrapper: list(_describe(wrapper.worker, context)))
    return "\n".join(lines)


def _describe_scaling(
    worker: "PitonWorker", context: int, machine: Machine, num_requests: int
) -> Iterator[str]:
    scheduling = worker.vllm_config.scheduler_config
    if num_requests > scheduling.max_num_seqs:
        raise StartupError(
            f"--requests is {num_requests}, but --max-num-seqs is {scheduling.max_num_seqs}. "
            "Raise that too."
        )
    context = min(context, worker.vllm_config.model_config.max_model_len)
    chunk = min(context, scheduling.max_num_batched_tokens)
    yield scaling_report.preamble(machine)
    for shape in StepShape(num_requests, 1, context), StepShape(1, chunk, context):
        yield ""
        step = StepTimer(worker, shape).computed(machine, _NUM_TRACES)
        yield from scaling_report.details(shape.title, step)


@torch.inference_mode()
def _describe(worker: "PitonWorker", context: int) -> Iterator[str]:
    forward, config = worker.runner.forward, worker.vllm_config
    yield from (f"{name}: {fact}" for name, fact in worker.hardware.describe().items())
    if not forward.graphs:
        yield "\nThere is no graph: --enforce-eager turns graph mode off."

    context = min(
        context, config.model_config.max_model_len, config.scheduler_config.max_num_batched_tokens
    )
    for name, graph in forward.graphs.items():
        yield f"\n{name}: {report.summary(graph)}"
        if graph.replayable.any():
            yield from report.details(graph, dict(_time_steps(worker, name, context)))
    for name, graph in worker.graphs.items():
        if graph not in forward.graphs.values():
            yield f"\n{name}: {report.summary(graph)}"
            yield from report.details(graph, {}) if graph.replayable.any() else ()


def _time_steps(worker: "PitonWorker", name: str, context: int) -> Iterator[tuple[str, Any]]:
    """Yield a title and the seconds per kernel for each kind of step that graph `name` replays."""
    forward, context_parallel = worker.runner.forward, worker.parallel.context_parallel
    graph, is_lm_head = forward.graphs[name], name == "lm_head"
    sizes = {"one token": 1} if is_lm_head else {"decode": 1, f"prefill of {context}": context}
    for title, num_tokens in sizes.items():
        step = synthetic_step(worker, StepShape(1, num_tokens, context))
        num_local_tokens = context_parallel.num_local_tokens(num_tokens)
        mode, _ = forward.padded(num_local_tokens, context_parallel.uses_ring(step))
        num_padded = num_local_tokens + -num_local_tokens % graph.token_multiple
        if (is_lm_head or name == mode.name) and graph.covers(num_padded):
            forward.fill(mode, step, num_padded)
            nodes, num_units = graph.replay.replay_nodes, num_padded // graph.token_multiple
            with ops.use_kernels(worker.hardware.kernels), forward.context(mode, num_padded):
                seconds = report.seconds_by_name(nodes, num_units, _NUM_ROUNDS)
            yield title, seconds
