"""Runs vLLM's torch profiler (`--profiler-config`) around a worker's steps."""

from typing import Any

from vllm.config import VllmConfig
from vllm.config.profiler import validate_profile_prefix
from vllm.profiler.wrapper import WorkerProfiler, create_worker_profiler


class StepProfiler:
    """One rank's torch profiler, which is created when profiling first starts."""

    def __init__(self, config: VllmConfig, rank: int, local_rank: int) -> None:
        self._config, self._rank, self._local_rank = config.profiler_config, rank, local_rank
        self._profiler: WorkerProfiler | None = None

    def switch(
        self,
        start: bool,
        prefix: str | None,
        profiler_kwargs: dict[str, Any] | None = None,
        **schedule: int,
    ) -> None:
        """Start or stop profiling. `prefix` begins the trace's file name.

        `schedule` has vLLM's `delay_iterations` and `max_iterations`.
        """
        if self._config.profiler != "torch":
            raise RuntimeError(
                "Profiling is off. Start the engine with --profiler-config.profiler=torch and "
                "--profiler-config.torch_profiler_dir=FOLDER."
            )
        if start:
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
        """Tell the profiler, if there is one, that a step begins."""
        if self._profiler:
            self._profiler.step()

    def shutdown(self) -> None:
        """Shut the profiler down, if there is one."""
        if self._profiler:
            self._profiler.shutdown()
