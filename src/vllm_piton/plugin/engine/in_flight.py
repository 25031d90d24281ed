"""Lets the host prepare and launch step n + 1 while the device still runs step n.

The scheduler needs no token ids to schedule the next step, and neither does the input preparation.
So a sampled token first enters its request as a placeholder, and the device puts the real id into
the next step's inputs. The host reads the ids after it has launched that step's forward pass,
which is in time for its sampler.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.batch.step import Step
from vllm_piton.devices.interface.device import Device
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.sampling.sampler import PendingSample, SamplerOutput, failures_of


class _Launched(NamedTuple):
    step: Step
    sample: PendingSample


class InFlightTokens:
    """The tokens of the last step, from the launch of its sampler until the requests have them.

    The placeholder for the token of sample point i is `vocab_size` + i. Every rank holds the same
    tokens, and commits them at the same point of the next step, so all ranks build equal batches.
    """

    def __init__(self, device: Device, ranks: Ranks, vocab_size: int, max_num_logits: int) -> None:
        self._device, self._vocab_size = device, vocab_size
        self._groups = [group for group in (ranks.tp_group, ranks.pcp_group) if group.size > 1]
        # Takes a token id to itself, and a placeholder to its token.
        (self._token_of,) = device.copies.upload(torch.arange(vocab_size + max_num_logits))
        self._launched: _Launched | None = None

    def launch(self, step: Step, sample: PendingSample | None) -> Callable[[], SamplerOutput]:
        """Give the step's requests placeholders, and return what waits for the real tokens.

        The sampling rank passes its `sample`, whose tokens the device sends to the other ranks.
        """
        count = len(step.sample_points)
        token_ids = (
            sample.token_ids
            if sample
            else torch.empty(count, dtype=torch.int64, device=self._device.torch_device)
        )
        for group in self._groups:
            ops.broadcast(token_ids.view(torch.uint8), 0, group.name)
        self._launched = _Launched(step, sample or self._received(step, token_ids))
        step.commit(range(self._vocab_size, self._vocab_size + count))
        return self._launched.sample.result

    def feed(self, token_ids: Tensor) -> None:
        """Replace the placeholders among the next step's `token_ids`, on the device."""
        if self._launched:
            sampled = self._launched.sample.token_ids
            # A request without a token still takes part in this step, and its result is dropped.
            end = self._vocab_size + sampled.shape[0]
            torch.clamp(sampled, min=0, out=self._token_of[self._vocab_size : end])
            token_ids.copy_(self._token_of.index_select(0, token_ids))

    def commit(self) -> None:
        """Wait for the last step's tokens, and put them in the place of their placeholders."""
        if not self._launched:
            return
        (step, sample), self._launched = self._launched, None
        tokens, _, failures = sample.result()
        for point, token in zip(step.sample_points, tokens, strict=True):
            request = point.request
            if request.tokens[-1] >= self._vocab_size:
                request.tokens[-1] = max(token, 0)
            if failures:
                request.failure = request.failure or failures.get(request.id)

    def _received(self, step: Step, token_ids: Tensor) -> PendingSample:
        download = self._device.copies.download(token_ids)

        def result() -> SamplerOutput:
            tokens = download()[0].tolist()
            return SamplerOutput(tokens, None, failures_of(step, tokens))

        return PendingSample(token_ids, result)
