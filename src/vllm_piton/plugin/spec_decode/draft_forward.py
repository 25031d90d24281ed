"""A learned drafter's passes, replayed like the target's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton import ops
from vllm_piton.batch.step import HiddenStates, Step
from vllm_piton.devices.interface.device import Device
from vllm_piton.graph.replay import GraphedPass
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.forward.forward import Forward
from vllm_piton.plugin.forward.lm_head import LmHead
from vllm_piton.plugin.forward.rank_model import RankModel


class DraftForward:
    def __init__(
        self, part: RankModel, device: Device, plan: KVCacheConfig, vocabulary: int, samples: bool
    ) -> None:
        config, partition = part.config, part.parallel
        model: Any = part.model
        self._device, self._vocabulary, self._samples = device, vocabulary, samples
        self.forward = Forward(config, device, part.call, plan, partition)
        self.peers = partition.forward_peers or partition.lm_head_peers
        # The target's token for each of the drafter's, if it has fewer.
        self._tokens = None
        if (offsets := getattr(model, "draft_id_to_target_id", None)) is not None:
            self._tokens = offsets + torch.arange(len(offsets), device=offsets.device)
        self._markov = None
        if hasattr(model, "markov_bias") and samples:
            self._markov = LmHead(model.markov_bias, device, part.call.max_num_logits, Peers())
            self._markov.hidden = model.model.markov_head.markov_w1.weight.data
            self._markov.places = range(len(self._markov.hidden))

    @torch.no_grad()
    def capture(self) -> dict[str, GraphedPass]:
        self.forward.capture()
        if not self._markov:
            return self.forward.graphs
        with ops.use_kernels(ops.with_dummy_collectives(self._device.kernels)):
            return self.forward.graphs | {"Markov head": self._markov.capture(self._markov.hidden)}

    def num_passes(self, own: int, most: int) -> int:
        if self.peers and not self.forward.syncs_num_tokens:
            return most
        return self.peers.all_reduce_max(own)[0]

    def run(self, step: Step, given: HiddenStates | None) -> HiddenStates:
        return self.forward.run(step, given)

    def logits(self, rows: Sequence[int]) -> Tensor | None:
        logits = self.forward.lm_head.last_logits(rows) if self.forward.lm_head else None
        return self._widened(logits, -torch.inf) if logits is not None and self._samples else None

    def markov_bias(self, tokens: Sequence[int]) -> Tensor:
        assert self._markov
        return self._widened(self._markov.logits(tokens), 0)

    def _widened(self, logits: Tensor, missing: float) -> Tensor:
        if self._tokens is None and logits.shape[1] >= self._vocabulary:
            return logits[:, : self._vocabulary]
        wide = logits.new_full((len(logits), self._vocabulary), missing)
        wide[:, slice(logits.shape[1]) if self._tokens is None else self._tokens] = logits
        return wide
