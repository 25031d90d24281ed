"""From the scheduler's output to sampled tokens."""

import numpy as np
import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton import ops
from vllm_piton.batch.step import Step
from vllm_piton.devices.device import Device
from vllm_piton.devices.host import Host
from vllm_piton.plugin import cache
from vllm_piton.plugin.forward import Forward, most_draws
from vllm_piton.plugin.outputs import step_output
from vllm_piton.plugin.processors import CustomProcessors
from vllm_piton.plugin.requests import Requests
from vllm_piton.plugin.scheduler import StepOutput
from vllm_piton.sampling.arguments import DrawArguments
from vllm_piton.sampling.constraints import ThinkingMarkers
from vllm_piton.sampling.sampler import Drawn, Sampler
from vllm_piton.sampling.scores import score_prompt


class Runner:
    def __init__(
        self, config: VllmConfig, device: Device, model: nn.Module, plan: KVCacheConfig
    ) -> None:
        self.device = device
        self.cache = cache.allocate(config, plan, device)
        self.forward = Forward(config, device, model, plan)
        self.requests = Requests(
            config.model_config.get_vocab_size(), config.model_config.seed, lambda: Host().memory()
        )
        self.processors = CustomProcessors(config, device.torch_device)
        self.sampler = _sampler(config, self.processors)

    @torch.inference_mode()
    def step(self, scheduled: SchedulerOutput, grammar: GrammarOutput | None) -> StepOutput:
        self._update(scheduled)
        step = self.requests.step(scheduled)
        with ops.use_kernels(self.device.kernels):
            drawn = self._compute(step, _masks(grammar)) if step.rows else Drawn([], {})
        requests = [self.requests[request_id] for request_id in scheduled.num_scheduled_tokens]
        return step_output(requests, step.commit(drawn.tokens), drawn.scores)

    @torch.inference_mode()
    def probe(self) -> None:
        """Computes one row that leaves no trace."""
        with ops.use_kernels(self.device.kernels):
            self.forward.run(Step(()))
            self.forward.logits([0])

    def _update(self, scheduled: SchedulerOutput) -> None:
        self.requests.update(scheduled)
        if self.processors:
            self.processors.update(scheduled, self.requests)
        self.cache.zero(scheduled.new_block_ids_to_zero or ())
        self.cache.copy(scheduled.kv_cache_block_copies or ())

    def _compute(self, step: Step, grammars: dict[str, np.ndarray]) -> Drawn:
        self.forward.run(step)

        def scores_of(rows: range) -> torch.Tensor:
            return self.sampler.to_scores(self.forward.logits(rows))

        for span in step.spans:
            score_prompt(span, scores_of)
        if not step.draws:
            return Drawn([], {})
        logits = self.forward.logits([draw.row for draw in step.draws])
        return self.sampler.sample(logits, step, grammars)


def _masks(grammar: GrammarOutput | None) -> dict[str, np.ndarray]:
    """vLLM gives every request the same number of rows."""
    if grammar is None:
        return {}
    ids = grammar.structured_output_request_ids
    return dict(zip(ids, np.split(grammar.grammar_bitmask, len(ids)), strict=True))


def _sampler(config: VllmConfig, processors: CustomProcessors) -> Sampler:
    thinking = None
    if (reasoning := config.reasoning_config) and reasoning.enabled:
        thinking = ThinkingMarkers(
            reasoning.reasoning_start_token_ids or (),
            reasoning.natural_reasoning_end_token_ids or (),
            reasoning.reasoning_end_token_ids or (),
        )
    return Sampler(
        DrawArguments(most_draws(config)),
        scores_processed=config.model_config.logprobs_mode.startswith("processed"),
        scores_are_logits=config.model_config.logprobs_mode.endswith("logits"),
        masked_tokens=config.model_config.masked_token_ids or (),
        thinking=thinking,
        process=processors or None,
    )
