"""Reports the cause of a failed pooling request to an offline caller, such as `LLM.embed`.

`LLMEngine` drops `EngineCoreOutput.error`, and asserts that a pooling request has a result. This
module can go once `OutputProcessor.process_outputs` passes the error on.
"""

from functools import partial
from typing import Any
from weakref import proxy

import torch
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import OutputProcessor

from vllm_piton.plugin.compat.caller import calling_instance


def report_pooling_errors() -> None:
    """Make the `LLMEngine` that is adding a request, if any, set `PoolingRequestOutput.error`."""
    if (engine := calling_instance(LLMEngine.add_request)) is not None:
        processor: OutputProcessor = engine.output_processor
        vars(processor)["process_outputs"] = partial(_process_outputs, proxy(processor))


def _process_outputs(
    processor: OutputProcessor, outputs: list[EngineCoreOutput], *args: Any, **kwargs: Any
) -> Any:
    # A failed request gets an empty tensor as its result, by whose identity it is found again.
    errors = {}
    for output in outputs:
        request_state = processor.request_states.get(output.request_id)
        if output.error and request_state and request_state.detokenizer is None:
            output.pooling_output = torch.empty(0)
            errors[id(output.pooling_output)] = output.error
    processed = OutputProcessor.process_outputs(processor, outputs, *args, **kwargs)
    for result in processed.request_outputs if errors else ():
        if error := errors.get(id(getattr(result.outputs, "data", None))):
            vars(result)["error"] = error
    return processed
