"""Fits vLLM's DFlash2 drafter to Piton's steps.

DFlash2 is DFlash with a short convolution before and after each attention and MLP, and with a
candidate selector on its logits.
"""

from typing import Any

from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from vllm_piton.attention_metadata.draft_block import BlockShift
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.spec_decode.candidate_selector import CandidateSelector

_SIZES = "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"


def check_dflash2(draft: ModelConfig, target: ModelConfig) -> None:
    """Raise `StartupError` if a DFlash2 drafter's config.json describes none that can be built."""
    hf_config = draft.hf_config
    settings = getattr(hf_config, "dflash_config", None) or {}
    where, advice = f"The config.json of {draft.model}", "Choose another drafter."
    for key in _SIZES:
        if not isinstance(value := settings.get(key), int) or value < 1:
            raise StartupError(
                f"{where} needs a positive integer as dflash_config.{key}, but has {value}. "
                f"{advice}"
            )
    if hf_config.hidden_size % settings["conv_group_size"]:
        raise StartupError(
            f"{where} has a conv_group_size of {settings['conv_group_size']}, which does not "
            f"divide its hidden_size of {hf_config.hidden_size}. {advice}"
        )
    if settings["selector_top_k"] > (size := min(hf_config.vocab_size, target.get_vocab_size())):
        raise StartupError(
            f"{where} has a selector_top_k of {settings['selector_top_k']}, but the vocabulary has "
            f"only {size} tokens. {advice}"
        )
    if getattr(hf_config, "draft_vocab_size", None) not in (None, hf_config.vocab_size):
        raise StartupError(
            f"{where} has a draft_vocab_size, but DFlash2's candidates must be the target's token "
            f"ids. {advice}"
        )


def use_target_token_ids(drafter: Any) -> None:
    """Make a DFlash2 drafter's logits those of its `lm_head`, unscaled and in the target's ids."""
    drafter.draft_id_to_target_id = None
    drafter.logits_processor = LogitsProcessor(drafter.candidate_logits_processor.org_vocab_size)


class _BlockConv(nn.Module):
    """Replaces vLLM's `DFlashGroupedConv`, and takes over its weights.

    vLLM's finds the blocks by counting the batch's rows, which a graph cannot replay at every size
    and PCP would deal out to several ranks. Each group of channels adds its own value, computed
    from the token, to the kernel.
    """

    def __init__(self, stock: Any, shift: BlockShift) -> None:
        super().__init__()
        self.kernel_projection, self.base_kernel = stock.kernel_projection, stock.base_kernel
        self._shift, self._num_groups = shift, stock.num_groups

    def prepare(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Convolve a sublayer's input [num_tokens, hidden_size]. Also return `finish`'s deltas."""
        deltas = self.kernel_projection(x).unflatten(1, (2, -1, self._num_groups))
        return self._convolve(x, self.base_kernel[0], deltas[:, 0]), deltas[:, 1]

    def finish(self, x: Tensor, deltas: Tensor) -> Tensor:
        """Convolve the sublayer's output [num_tokens, hidden_size]."""
        return self._convolve(x, self.base_kernel[1], deltas)

    def _convolve(self, x: Tensor, kernel: Tensor, deltas: Tensor) -> Tensor:
        """`kernel` is [num_taps, hidden_size], and `deltas` [num_tokens, num_taps, num_groups]."""
        groups = self._num_groups, -1

        def term(tap: int, values: Tensor) -> Tensor:
            weights = kernel[tap].view(groups) + deltas[:, tap, :, None]
            return weights * values.unflatten(1, groups)

        total = term(0, x)
        for tap in range(1, len(kernel)):
            total = total + term(tap, x := self._shift(x))
        return total.flatten(1)


def replace_convolutions(drafter: Any, shift: BlockShift) -> None:
    """Make a loaded DFlash2 drafter's convolutions reach earlier tokens through `shift`."""
    for layer in drafter.model.layers:
        layer.attention_conv = _BlockConv(layer.attention_conv, shift)
        layer.mlp_conv = _BlockConv(layer.mlp_conv, shift)


def candidate_selector_of(drafter: Any, device: Device) -> CandidateSelector:
    """Return the candidate selector of a loaded DFlash2 drafter."""
    stock, logits = drafter.model.candidate_selector, drafter.candidate_logits_processor
    codebooks = stock.predecessor_codebook.data, stock.successor_codebook.data
    return CandidateSelector(
        *codebooks, stock.top_k, logits.scale, logits.soft_cap or 0.0, device.copies
    )
