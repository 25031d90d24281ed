"""Runs real multi-rank engines for tests, under a driver in a separate process.

Drivers are forked from one clean process that has imported vLLM, and they fork their ranks. So a
cluster starts in seconds, and never inherits the process groups of an engine in the test process.
"""

import asyncio
import atexit
import json
import multiprocessing
import os
import pickle
import signal
import tempfile
from contextlib import contextmanager, suppress
from itertools import count, cycle
from pathlib import Path
from unittest import mock

import psutil
from prometheus_client import REGISTRY
from vllm import AsyncEngineArgs, ModelRegistry, PoolingParams, SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.plugins import load_general_plugins
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from tests.support.engines import SMALL

_PRELOADED = [
    "tests.support.cluster",
    "tests.support.inspection",
    "vllm_piton.plugin.engine.distributed_worker",
    "vllm_piton.plugin.engine.configure",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.model_executor.models.transformers",
    "vllm.v1.executor.multiproc_executor",
    "tests.support.frozen_heap",
]
_SECONDS = 300
# Without these, an import queries the CUDA runtime, after which vLLM refuses to fork.
FORKING = {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


@contextmanager
def clean_processes():
    """Yield a multiprocessing context that forks from a server with vLLM already imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with mock.patch.dict(os.environ, FORKING, VLLM_LOGGING_LEVEL="INFO"):
        yield context


def without_memfd():
    """A `prepare` hook that makes `memfd_create` fail, as some sandboxes do."""
    os.memfd_create = mock.Mock(side_effect=OSError("no memfd here"))


class _Driver:
    """Owns the `AsyncLLM` in the driver process, and serves the calls of a `Cluster`."""

    def __init__(self, options):
        self._engine = AsyncLLM.from_engine_args(AsyncEngineArgs(**options))
        self._ids, self._begun = count(), {}

    async def begin(self, *arguments):
        self._begun[number := next(self._ids)] = asyncio.create_task(self._generate(*arguments))
        return number

    async def outputs(self, number):
        return await self._begun.pop(number)

    async def metric(self, name, labels):
        samples = (sample for family in REGISTRY.collect() for sample in family.samples)
        matching = [s for s in samples if s.name.removesuffix("_total") == f"vllm:{name}"]
        return (
            sum(s.value for s in matching if set(labels) <= s.labels.items()) if matching else None
        )

    async def _generate(self, prompts, params, engines, together, cancel_after):
        async def one(prompt, request_params, engine, seconds):
            request_params.output_kind = RequestOutputKind.FINAL_ONLY
            inputs = dict(prompt) if isinstance(prompt, dict) else {"prompt_token_ids": prompt}
            adapter, name = inputs.pop("adapter", None), str(next(self._ids))
            if isinstance(request_params, PoolingParams):
                stream = self._engine.encode(inputs, request_params, name, lora_request=adapter)
            else:
                stream = self._engine.generate(
                    inputs, request_params, name, lora_request=adapter, data_parallel_rank=engine
                )
            try:
                async with asyncio.timeout(seconds):
                    return [output async for output in stream][-1]
            except TimeoutError:
                return "cancelled"
            except Exception as error:
                return repr(error)

        if together:
            await self._engine.pause_generation(mode="keep", clear_cache=False)
        outputs = asyncio.gather(
            *map(one, prompts, cycle(params), cycle(engines), cycle(cancel_after))
        )
        if together:
            while self._engine.output_processor.get_num_unfinished_requests() < len(prompts):
                await asyncio.sleep(0.01)
            await self._engine.resume_generation()
        return await outputs

    async def deltas(self, turns):
        ended = asyncio.Queue()

        async def inputs():
            for prompt, params, is_early in turns:
                params.output_kind = RequestOutputKind.DELTA
                yield StreamingInput({"prompt_token_ids": prompt}, params)
                if not is_early:
                    await ended.get()

        first, answers = SamplingParams(output_kind=RequestOutputKind.DELTA), [[]]
        async for output in self._engine.generate(inputs(), first, str(next(self._ids))):
            for delta in output.outputs:
                answers[-1].append(delta)
                if delta.finish_reason:
                    answers.append([])
                    ended.put_nowait(None)
        return answers[: len(turns)]

    async def engine(self, method, arguments, keywords):
        return await getattr(self._engine, method)(*arguments, **keywords)

    async def ask(self, method, arguments):
        """Collect answers as files, because vLLM returns only the first DP engine's."""
        with tempfile.TemporaryDirectory() as folder:
            await self._engine.collective_rpc("answer", args=(method, folder, arguments))
            return [pickle.loads(file.read_bytes()) for file in sorted(Path(folder).iterdir())]

    async def serve(self, pipe):
        pipe.send(None)
        while call := await asyncio.to_thread(pipe.recv):
            try:
                pipe.send(await getattr(self, call[0])(*call[1:]))
            except Exception as error:
                pipe.send(RuntimeError(f"The driver failed: {error!r}"))


def _import_class_of(model):
    """Import the model's class now, so that the forked ranks need not each import it."""
    load_general_plugins()
    with suppress(OSError, ValueError, KeyError):
        (name,) = json.loads(Path(model, "config.json").read_bytes())["architectures"]
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def _drive(pipe, options, environment, prepare, log):
    os.setsid()
    os.environ.update(environment)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if prepare:
        prepare()
    _import_class_of(options["model"])

    async def main():
        await _Driver(options).serve(pipe)

    try:
        asyncio.run(main())
    except Exception as error:
        pipe.send(RuntimeError(f"The driver failed: {error!r}"))


class Cluster:
    """The test's handle on a driver process and its ranks."""

    def __init__(self, pipe, engines, pid):
        self._pipe, self._engines, self._pid = pipe, engines, pid
        self._answer()

    def _call(self, *call, seconds=_SECONDS):
        self._pipe.send(call)
        return self._answer(seconds)

    def _answer(self, seconds=_SECONDS):
        assert self._pipe.poll(seconds), "the ranks hang"
        if isinstance(answer := self._pipe.recv(), Exception):
            raise answer
        return answer

    def generate(
        self,
        prompts,
        params=None,
        engines=None,
        together=False,
        cancel_after=(None,),
        wait=True,
        **options,
    ):
        """Send the prompts round-robin to the DP `engines`. A failed request yields its error text.

        With `together`, no step is scheduled until all requests have arrived. With `wait=False`,
        return a function that takes a timeout in seconds and returns the outputs.
        """
        defaults = {"temperature": 0, "max_tokens": 12, "logprobs": 3, "ignore_eos": True}
        params = params or [SamplingParams(**defaults | options)]
        engines = engines or list(range(self._engines))
        number = self._call("begin", prompts, params, engines, together, cancel_after)

        def outputs(seconds=_SECONDS):
            return self._call("outputs", number, seconds=seconds)

        return outputs() if wait else outputs

    def deltas(self, *turns):
        """Run one request with streaming input, and return each turn's `CompletionOutput`s.

        A turn is a prompt, its parameters, and whether the next turn is sent before its answer.
        """
        return self._call("deltas", turns)

    def turns(self, *turns):
        """Run `deltas`, and return each turn's tokens, each with its logprobs."""
        return [
            [pair for x in deltas for pair in zip(x.token_ids, x.logprobs or (), strict=True)]
            for deltas in self.deltas(*turns)
        ]

    def ask(self, method, *arguments):
        """Call the function `method` of inspection.py on every rank, and return the results."""
        return self._call("ask", method, arguments)

    def engine(self, method, *arguments, **keywords):
        """Call `method` on vLLM's `AsyncLLM`."""
        return self._call("engine", method, arguments, keywords)

    def metric(self, name, *labels):
        """Return the Prometheus metric `vllm:<name>` summed over engines, or None if absent."""
        return self._call("metric", name, labels)

    def signal(self, number):
        """Send a signal to the driver and all of its ranks."""
        os.killpg(self._pid, number)


def engine_options(model, tp=1, pp=1, dp=1, ep=False, pcp=1, dcp=1, settings=(), **options):
    """Return vLLM engine arguments for a small engine with these parallel sizes."""
    defaults = SMALL | {
        "model": str(model),
        "skip_tokenizer_init": True,
        "tensor_parallel_size": tp,
        "pipeline_parallel_size": pp,
        "data_parallel_size": dp,
        "prefill_context_parallel_size": pcp,
        "decode_context_parallel_size": dcp,
        "enable_expert_parallel": ep,
        "additional_config": dict(settings),
        "worker_extension_cls": "tests.support.inspection.Answering",
    }
    return defaults | options


def _kill(processes):
    """Send SIGKILL, because an idle engine occasionally misses SIGTERM."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def cluster(model, tp=1, environment=(), prepare=None, **options):
    """Start an engine and yield its `Cluster`. `prepare` runs in the driver before it forks."""
    log = Path(tempfile.mkstemp(suffix=".log")[1])
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", **dict(environment)}
    with clean_processes() as context:
        test_end, driver_end = context.Pipe()
        arguments = driver_end, engine_options(model, tp, **options), variables, prepare, log
        (driver := context.Process(target=_drive, args=arguments)).start()
    driver_end.close()
    try:
        yield Cluster(test_end, options.get("dp", 1), driver.pid)
    finally:
        with suppress(psutil.NoSuchProcess):
            atexit.register(_kill, psutil.Process(driver.pid).children(recursive=True))
        with suppress(ProcessLookupError):
            os.killpg(driver.pid, signal.SIGTERM)
            os.killpg(driver.pid, signal.SIGCONT)
        driver.join()
        # Print the ranks' log, so that pytest captures it.
        print(log.read_text())
        log.unlink()
