"""Gives an offline caller the cause of a failed pooling request.

`LLMEngine` drops the error of an engine's output, and asserts that a pooling request has a result.
vLLM has no extension point that is given the engine, so the platform's check of a request takes it
from the call stack. This can go once `OutputProcessor.process_outputs` passes the error on.
"""

import inspect
from functools import partial
from typing import Any
from weakref import proxy

import torch
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import OutputProcessor

# This function, `validate_request`, `process_inputs` and `LLMEngine.add_request`.
_MAX_DEPTH = 4


def report_pooling_errors() -> None:
    """Has the `LLMEngine` that is adding a request, if any, set `PoolingRequestOutput.error`."""
    frame = inspect.currentframe()
    for _ in range(_MAX_DEPTH - 1):
        frame = frame and frame.f_back
    if frame and isinstance(engine := frame.f_locals.get("self"), LLMEngine):
        processor = engine.output_processor
        vars(processor)["process_outputs"] = partial(_process_outputs, proxy(processor))


def _process_outputs(
    processor: OutputProcessor, outputs: list[EngineCoreOutput], *args: Any, **kwargs: Any
) -> Any:
    # Each result's tensor is the one that the engine's output has.
    errors = {}
    for output in outputs:
        state = processor.request_states.get(output.request_id)
        if output.error and state and state.detokenizer is None:
            output.pooling_output = torch.empty(0)
            errors[id(output.pooling_output)] = output.error
    processed = OutputProcessor.process_outputs(processor, outputs, *args, **kwargs)
    for result in processed.request_outputs if errors else ():
        if error := errors.get(id(getattr(result.outputs, "data", None))):
            vars(result)["error"] = error
    return processed
