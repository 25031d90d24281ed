"""The worker: vLLM's calls from start-up to shutdown."""

import gc
import time
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.distributed import model_parallel_is_initialized
from vllm.lora.request import LoRARequest
from vllm.utils.network_utils import get_file_store_init_method
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_piton import ops
from vllm_piton.batch.request import Failure
from vllm_piton.errors import StartupError
from vllm_piton.graph import report
from vllm_piton.graph.replay import GraphedPass
from vllm_piton.kv_cache.budget import MemoryDemand, format_bytes, kv_cache_bytes
from vllm_piton.plugin.attention import kv_cache
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.config.preflight import check_model_fits
from vllm_piton.plugin.engine.configure import device_of
from vllm_piton.plugin.engine.distributed_init import (
    init_piton_groups,
    init_vllm_groups,
    local_placement_of,
)
from vllm_piton.plugin.engine.load_models import LoadedModels, load_models
from vllm_piton.plugin.engine.model_runner import ModelRunner
from vllm_piton.plugin.engine.profiler import StepProfiler
from vllm_piton.plugin.engine.sleep import KV_CACHE, SleepState, reload_models, unchanged_checkpoint
from vllm_piton.plugin.forward.pooling import supported_pooling_tasks
from vllm_piton.plugin.lora.manager import LoRAManager

Output = ModelRunnerOutput | AsyncModelRunnerOutput
_HOLDING_MEMORY = "runner", "graphs", "models", "partition", "model", "ranks", "hardware", "_sleep"


class DeferredStep(AsyncModelRunnerOutput):
    """A step that is computed when the engine asks for its output, which it does in order.

    With async scheduling, the engine hands over the next step before it reads this one's tokens.
    Computing a step on arrival would hold each token back for the whole of the following step.
    """

    def __init__(self, compute: Callable[[], ModelRunnerOutput]) -> None:
        self._compute = compute

    def get_output(self) -> ModelRunnerOutput:
        return self._compute()

    def get_kv_connector_output(self) -> None:
        return None


