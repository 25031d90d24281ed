"""The forward pass and logits of a draft model, captured and replayed like the target's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import ModelConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_piton import ops
from vllm_piton.batch.step import HiddenStates, Step
from vllm_piton.devices.interface.device import Device
from vllm_piton.graph.replay import GraphedPass
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.forward.forward import Forward
from vllm_piton.plugin.forward.lm_head import LmHead
from vllm_piton.plugin.forward.rank_model import RankModel
from vllm_piton.plugin.spec_decode.load_drafter import with_max_model_len


class DraftForward:
    """Runs a draft model for the proposers. It implements their `Drafter` protocol."""

    def __init__(
        self,
        drafter: RankModel,
        device: Device,
        kv_cache_config: KVCacheConfig,
        target: ModelConfig,
        is_sampler: bool,
    ) -> None:
        """`target` is the target model's config. `is_sampler` is true on the rank that samples."""
        # A request has blocks for all its tokens, also for those beyond the drafter's context.
        config = with_max_model_len(drafter.config, target.max_model_len)
        parallel, vocab_size = drafter.parallel, target.get_vocab_size()
        model: Any = drafter.model
        self._device, self._vocab_size, self._is_sampler = device, vocab_size, is_sampler
        self.forward = Forward(config, device, drafter.call, kv_cache_config, parallel)
        # The DP ranks whose draft passes share collectives with this rank's.
        self.peers = parallel.forward_peers or parallel.lm_head_peers
        # The target's id for each of the drafter's token ids, if the drafter has fewer.
        self._target_ids = None
        if (offsets := getattr(model, "draft_id_to_target_id", None)) is not None:
            self._target_ids = offsets + torch.arange(len(offsets), device=offsets.device)
        # DSpark's Markov head is an lm_head whose "hidden states" are an embedding table.
        self._markov: tuple[LmHead, Tensor] | None = None
        if hasattr(model, "markov_bias") and is_sampler:
            head = LmHead(model.markov_bias, device, drafter.call.max_num_logits, Peers())
            self._markov = head, model.model.markov_head.markov_w1.weight.data

    @torch.no_grad()
    def capture(self) -> dict[str, GraphedPass]:
        """Capture the drafter's graphs, and return them by name."""
        self.forward.capture()
        if not self._markov:
            return self.forward.graphs
        head, embeddings = self._markov
        with ops.use_kernels(ops.with_dummy_collectives(self._device.kernels)):
            return self.forward.graphs | {"Markov head": head.capture(embeddings)}

    def num_passes(self, num_needed: int, max_passes: int) -> int:
        """Return how many passes to run, from `num_needed` to `max_passes`, to match DP peers."""
        if self.peers and not self.forward.syncs_num_tokens:
            return max_passes
        return self.peers.all_reduce_max(num_needed)[0]

    def run(self, step: Step, inputs: HiddenStates | None) -> HiddenStates:
        """Run the drafter on `step`. EAGLE and MTP take `inputs`, a hidden state per token.

        The result is valid until the next call has read it.
        """
        return self.forward.run(self.forward.prepare_inputs(step, inputs))

    def logits(self, hidden_states: HiddenStates) -> Tensor | None:
        """Return logits [num_selected_tokens, target's vocab_size] for a selection from `run`.

        Returns None if no token is selected, and on a rank that does not sample.
        """
        lm_head = self.forward.lm_head
        logits = lm_head.final_logits(hidden_states) if lm_head else None
        if logits is None or not self._is_sampler:
            return None
        return self._to_target_vocab(logits, -torch.inf)

    def markov_bias(self, tokens: Sequence[int]) -> Tensor:
        """Return DSpark's bias [len(tokens), vocab_size] on the logits that follow `tokens`."""
        assert self._markov
        head, embeddings = self._markov
        return self._to_target_vocab(head.logits(HiddenStates(embeddings, tokens)), 0)

    def _to_target_vocab(self, logits: Tensor, fill_value: float) -> Tensor:
        if self._target_ids is None and logits.shape[1] >= self._vocab_size:
            return logits[:, : self._vocab_size]
        full = logits.new_full((len(logits), self._vocab_size), fill_value)
        full[:, slice(logits.shape[1]) if self._target_ids is None else self._target_ids] = logits
        return full
