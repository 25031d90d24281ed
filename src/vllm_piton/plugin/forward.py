"""Runs vLLM's model code on a step, or replays it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton.batch.column import Column
from vllm_piton.batch.inputs import InputBuffers
from vllm_piton.batch.step import Step
from vllm_piton.devices.device import Device
from vllm_piton.graph.capture import TRACE_ROWS
from vllm_piton.graph.replay import GraphedPass, Positions
from vllm_piton.plugin import cache
from vllm_piton.sampling.scores import PROMPT_ROWS


def _call(model: nn.Module, token_ids: Tensor, positions: Tensor) -> Tensor:
    return model(
        input_ids=token_ids, positions=positions, intermediate_tensors=None, inputs_embeds=None
    )


def most_draws(config: VllmConfig) -> int:
    """The most rows that have logits at one time."""
    draws = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
    return min(max(draws, PROMPT_ROWS), config.scheduler_config.max_num_batched_tokens)


@torch.no_grad()
def worst_step_bytes(config: VllmConfig, device: Device, model: nn.Module) -> int:
    most_rows = config.scheduler_config.max_num_batched_tokens
    zeros = torch.zeros(most_rows, dtype=torch.int64, device=device.torch_device)
    with set_forward_context(None, config):
        temporaries = device.peak_bytes(lambda n: _call(model, zeros[:n], zeros[:n]), most_rows)
    logits = most_draws(config) * config.model_config.get_vocab_size() * 4
    # Cosines and sines for every position, apart and joined. A latent head's width covers those,
    # and one head's expanded keys and values too.
    model_config = config.model_config
    widths = model_config.get_head_size() * (1 if model_config.use_mla else 4)
    tables = model_config.max_model_len * widths * 4
    # The temporaries count twice, for an arena and for a step that has to run outside it. The head,
    # the sampler and users' processors hold up to five copies of the logits between them.
    return 2 * temporaries + 5 * logits + tables + device.scratch_bytes


class Forward:
    """The model's two passes: from tokens to hidden states, and from some of those to logits."""

    def __init__(self, config: VllmConfig, device: Device, model: Any, plan: KVCacheConfig) -> None:
        self._config, self._device, self._model = config, device, model
        self._groups = cache.layer_groups(config, plan)
        scheduling = config.scheduler_config
        decoding = scheduling.max_num_seqs * (1 + config.num_speculative_tokens)
        sizes = device.graph_sizes(min(decoding, scheduling.max_num_batched_tokens))
        # Attention may count a block for each row of padding, and want no more than there are.
        self._graph_sizes = [size for size in sizes if size <= plan.num_blocks]
        self.inputs = InputBuffers(
            max(scheduling.max_num_batched_tokens, TRACE_ROWS),
            # Each row of padding counts as a request.
            scheduling.max_num_seqs + max(self._graph_sizes, default=0),
            cache.group_shapes(config, plan),
            device.torch_device,
        )
        self._chosen = Column("q", max(most_draws(config), TRACE_ROWS), device.torch_device)
        self.graphs: dict[str, GraphedPass] = {}

    @torch.no_grad()
    def capture(self) -> None:
        config, device, buffers = self._config, self._device, self.inputs
        most_rows = config.scheduler_config.max_num_batched_tokens
        positions = Positions(buffers.view(1).positions, cache.longest_sequence(config))
        body = GraphedPass(
            self._eager_body, buffers.tensors(), most_rows, device, positions, buffers.fill_idle
        )
        body.specialize(self._graph_sizes, partial(buffers.fill, Step(())))
        self.graphs["body"] = body
        # The head reads the hidden states where the body's replay leaves them.
        if body.covers(most_rows):
            self._hidden = body.result(most_rows)
            inputs = [self._hidden, self._chosen.tensor]
            self.graphs["head"] = GraphedPass(self._eager_head, inputs, most_draws(config), device)

    def run(self, step: Step) -> None:
        """A step without rows computes one that leaves no trace."""
        rows = step.rows or 1
        if body := self.graphs.get("body"):
            rows = body.padded(rows)
        self.inputs.fill(step, rows)
        self._body(rows)

    def logits(self, rows: Sequence[int]) -> Tensor:
        """Of these rows of the last run. Valid until the next call."""
        self._chosen.write(rows)
        self._chosen.send(len(rows))
        head = self.graphs.get("head")
        return head(len(rows)) if head and head.covers(len(rows)) else self._eager_head(len(rows))

    def context(self, rows: int) -> AbstractContextManager[Any]:
        groups = self.inputs.view(rows).groups
        layers = {name: groups[group] for name, group in self._groups.items()}
        return set_forward_context(layers, self._config)

    def _body(self, rows: int) -> None:
        body = self.graphs.get("body")
        if body and body.covers(rows):
            # One of vLLM's own operators may look for its layer there.
            with self.context(rows) if body.host_stages else nullcontext():
                hidden = body(rows)
            if "head" not in self.graphs:
                self._hidden = hidden
        elif "head" in self.graphs:
            self._hidden[:rows] = self._eager_body(rows)
        else:
            self._hidden = self._eager_body(rows)

    def _eager_body(self, rows: int) -> Tensor:
        token_ids, positions, _ = self.inputs.view(rows)
        with self.context(rows):
            return _call(self._model, token_ids, positions)

    def _eager_head(self, rows: int) -> Tensor:
        chosen = self._chosen.tensor[:rows]
        return self._model.compute_logits(torch.embedding(self._hidden, chosen)).float()
