"""Real engines of several ranks, under a driver in a process of its own.

Drivers are forked from one clean process that has imported vLLM, and fork their ranks in turn. So
a cluster starts in seconds, and never inherits the groups of an engine in the test's process.
"""

import asyncio
import multiprocessing
import os
import pickle
import signal
import tempfile
from contextlib import contextmanager, suppress
from itertools import count, cycle
from pathlib import Path
from unittest import mock

from vllm import AsyncEngineArgs, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from tests.support.engines import SMALL

_PRELOADED = [
    "tests.support.cluster",
    "tests.support.inspection",
    "vllm_piton.plugin.rank",
    "vllm_piton.plugin.configuration",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.model_executor.models.transformers",
    "vllm.v1.executor.multiproc_executor",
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
        self._ids = count()

    async def generate(self, prompts, params, engines, together):
        async def one(prompt, own, engine):
            stream = self._engine.generate(
                {"prompt_token_ids": prompt}, own, str(next(self._ids)), data_parallel_rank=engine
            )
            try:
                return [each async for each in stream][-1]
            except Exception as error:
                return repr(error)

        if together:
            await self._engine.pause_generation(mode="keep", clear_cache=False)
        outputs = asyncio.gather(*map(one, prompts, cycle(params), cycle(engines)))
        if together:
            while self._engine.output_processor.get_num_unfinished_requests() < len(prompts):
                await asyncio.sleep(0.01)
            await self._engine.resume_generation()
        return await outputs

    async def ask(self, method):
        """vLLM hands back only the first engine's answers, so all come as files."""
        with tempfile.TemporaryDirectory() as folder:
            await self._engine.collective_rpc("answer", args=(method, folder))
            return [pickle.loads(each.read_bytes()) for each in sorted(Path(folder).iterdir())]

    async def serve(self, pipe):
        pipe.send(None)
        while call := await asyncio.to_thread(pipe.recv):
            pipe.send(await getattr(self, call[0])(*call[1:]))


def _drive(pipe, options, environment, prepare, log):
    os.setsid()
    os.environ.update(environment)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if prepare:
        prepare()

    async def main():
        await _Driver(options).serve(pipe)

    try:
        asyncio.run(main())
    except Exception as error:
        pipe.send(RuntimeError(f"The driver failed: {error!r}"))


class Cluster:
    def __init__(self, pipe, engines):
        self._pipe, self._engines = pipe, engines
        self._answer()

    def _answer(self):
        assert self._pipe.poll(_SECONDS), "the ranks hang"
        if isinstance(answer := self._pipe.recv(), Exception):
            raise answer
        return answer

    def generate(self, prompts, params=None, engines=None, together=False, **options):
        """Deals the prompts out to `engines`. A request that fails gives its error as text.

        If `together`, no step is scheduled before all have arrived.
        """
        defaults = {"temperature": 0, "max_tokens": 12, "logprobs": 3, "ignore_eos": True}
        params = params or [SamplingParams(**defaults | options)]
        self._pipe.send(
            ("generate", prompts, params, engines or list(range(self._engines)), together)
        )
        return self._answer()

    def ask(self, method):
        """What that function of inspection.py gives on each rank."""
        self._pipe.send(("ask", method))
        return self._answer()


@contextmanager
def cluster(
    model,
    tp=1,
    pp=1,
    dp=1,
    ep=False,
    pcp=1,
    dcp=1,
    settings=(),
    environment=(),
    prepare=None,
    **options,
):
    """`prepare` runs in the driver, before it forks the ranks."""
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
    log = Path(tempfile.mkstemp(suffix=".log")[1])
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", **dict(environment)}
    with clean_processes() as context:
        own, theirs = context.Pipe()
        arguments = theirs, given | options, variables, prepare, log
        (driver := context.Process(target=_drive, args=arguments)).start()
    theirs.close()
    try:
        yield Cluster(own, dp)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(driver.pid, signal.SIGTERM)
        driver.join()
        # Where pytest captures it.
        print(log.read_text())
        log.unlink()
