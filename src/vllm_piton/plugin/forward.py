"""Runs vLLM's model code on a step."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton.batch.footprint import peak_bytes
from vllm_piton.batch.inputs import GroupInputs, InputBuffers
from vllm_piton.batch.step import Step
from vllm_piton.devices.device import Device
from vllm_piton.plugin import cache
from vllm_piton.sampling.scores import PROMPT_ROWS


def _call(
    config: VllmConfig,
    model: nn.Module,
    token_ids: Tensor,
    positions: Tensor,
    layers: Mapping[str, GroupInputs] | None,
) -> Tensor:
    with set_forward_context(layers, config):
        return model(
            input_ids=token_ids, positions=positions, intermediate_tensors=None, inputs_embeds=None
        )


def _most_logits(config: VllmConfig) -> int:
    draws = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
    return min(max(draws, PROMPT_ROWS), config.scheduler_config.max_num_batched_tokens)


def worst_step_bytes(config: VllmConfig, device: Device, model: nn.Module) -> int:
    """Measured on a few rows and scaled up, since the largest step may take minutes on a CPU."""
    rows, most_rows = 32, config.scheduler_config.max_num_batched_tokens
    zeros = torch.zeros(rows, dtype=torch.int64, device=device.torch_device)
    temporaries = peak_bytes(lambda: _call(config, model, zeros, zeros, None)) * most_rows // rows
    logits = _most_logits(config) * config.model_config.get_vocab_size() * 4
    # Twice the temporaries, for what the allocator cannot reuse. The head, the sampler and users'
    # processors hold up to five copies of the logits between them.
    return 2 * temporaries + 5 * logits + device.scratch_bytes


class Forward:
    def __init__(
        self, config: VllmConfig, device: Device, model: nn.Module, plan: KVCacheConfig
    ) -> None:
        self._config, self._model = config, model
        self._groups = cache.layer_groups(config, plan)
        self._inputs = InputBuffers(
            config.scheduler_config.max_num_batched_tokens,
            config.scheduler_config.max_num_seqs,
            cache.group_shapes(config, plan),
        )

    def hidden_states(self, step: Step) -> Tensor:
        self._inputs.fill(step)
        return self._run(step.rows)

    def idle_hidden_states(self) -> Tensor:
        self._inputs.fill_idle(1)
        return self._run(1)

    def _run(self, rows: int) -> Tensor:
        token_ids, positions, groups = self._inputs.view(rows)
        layers = {name: groups[group] for name, group in self._groups.items()}
        return _call(self._config, self._model, token_ids, positions, layers)

    def logits(self, hidden_states: Tensor, rows: Sequence[int]) -> Tensor:
        return self._model.compute_logits(hidden_states[list(rows)]).float()
