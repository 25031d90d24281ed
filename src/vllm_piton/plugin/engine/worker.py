"""The worker: serves vLLM's calls, from device start-up and model loading to shutdown."""

import gc
import time
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.distributed import model_parallel_is_initialized
from vllm.distributed.aux_output_connector.connector import AuxOutputConnectorMetadata
from vllm.lora.request import LoRARequest
from vllm.model_executor.models.interfaces import supports_transcription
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
from vllm_piton.plugin.compat.quick_exit import skip_last_collections
from vllm_piton.plugin.config.preflight import check_model_fits
from vllm_piton.plugin.engine.configure import device_of, log_prefill_chunks
from vllm_piton.plugin.engine.distributed_init import (
    init_piton_groups,
    init_vllm_groups,
    local_placement_of,
)
from vllm_piton.plugin.engine.load_models import LoadedModels, load_models
from vllm_piton.plugin.engine.model_runner import ModelRunner, SampleFn
from vllm_piton.plugin.engine.profiler import StepProfiler
from vllm_piton.plugin.engine.sleep import KV_CACHE, SleepState, reload_models, unchanged_checkpoint
from vllm_piton.plugin.forward.model_call import is_pooling
from vllm_piton.plugin.forward.pooling import supported_pooling_tasks
from vllm_piton.plugin.lora.manager import LoRAManager
from vllm_piton.plugin.monitoring.device_labels import device_labels
from vllm_piton.plugin.monitoring.reporter import RankFacts, Reporter
from vllm_piton.plugin.spec_decode.self_drafting import DraftSetup, self_drafter_for

Output = ModelRunnerOutput | AsyncModelRunnerOutput
# The worker's attributes that keep weights, graphs or the KV cache alive.
_MEMORY_HOLDERS = (
    "runner",
    "graphs",
    "models",
    "parallel",
    "model",
    "ranks",
    "hardware",
    "_sleep",
    "_sample",
)


class DeferredStep(AsyncModelRunnerOutput):
    """The rest of a step, which runs when the engine reads its output, in the steps' order."""

    def __init__(self, compute: Callable[[], ModelRunnerOutput]) -> None:
        self._compute = compute

    def get_output(self) -> ModelRunnerOutput:
        """Finish the step, and return its output."""
        return self._compute()

    def get_kv_connector_output(self) -> None:
        """Return None: the KV connector's output is part of `get_output`'s result."""
        return


