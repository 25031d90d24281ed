"""Steps of made-up requests on an engine that serves nothing, to time them or to trace them."""

import random
import time
from array import array
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

import torch

from vllm_piton import ops
from vllm_piton.batch.options import SamplingOptions
from vllm_piton.batch.request import Request
from vllm_piton.batch.step import Step
from vllm_piton.scaling.model import Machine, StepTimes, compute
from vllm_piton.scaling.trace import Trace, median_trace

if TYPE_CHECKING:
    from vllm_piton.plugin.engine.worker import PitonWorker


class StepShape(NamedTuple):
    """A step that computes the last `query_len` of `context` tokens, for each of its requests."""

    num_requests: int
    query_len: int
    context: int

    @property
    def title(self) -> str:
        """The step in a few words."""
        if self.query_len > 1:
            return f"prefill of {self.query_len:,} tokens"
        requests = f"{self.num_requests} request{'s' * (self.num_requests > 1)}"
        return f"decode of {requests} at {self.context:,} tokens"


def synthetic_step(worker: "PitonWorker", shape: StepShape) -> Step:
    """Return a step of greedy requests with random prompts, which are the same at each call."""
    vocab_size, rng = worker.vllm_config.model_config.get_vocab_size(), random.Random(0)
    # Any blocks but the null block will do.
    num_blocks = (worker.vllm_config.cache_config.num_gpu_blocks or 0) - 1
    blocks, scheduled = (1 + index % num_blocks for index in count()), []
    for index in range(shape.num_requests):
        num_computed = shape.context - shape.query_len
        prompt = array("i", [0]) * num_computed
        prompt.extend(rng.choices(range(vocab_size), k=shape.query_len))
        block_ids = [
            [next(blocks) for _ in range(-(-shape.context // group.block_size))]
            for group in worker.runner.kv_cache_config.kv_cache_groups
        ]
        options = SamplingOptions()
        request = Request(str(index), prompt, shape.context, num_computed, block_ids, options)
        scheduled.append((request, shape.query_len, ()))
    return Step(scheduled)


class StepTimer:
    """Runs a step of one shape from its inputs to its sampled tokens, without vLLM's scheduler."""

    def __init__(self, worker: "PitonWorker", shape: StepShape) -> None:
        self._worker, self._shape = worker, shape

    def seconds(self) -> float:
        """Return the time that the step takes on the engine's threads."""
        step = self._fresh_step()
        start = time.perf_counter()
        self._run(step)
        return time.perf_counter() - start

    def trace(self, num_cores: int) -> Trace:
        """Return the step's trace, with its work divided for `num_cores`."""
        steps = [self._fresh_step()]
        if self._shape.query_len == 1:
            # A decode step follows another, and finds in the CPU's caches what that has left.
            steps.append(synthetic_step(self._worker, self._shape))
        traces = [self._worker.hardware.trace(partial(self._run, x), num_cores) for x in steps]
        return traces[-1]

    def computed(self, machine: Machine, rounds: int) -> StepTimes:
        """Return the step's times on `machine`, from the medians of `rounds` pairs of traces."""
        pairs = [(self.trace(1), self.trace(machine.num_cores)) for _ in range(rounds)]
        for_one, for_many = map(median_trace, zip(*pairs, strict=True))
        return compute(for_one, for_many, machine)

    @torch.inference_mode()
    def _fresh_step(self) -> Step:
        step = synthetic_step(self._worker, self._shape)
        # A block that was never written has no memory, and would be read from the CPU's cache.
        used = {x for span in step.spans for blocks in span.request.block_ids for x in blocks}
        self._worker.runner.kv_cache.zero_blocks(used)
        return step

    @torch.inference_mode()
    def _run(self, step: Step) -> None:
        runner = self._worker.runner
        with ops.use_kernels(runner.device.kernels):
            hidden_states = runner.forward.run(runner.forward.prepare_inputs(step))
            if lm_head := runner.forward.lm_head:
                last = hidden_states.select(point.token_index for point in step.sample_points)
                if (logits := lm_head.final_logits(last)) is not None:
                    runner.sampler.sample(logits, step, {}).result()
