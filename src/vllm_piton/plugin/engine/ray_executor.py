"""vLLM's Ray executor, adapted for ranks that need CPUs and no accelerator."""

import os
from typing import Any

import ray
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2
from vllm.v1.executor.ray_utils import init_ray

from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat.device_choice import ON_RAY_WORKER


class RayExecutor(RayExecutorV2):
    """vLLM's Ray executor, with a failed DP engine made visible to the API server."""

    def shutdown(self) -> None:
        """Shut down, or exit the process if a DP engine on Ray has failed.

        The API server notices such an engine when it dies, but not when it raises. This override
        can go once vLLM's `monitor_engine_liveness` catches both.
        """
        if vars(self).get("is_failed") and self.parallel_config.data_parallel_backend == "ray":
            os._exit(1)
        super().shutdown()


class CpuRayExecutor(RayExecutor):
    """Spreads CPU ranks over a Ray cluster's hosts. The ranks of one host share all its cores."""

    def _init_executor(self) -> None:
        parallel = self.parallel_config
        if not ray.is_initialized():
            init_ray(runtime_env=parallel.ray_runtime_env)
        if not (parallel.placement_group or ray.util.get_current_placement_group()):
            if (num_cpus := ray.cluster_resources().get("CPU", 0)) < parallel.world_size:
                raise StartupError(
                    f"{parallel.world_size} ranks need one Ray CPU each, but the cluster has "
                    f"{num_cpus:g}. Start more nodes first."
                )
            parallel.placement_group = ray.util.placement_group(
                [{"CPU": 1}] * parallel.world_size, strategy="SPREAD"
            )
            ray.get(parallel.placement_group.ready())
        elif parallel.data_parallel_backend == "ray":
            # The last bundle is the engine process's CPU, which vLLM would give to one more rank.
            os.environ["VLLM_RAY_BUNDLE_INDICES"] = ",".join(map(str, range(parallel.world_size)))
        super()._init_executor()

    @staticmethod
    def _get_actor_resource_kwargs() -> dict[str, Any]:
        return {}

    def _build_runtime_env(self) -> dict[str, Any]:
        environment = super()._build_runtime_env()
        environment["env_vars"][ON_RAY_WORKER] = "1"
        return environment
