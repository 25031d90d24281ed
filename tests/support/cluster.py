"""Real engines of several ranks, under a driver in a process of its own.

Drivers are forked from one clean process that has imported vLLM, and fork their ranks in turn. So
a cluster starts in seconds, and never inherits the groups of an engine in the test's process.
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
# Otherwise an import asks the CUDA runtime for devices, after which vLLM will not fork.
FORKING = {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


@contextmanager
def clean_processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with mock.patch.dict(os.environ, FORKING, VLLM_LOGGING_LEVEL="INFO"):
        yield context


def without_memfd():
    """For `prepare`: as in a sandbox that forbids it."""
    os.memfd_create = mock.Mock(side_effect=OSError("no memfd here"))


class _Driver:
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
        own = [s for s in samples if s.name.removesuffix("_total") == f"vllm:{name}"]
        return sum(s.value for s in own if set(labels) <= s.labels.items()) if own else None

    async def _generate(self, prompts, params, engines, together, cancel_after):
        async def one(prompt, own, engine, seconds):
            own.output_kind = RequestOutputKind.FINAL_ONLY
            given = dict(prompt) if isinstance(prompt, dict) else {"prompt_token_ids": prompt}
            adapter, name = given.pop("adapter", None), str(next(self._ids))
            if isinstance(own, PoolingParams):
                stream = self._engine.encode(given, own, name, lora_request=adapter)
            else:
                stream = self._engine.generate(
                    given, own, name, lora_request=adapter, data_parallel_rank=engine
                )
            try:
                async with asyncio.timeout(seconds):
                    return [each async for each in stream][-1]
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

    async def turns(self, turns):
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
                answers[-1] += zip(delta.token_ids, delta.logprobs or (), strict=True)
                if delta.finish_reason:
                    answers.append([])
                    ended.put_nowait(None)
        return answers[: len(turns)]

    async def engine(self, method, arguments):
        return await getattr(self._engine, method)(*arguments)

    async def ask(self, method, arguments):
        """vLLM hands back only the first engine's answers, so all come as files."""
        with tempfile.TemporaryDirectory() as folder:
            await self._engine.collective_rpc("answer", args=(method, folder, arguments))
            return [pickle.loads(each.read_bytes()) for each in sorted(Path(folder).iterdir())]

    async def serve(self, pipe):
        pipe.send(None)
        while call := await asyncio.to_thread(pipe.recv):
            try:
                pipe.send(await getattr(self, call[0])(*call[1:]))
            except Exception as error:
                pipe.send(RuntimeError(f"The driver failed: {error!r}"))


def _import_class_of(model):
    """So that ranks which are forked later need not each import it."""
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
        """Deals the prompts out to `engines`. A request that fails gives its error as text.

        If `together`, no step is scheduled before all have arrived. Without `wait`, it returns a
        function that gives the outputs, within the seconds that it is given.
        """
        defaults = {"temperature": 0, "max_tokens": 12, "logprobs": 3, "ignore_eos": True}
        params = params or [SamplingParams(**defaults | options)]
        engines = engines or list(range(self._engines))
        number = self._call("begin", prompts, params, engines, together, cancel_after)

        def outputs(seconds=_SECONDS):
            return self._call("outputs", number, seconds=seconds)

        return outputs() if wait else outputs

    def turns(self, *turns):
        """One request with streamed input. Returns each turn's tokens, with their logprobs.

        A turn is a prompt, its parameters, and whether the next is sent before its answer.
        """
        return self._call("turns", turns)

    def ask(self, method, *arguments):
        """What that function of inspection.py gives on each rank."""
        return self._call("ask", method, arguments)

    def engine(self, method, *arguments):
        """Calls that method of vLLM's `AsyncLLM`."""
        return self._call("engine", method, arguments)

    def metric(self, name, *labels):
        """Summed over its engines."""
        return self._call("metric", name, labels)

    def signal(self, number):
        os.killpg(self._pid, number)


def engine_options(model, tp=1, pp=1, dp=1, ep=False, pcp=1, dcp=1, settings=(), **options):
    given = SMALL | {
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
    return given | options


def _kill(processes):
    """An idle engine now and then sleeps through SIGTERM."""
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            each.kill()


@contextmanager
def cluster(model, tp=1, environment=(), prepare=None, **options):
    """`prepare` runs in the driver, before it forks the ranks."""
    log = Path(tempfile.mkstemp(suffix=".log")[1])
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", **dict(environment)}
    with clean_processes() as context:
        own, theirs = context.Pipe()
        arguments = theirs, engine_options(model, tp, **options), variables, prepare, log
        (driver := context.Process(target=_drive, args=arguments)).start()
    theirs.close()
    try:
        yield Cluster(own, options.get("dp", 1), driver.pid)
    finally:
        with suppress(psutil.NoSuchProcess):
            atexit.register(_kill, psutil.Process(driver.pid).children(recursive=True))
        with suppress(ProcessLookupError):
            os.killpg(driver.pid, signal.SIGTERM)
            os.killpg(driver.pid, signal.SIGCONT)
        driver.join()
        # Where pytest captures it.
        print(log.read_text())
        log.unlink()