class PitonWorker(WorkerBase):
    """vLLM's worker for an engine of one rank, and the base of `PitonDistributedWorker`.

    `hardware` is Piton's `Device`, since vLLM's base class uses `device` for the `torch.device`.
    """

    model: nn.Module
    runner: ModelRunner
    _scheduled: SchedulerOutput
    # The rest of the step that `execute_model` has started.
    _sample: SampleFn
    _profiler: StepProfiler
    _lora_manager: LoRAManager | None = None
    _reporter: Reporter | None = None

    def init_device(self) -> None:
        """Create the process groups, and claim this rank's CPU cores or NPU."""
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
        self._profiler = StepProfiler(config, self.rank, self.local_rank)
        if self.model_config.enable_sleep_mode and (cause := self.hardware.memory.why_no_sleep()):
            raise StartupError(f"Piton cannot sleep, since {cause}. Leave out --enable-sleep-mode.")
        set_random_seed(self.model_config.seed)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        """Load and pack the weights of the target model and of any drafter."""
        config, peers = self.vllm_config, self.ranks.engine_peers
        self._set_models(load_models(config, self.hardware, self.ranks))
        kv_cache.fit_block_size_to_ssm_state(config, self.hardware, peers)
        if config.lora_config and (targets := self.models.lora_targets):
            self._lora_manager = LoRAManager(config.lora_config, targets.matrices, peers)

    def _set_models(self, models: LoadedModels) -> None:
        self.models = models
        _, self.model, self.parallel, _ = models.target

    def get_model(self) -> nn.Module:
        return self.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        """Return "generate" and for speech models "transcription", or a pooler's tasks."""
        if is_pooling(self.vllm_config):
            return supported_pooling_tasks(self.model)
        if not supports_transcription(self.model):
            return ("generate",)
        return ("transcription",) + ("generate",) * (not self.model.supports_transcription_only)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """Return a block-major layout if the layers' page sizes differ, and else layer-major."""
        return ["BLHNC" if getattr(self.model, "has_mixed_page_sizes", False) else "LBHNC"]

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """Return what each layer needs of the KV cache, by layer name."""
        return kv_cache.layer_configs(self.vllm_config, self.hardware)

    def determine_available_memory(self) -> int:
        """Return the KV cache's size in bytes, after the weights and the largest step's memory."""
        config = self.vllm_config
        worst_step = self.models.worst_step_bytes(self.hardware)
        min_kv_cache = kv_cache.min_kv_cache_bytes(config, self.hardware)
        weights = sum(weight.nbytes for weight in self.models.weights())
        self.demand = MemoryDemand(weights, worst_step, min_kv_cache)
        size = kv_cache_bytes(
            self.hardware.memory.info(),
            self.demand,
            exact_bytes=self.cache_config.kv_cache_memory_bytes,
            utilization=self.cache_config.gpu_memory_utilization,
            auto_max_model_len=self.model_config.original_max_model_len == -1,
        )
        size = kv_cache.clamp_to_device_limit(config, self.hardware, size)
        logger.info(
            "Piton memory: weights %s; largest step %s; KV cache %s",
            *map(format_bytes, (self.demand.weights, worst_step, size)),
        )
        return size

    def update_max_model_len(self, max_model_len: int) -> None:
        """Adopt the `max_model_len` that vLLM has fitted to the KV cache."""
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        """Create the model runner, which allocates the KV cache."""
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        self.runner = ModelRunner(
            self.vllm_config, self.hardware, self.models, kv_cache_config, self._lora_manager
        )

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Capture the graphs, unless `--enforce-eager` is set, and run one dummy token."""
        start = time.perf_counter()
        self.graphs = self._capture()
        seconds = time.perf_counter() - start
        for name, graphed in self.graphs.items():
            log = logger.warning if graphed.why_eager else logger.info
            log("Piton graph of the %s: %s", name, report.summary(graphed))
            if self.hardware.batch_invariant and graphed.computes_in_torch:
                logger.warning(
                    "VLLM_BATCH_INVARIANT=1 does not cover what torch computes in the %s.",
                    name,
                )
        if not self.rank:
            log_prefill_chunks(self.vllm_config, self.hardware)
        self.runner.probe()
        return CompilationTimes(language_model=seconds, encoder=0.0)

    def _capture(self) -> dict[str, GraphedPass]:
        graphs, spec_decode, spec_config = {}, self.runner.spec_decode, self.speculative_config
        drafter = spec_decode.drafter if spec_decode else None
        eager = self.model_config.enforce_eager
        with ops.use_kernels(self.hardware.kernels):
            if not eager:
                self.runner.forward.capture()
                graphs = {f"model's {name}": x for name, x in self.runner.forward.graphs.items()}
            if spec_config and drafter and not (eager or spec_config.enforce_eager):
                graphs |= {f"drafter's {name}": x for name, x in drafter.capture().items()}
        self.runner.self_drafter = self_drafter_for(
            DraftSetup(
                self.vllm_config,
                self.hardware,
                self.model,
                self.runner.forward,
                bool(self.runner.logits_processors),
                demand.worst_step if (demand := vars(self).get("demand")) else 0,
                self.models.weight_cache,
                self.models.weight_source,
                self.runner.draft_counts,
            )
        )
        return graphs

    def execute_model(self, scheduler_output: SchedulerOutput) -> Output | None:
        """Take the scheduled batch, and launch its forward pass if the device runs it meanwhile.

        Return None if vLLM calls `sample_tokens` next, and otherwise that method's result.
        """
        self._scheduled = scheduler_output
        if self.runner.in_flight:
            self._sample = self._start_step(scheduler_output)
        return self._output_unless_sampled_later()

    def _output_unless_sampled_later(self) -> Output | None:
        """Return the output of an empty or a pooling step, where vLLM skips `sample_tokens`."""
        if self._scheduled.total_num_scheduled_tokens and not is_pooling(self.vllm_config):
            return None
        return self.sample_tokens(None)

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Output:
        """Return a `DeferredStep` for the batch of `execute_model`.

        With async scheduling, the engine submits the next step before it reads this step's tokens.
        So a step that would block runs only when its output is read. On arrival, it would delay
        each token by the whole of the following step.
        """
        if self.runner.in_flight:
            return DeferredStep(self._sample(grammar_output))
        # The scheduler writes the next step's grammar bitmasks into the same buffer.
        scheduled, grammar = self._scheduled, grammar_output and deepcopy(grammar_output)
        return DeferredStep(lambda: self._start_step(scheduled)(grammar)())

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        """Return the drafts of the step that awaits sampling, for vLLM's grammar bitmasks.

        The drafts for the following step are in the step's output. Without async scheduling the
        scheduler has both from there, and this returns None.
        """
        if not self.scheduler_config.async_scheduling:
            return None
        request_ids = list(self._scheduled.scheduled_spec_decode_tokens)
        drafts = [list(self.runner.requests.drafts_of(request_id)) for request_id in request_ids]
        return DraftTokenIds(request_ids, drafts)

    def _start_step(self, scheduled: SchedulerOutput) -> SampleFn:
        self._ensure_vllm_groups()
        self._begin_step(bool(scheduled.total_num_scheduled_tokens))
        return self.runner.step(scheduled)

    def _ensure_vllm_groups(self) -> None:
        """Create vLLM's process-wide groups again if another engine's shutdown destroyed them."""
        if not model_parallel_is_initialized():
            init_vllm_groups(self.vllm_config, 0, self.local_rank, get_file_store_init_method())

    def _begin_step(self, has_tokens: bool) -> None:
        if has_tokens and self._sleep.lacks_weights:
            self._restore_weights()
        self._profiler.step()

    def _restore_weights(self) -> None:
        """After a level 2 sleep, reload the last checkpoint, or else fail all requests."""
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
        """Start or stop the torch profiler."""
        self._profiler.switch(is_start, profile_prefix, **options)

    def sleep(self, level: int = 1) -> None:
        """Free the KV cache and the weights. Level 1 keeps a copy of the weights for waking."""
        self._require_sleep_mode()
        self._sleep.begin(level, self.models.weights(), self.runner.kv_cache.allocations)
        self.reset_encoder_cache()
        self._rebuild_graphs()

    def discard(self, tags: tuple[str, ...]) -> None:
        """Free the KV cache's memory until `wake_up`. vLLM passes no other tag."""
        assert tags == (KV_CACHE,)
        self._require_sleep_mode()
        self._sleep.drop_kv_cache(self.runner.kv_cache.allocations)
        self._rebuild_graphs()

    def _require_sleep_mode(self) -> None:
        if not self.model_config.enable_sleep_mode:
            raise RuntimeError("Sleep mode is off. Start the engine with --enable-sleep-mode.")

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Allocate again what `sleep` has freed: "weights", "kv_cache", or by default both."""
        self._sleep.end(tags)
        self._rebuild_graphs()

    def reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, torch.Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """Load new weights from (name, tensor) pairs, from a path, or from the last checkpoint.

        The models are built again, since packed weights cannot be written in place.
        """
        self._ensure_vllm_groups()
        source = weights_iterator, weights_path, is_checkpoint_format
        self._set_models(reload_models(self.vllm_config, self.hardware, self.ranks, *source))
        self._sleep.note_new_weights()
        self.runner.weights_version, self.runner.refusal = self.runner.weights_version + 1, None
        self._rebuild_graphs()

    def _rebuild_graphs(self) -> None:
        """Free the graphs, and capture new ones if the weights and the KV cache are in memory."""
        self.graphs = {}
        vars(self).pop("_sample", None)
        self.runner.bind_models(self.models)
        gc.collect()
        if not (self._sleep.tags or self._sleep.lacks_weights):
            self._ensure_vllm_groups()
            self.graphs = self._capture()

    def probe_forward(self) -> str | None:
        """Run one dummy token for vLLM's health check. Return the error, or None if healthy."""
        if self._sleep.tags or self._sleep.lacks_weights:
            return None
        try:
            self.runner.probe()
        except Exception as error:
            logger.exception("The health check's step failed.")
            return repr(error)
        return None

    def get_kv_connector_handshake_metadata(self) -> dict[tuple[int, int], Any] | None:
        """Return the KV connector's handshake metadata on the first rank, and else None."""
        transfer = self.runner.kv_transfer
        if not transfer or not transfer.is_first_rank:
            return None
        return {(0, 0): transfer.connector.get_handshake_metadata()}

    def kv_engine_token(self) -> str | None:
        """Return the token by which a KV consumer finds this engine. None without a connector."""
        return self.runner.kv_transfer.engine_token if self.runner.kv_transfer else None

    def report_to(self, address: str, token: str, engine: int) -> None:
        """Send this rank's health and metrics to an API server from now on."""
        if not self._reporter:
            caches = self.runner.kv_cache.allocations
            budget = {
                "weights": sum(weight.nbytes for weight in self.models.weights()),
                "kv_cache": sum(cache.nbytes for cache in caches),
            }
            # vLLM asks for no budget if the model has no KV cache.
            if demand := vars(self).get("demand"):
                budget["step"] = demand.worst_step
            if (drafter := self.runner.self_drafter) and drafter.passes:
                budget["draft_weights"] = drafter.passes.copy_bytes
            facts = RankFacts(
                self.rank,
                device_labels(self.hardware),
                budget,
                caches,
                self.runner.clock,
                self.runner.draft_counts,
                self.parallel_config.distributed_executor_backend == "mp",
                self._share_activity,
            )
            self._reporter = Reporter(facts)
        self._reporter.subscribe(address, token, engine)

    def _share_activity(self, is_computing: bool) -> bool:
        return is_computing

    def synchronize_device(self) -> None:
        """Wait for Piton's device. vLLM's default would use the one that torch was built for."""
        torch.get_device_module(self.hardware.torch_device).synchronize()

    def reset_encoder_cache(self) -> None:
        """Drop the cached outputs of the multimodal encoder."""
        if self.models.encoder:
            self.models.encoder.clear()

    def flush_aux_output(self, metadata: AuxOutputConnectorMetadata) -> None:
        """Write the routed experts that are due when the engine pauses, since no step will."""
        if self.runner.aux_output:
            self.runner.aux_output.update(metadata)

    def release_late_interaction_query_cache(self, query_keys: list[str]) -> None:
        """Drop the cached token embeddings of the given late-interaction queries."""
        if self.runner.pooling:
            self.runner.pooling.late_interaction.release_queries(query_keys)

    @property
    def lora_manager(self) -> LoRAManager:
        """The manager of the LoRA adapters. Raises RuntimeError without `--enable-lora`."""
        if not self._lora_manager:
            raise RuntimeError("LoRA is off. Start the engine with --enable-lora.")
        return self._lora_manager

    def add_lora(self, lora_request: LoRARequest) -> bool:
        return bool(self.lora_manager.add(lora_request))

    def remove_lora(self, lora_id: int) -> bool:
        return self.lora_manager.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self.lora_manager.pin(lora_id)

    def list_loras(self) -> set[int]:
        return self._lora_manager.ids if self._lora_manager else set()

    def shutdown(self) -> None:
        """Stop the profiler and the connectors, and release everything that holds memory."""
        if reporter := vars(self).pop("_reporter", None):
            reporter.stop()
        if profiler := vars(self).get("_profiler"):
            profiler.shutdown()
        if (runner := vars(self).get("runner")) and runner.kv_transfer:
            runner.kv_transfer.connector.shutdown()
        if runner and runner.aux_output:
            runner.aux_output.close()
        for attribute in _MEMORY_HOLDERS:
            vars(self).pop(attribute, None)
        self.compilation_config.static_forward_context.clear()
        skip_last_collections()
