"""Whisper's encoder on Piton's operators. vLLM's calls torch's convolution, GELU and attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.linear import ReplicatedLinear

from vllm_piton import ops
from vllm_piton.plugin.layers.vision import MMEncoderAttention


class _ConvWithGelu(ReplicatedLinear):
    """An `nn.Conv1d` and a GELU, as a linear layer over the windows of a sequence."""

    def __init__(self, conv: Any, prefix: str) -> None:
        sizes = conv.in_channels * conv.kernel_size[0], conv.out_channels
        super().__init__(*sizes, prefix=prefix, return_bias=False)
        self._window, self._padding = (*conv.kernel_size, *conv.stride), conv.padding[0]

    def weight_loader(self, param: nn.Parameter, loaded_weight: Tensor) -> None:
        super().weight_loader(param, loaded_weight.view(len(loaded_weight), *param.shape[1:]))

    def forward(self, x: Tensor) -> Tensor:
        """Map [batch, length, in_channels] to [batch, new length, out_channels]."""
        windows = functional.pad(x, (0, 0, self._padding, self._padding)).unfold(1, *self._window)
        out: Any = super().forward(windows.flatten(2).flatten(0, 1))
        return ops.activation(out, "gelu").unflatten(0, windows.shape[:2])


def _encode(encoder: Any, spectrograms: Sequence[Tensor]) -> Tensor:
    x = encoder.conv2(encoder.conv1(torch.stack(list(spectrograms)).flatten(0, -3).mT))
    x = x + encoder.embed_positions.weight[: x.shape[1]].to(x.dtype)
    for layer in encoder.layers:
        x = layer(x)
    return encoder.layer_norm(x)


def replace_whisper_encoder(model: Any) -> None:
    """Change the encoder of vLLM's Whisper in place. Call this before the weights load."""
    encoder = model.model.encoder
    encoder.conv1 = _ConvWithGelu(encoder.conv1, "model.encoder.conv1")
    encoder.conv2 = _ConvWithGelu(encoder.conv2, "model.encoder.conv2")
    vars(encoder)["forward"] = partial(_encode, encoder)
    # vLLM replaces layers by their exact class, and these have a subclass.
    for attention in (layer.self_attn.attn for layer in encoder.layers):
        vars(attention)["forward"] = partial(MMEncoderAttention.forward_oot, attention)
