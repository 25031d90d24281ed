"""vLLM's torch profiler, around a worker's steps."""

from typing import Any

from vllm.config import VllmConfig
from vllm.config.profiler import validate_profile_prefix
from vllm.profiler.wrapper import WorkerProfiler, create_worker_profiler


class StepProfiler:
    def __init__(self, config: VllmConfig, rank: int, local_rank: int) -> None:
        self._config, self._rank, self._local_rank = config.profiler_config, rank, local_rank
        self._profiler: WorkerProfiler | None = None

    def switch(
        self,
        on: bool,
        prefix: str | None,
        profiler_kwargs: dict[str, Any] | None = None,
        **schedule: int,
    ) -> None:
        if self._config.profiler != "torch":
            raise RuntimeError(
                "Profiling is off. Start the engine with --profiler-config.profiler=torch and "
                "--profiler-config.torch_profiler_dir=FOLDER."
            )
        if on:
            validate_profile_prefix(prefix)
            name = "_".join(filter(None, (prefix, f"rank{self._rank}")))
            self._profiler = self._profiler or create_worker_profiler(
                self._config, worker_name=name, local_rank=self._local_rank
            )
            self._profiler.set_output_name(name)
            self._profiler.set_profiler_kwargs(profiler_kwargs)
            self._profiler.start(**schedule)
        elif self._profiler:
            self._profiler.stop()

    def step(self) -> None:
        if self._profiler:
            self._profiler.step()

    def shutdown(self) -> None:
        if self._profiler:
            self._profiler.shutdown()
