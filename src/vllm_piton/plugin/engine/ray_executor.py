"""vLLM's executor on Ray, also for ranks that take cores and no accelerator."""

import os
from typing import Any

import ray
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2
from vllm.v1.executor.ray_utils import init_ray

from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat.device_choice import ON_RAY_WORKER


class RayExecutor(RayExecutorV2):
    def shutdown(self) -> None:
        """The server notices an engine on Ray that dies, but not one that raises.

        This can go once vLLM's `monitor_engine_liveness` catches both.
        """
        if vars(self).get("is_failed") and self.parallel_config.data_parallel_backend == "ray":
            os._exit(1)
        super().shutdown()


class CpuRayExecutor(RayExecutor):
    """Spreads the ranks over the cluster's hosts. Those of a host then share all its cores."""

    def _init_executor(self) -> None:
        sizes = self.parallel_config
        if not ray.is_initialized():
            init_ray(runtime_env=sizes.ray_runtime_env)
        if not (sizes.placement_group or ray.util.get_current_placement_group()):
            if (cores := ray.cluster_resources().get("CPU", 0)) < sizes.world_size:
                raise StartupError(
                    f"{sizes.world_size} ranks need as many of Ray's CPUs, but its cluster has "
                    f"{cores:g}. Start more nodes first."
                )
            sizes.placement_group = ray.util.placement_group(
                [{"CPU": 1}] * sizes.world_size, strategy="SPREAD"
            )
            ray.get(sizes.placement_group.ready())
        elif sizes.data_parallel_backend == "ray":
            # Its last bundle is the engine's own core, which vLLM would take for one more rank.
            os.environ["VLLM_RAY_BUNDLE_INDICES"] = ",".join(map(str, range(sizes.world_size)))
        super()._init_executor()

    @staticmethod
    def _get_actor_resource_kwargs() -> dict[str, Any]:
        return {}

    def _build_runtime_env(self) -> dict[str, Any]:
        environment = super()._build_runtime_env()
        environment["env_vars"][ON_RAY_WORKER] = "1"
        return environment
