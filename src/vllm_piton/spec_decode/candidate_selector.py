"""DFlash2's candidate selector, which picks a path through each draft position's top-k tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_piton.batch.step import HiddenStates
from vllm_piton.devices.interface.copies import DeviceCopies


class CandidateSelector(NamedTuple):
    """A `BlockHead` that keeps `top_k` candidates, and adds how well each follows the last token.

    That term is the sum, over `rank` channels, of the product of the preceding token's code, the
    candidate's code and the projected hidden state.
    """

    # Both are [draft_vocab_size, rank].
    predecessor_codebook: Tensor
    successor_codebook: Tensor
    top_k: int
    # The candidates' logits are multiplied by `scale` first, and then capped unless this is 0.
    scale: float
    soft_cap: float
    copies: DeviceCopies

    def apply(
        self, logits: Tensor, outputs: HiddenStates, previous_token_ids: Sequence[int]
    ) -> Tensor:
        """Return new `logits` [num_tokens, vocab_size], minus infinity for all but the candidates.

        The last `rank` columns of `outputs` are the projected hidden states.
        """
        vocab_size, rank = self.predecessor_codebook.shape
        # The drafter's last id stands for every id that only the target has.
        previous = [min(token, vocab_size - 1) for token in previous_token_ids]
        token_indices, previous_ids = self.copies.upload(
            torch.tensor(outputs.token_indices), torch.tensor(previous)
        )
        projected = torch.embedding(outputs.tensor, token_indices)[:, -rank:]
        query = torch.embedding(self.predecessor_codebook, previous_ids).float() * projected.float()

        values, candidates = logits[:, :vocab_size].topk(self.top_k)
        values = values * self.scale
        if self.soft_cap:
            values = (values / self.soft_cap).tanh() * self.soft_cap
        codes = torch.embedding(self.successor_codebook, candidates).float()
        values = values + (codes * query[:, None]).sum(-1)
        return torch.full_like(logits, -torch.inf).scatter_(1, candidates, values)