class PitonWorker(WorkerBase):
    model: nn.Module
    runner: ModelRunner
    _scheduled: SchedulerOutput
    _profiling: StepProfiler
    _adapters: LoRAManager | None = None

    def init_device(self) -> None:
        config = self.vllm_config
        init_vllm_groups(config, self.rank, self.local_rank, self.distributed_init_method)
        self.hardware = device_of(config)
        self.hardware.claim(local_placement_of(config, self.local_rank))
        if not self.hardware.usable_before_claim:
            check_model_fits(config, self.hardware)
        self.device = self.hardware.torch_device
        logger.info("Piton %s", "; ".join(map(": ".join, self.hardware.describe().items())))
        for advice in self.hardware.advice():
            logger.warning("%s", advice)
        self.ranks = init_piton_groups(config, self.hardware)
        self._sleep = SleepState(self.hardware, self.ranks.engine_peers)
        self._profiling = StepProfiler(config, self.rank, self.local_rank)
        if self.model_config.enable_sleep_mode and (cause := self.hardware.memory.why_no_sleep()):
            raise StartupError(f"Piton cannot sleep, since {cause}. Leave out --enable-sleep-mode.")
        set_random_seed(self.model_config.seed)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        config, engine = self.vllm_config, self.ranks.engine_peers
        self._take(load_models(config, self.hardware, self.ranks))
        kv_cache.fit_block_size_to_ssm_state(config, self.hardware, engine)
        if config.lora_config and (sites := self.models.lora_targets):
            self._adapters = LoRAManager(config.lora_config, sites.matrices, engine)

    def _take(self, models: LoadedModels) -> None:
        self.models = models
        _, self.model, self.parallel, _ = models.target

    def get_model(self) -> nn.Module:
        return self.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return (
            supported_pooling_tasks(self.model)
            if self.model_config.runner_type == "pooling"
            else ("generate",)
        )

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """With pages of many sizes, a block's lie side by side. Otherwise a layer's do."""
        return ["BLHNC" if getattr(self.model, "has_mixed_page_sizes", False) else "LBHNC"]

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return kv_cache.layer_configs(self.vllm_config, self.hardware)

    def determine_available_memory(self) -> int:
        config = self.vllm_config
        worst_step = self.models.worst_step_bytes(self.hardware)
        one_sequence = kv_cache.min_kv_cache_bytes(config, self.hardware)
        weights = sum(each.nbytes for each in self.models.weights())
        self.demand = MemoryDemand(weights, worst_step, one_sequence)
        size = kv_cache_bytes(
            self.hardware.memory.info(),
            self.demand,
            exact_bytes=self.cache_config.kv_cache_memory_bytes,
            utilization=self.cache_config.gpu_memory_utilization,
            auto_max_model_len=self.model_config.original_max_model_len == -1,
        )
        size = kv_cache.clamp_to_device_limit(config, self.hardware, size)
        logger.info(
            "Piton memory: weights %s; largest step %s; cache %s",
            *map(format_bytes, (self.demand.weights, worst_step, size)),
        )
        return size

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        self.runner = ModelRunner(
            self.vllm_config, self.hardware, self.models, kv_cache_config, self._adapters
        )

    def compile_or_warm_up_model(self) -> CompilationTimes:
        start = time.perf_counter()
        self.graphs = self._capture()
        seconds = time.perf_counter() - start
        for name, graphed in self.graphs.items():
            log = logger.warning if graphed.why_eager else logger.info
            log("Piton graph of the %s: %s", name, report.summary(graphed))
            if envs.VLLM_BATCH_INVARIANT and (graphed.why_eager or graphed.host_nodes):
                logger.warning("Batch invariance does not extend to what torch computes in it.")
        self.runner.probe()
        return CompilationTimes(language_model=seconds, encoder=0.0)

    def _capture(self) -> dict[str, GraphedPass]:
        graphs, speculation, given = {}, self.runner.spec_decode, self.speculative_config
        eager = self.model_config.enforce_eager
        with ops.use_kernels(self.hardware.kernels):
            if not eager:
                self.runner.forward.capture()
                graphs = {f"model's {name}": x for name, x in self.runner.forward.graphs.items()}
            if given and speculation and speculation.drafter and not (eager or given.enforce_eager):
                graphs |= {f"drafter's {n}": x for n, x in speculation.drafter.capture().items()}
        return graphs

    def execute_model(self, scheduler_output: SchedulerOutput) -> Output | None:
        self._scheduled = scheduler_output
        return self._unless_asked_later()

    def _unless_asked_later(self) -> Output | None:
        """vLLM does not ask for the tokens of a step that has none, or of a model that pools."""
        draws = (
            self._scheduled.total_num_scheduled_tokens and self.models.target.call.max_num_logits
        )
        return None if draws else self.sample_tokens(None)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Output:
        # The scheduler writes the next step's masks into the same buffer.
        grammar = grammar_output and deepcopy(grammar_output)
        return DeferredStep(partial(self._step, self._scheduled, grammar))

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        """For the grammars of the step that waits to be sampled. Its output has the next drafts."""
        if not self.scheduler_config.async_scheduling:
            return None
        names = list(self._scheduled.scheduled_spec_decode_tokens)
        return DraftTokenIds(names, [list(self.runner.requests.drafts_of(each)) for each in names])

    def _step(self, scheduled: SchedulerOutput, grammar: GrammarOutput | None) -> ModelRunnerOutput:
        self._rejoin()
        self._begin_step(bool(scheduled.total_num_scheduled_tokens))
        return self.runner.step(scheduled, grammar)

    def _rejoin(self) -> None:
        """vLLM's groups belong to the process, and any engine in it that shuts down ends them."""
        if not model_parallel_is_initialized():
            init_vllm_groups(self.vllm_config, 0, self.local_rank, get_file_store_init_method())

    def _begin_step(self, has_rows: bool) -> None:
        if has_rows and self._sleep.lacks_weights:
            self._restore_weights()
        self._profiling.step()

    def _restore_weights(self) -> None:
        """After a sleep of level 2, reads the weights last served again, or refuses requests."""
        try:
            path = self.ranks.engine_peers.all_or_none(
                partial(unchanged_checkpoint, self.models, self.model_config)
            )
            logger.info("No weights were loaded after a sleep of level 2. Piton reads them again.")
            PitonWorker.reload_weights(self, weights_path=path)
        except Exception as error:
            self.runner.refusal = Failure(
                f"The weights were dropped by a sleep of level 2, and cannot be read again: "
                f"{str(error).rstrip('.')}. Load them with reload_weights."
            )

    def profile(
        self, is_start: bool = True, profile_prefix: str | None = None, **options: Any
    ) -> None:
        self._profiling.switch(is_start, profile_prefix, **options)

    def sleep(self, level: int = 1) -> None:
        self._require_sleep_mode()
        self._sleep.begin(level, self.models.weights(), self.runner.kv_cache.allocations)
        self.reset_encoder_cache()
        self._start_afresh()

    def discard(self, tags: tuple[str, ...]) -> None:
        """vLLM asks this only of the cache."""
        assert tags == (KV_CACHE,)
        self._require_sleep_mode()
        self._sleep.drop_kv_cache(self.runner.kv_cache.allocations)
        self._start_afresh()

    def _require_sleep_mode(self) -> None:
        if not self.model_config.enable_sleep_mode:
            raise RuntimeError("Sleep is off. Start the engine with --enable-sleep-mode.")

    def wake_up(self, tags: list[str] | None = None) -> None:
        self._sleep.end(tags)
        self._start_afresh()

    def reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, torch.Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """Builds the models anew, since packed weights cannot be written in place."""
        self._rejoin()
        given = weights_iterator, weights_path, is_checkpoint_format
        self._take(reload_models(self.vllm_config, self.hardware, self.ranks, *given))
        self._sleep.note_new_weights()
        self.runner.weights_version, self.runner.refusal = self.runner.weights_version + 1, None
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Drops the plans with their memory, and makes new ones if all that they read is there."""
        self.graphs = {}
        self.runner.bind_models(self.models)
        gc.collect()
        if not (self._sleep.tags or self._sleep.lacks_weights):
            self._rejoin()
            self.graphs = self._capture()

    def probe_forward(self) -> str | None:
        if self._sleep.tags or self._sleep.lacks_weights:
            return None
        try:
            self.runner.probe()
        except Exception as error:
            logger.exception("The health check's step failed.")
            return repr(error)
        return None

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], Any] | None:
        transfer = self.runner.kv_transfer
        if not transfer or not transfer.is_first_rank:
            return None
        return {(0, 0): transfer.connector.get_handshake_metadata()}

    def kv_engine_token(self) -> str | None:
        return self.runner.kv_transfer.engine_token if self.runner.kv_transfer else None

    def synchronize_device(self) -> None:
        """vLLM's own would ask for whichever accelerator torch was built for."""
        torch.get_device_module(self.hardware.torch_device).synchronize()

    def reset_encoder_cache(self) -> None:
        if self.models.encoder:
            self.models.encoder.clear()

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        if self.runner.pooling:
            self.runner.pooling.late_interaction.release_queries(query_keys)

    @property
    def adapters(self) -> LoRAManager:
        if not self._adapters:
            raise RuntimeError("LoRA is off. Start the engine with --enable-lora.")
        return self._adapters

    def add_lora(self, lora_request: LoRARequest) -> bool:
        return bool(self.adapters.add(lora_request))

    def remove_lora(self, lora_id: int) -> bool:
        return self.adapters.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self.adapters.pin(lora_id)

    def list_loras(self) -> set[int]:
        return self._adapters.ids if self._adapters else set()

    def shutdown(self) -> None:
        if profiling := vars(self).get("_profiling"):
            profiling.shutdown()
        if (runner := vars(self).get("runner")) and runner.kv_transfer:
            runner.kv_transfer.connector.shutdown()
        for held in _HOLDING_MEMORY:
            vars(self).pop(held, None)
        self.compilation_config.static_forward_context.clear()
