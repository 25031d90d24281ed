"""Records the experts that each token is routed to, for `--enable-return-routed-experts`.

The routers' results are joined and written to one buffer at the end of the forward pass, so a
captured graph does that too. The ids are logical ones: EP and EPLB map them later.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.errors import StartupError
from vllm_piton.plugin.layers.step_context import forward_pass_scratch

# With a layer's index, the key of its `topk_ids` in `forward_pass_scratch`.
_TOPK_IDS = "topk_ids"


def _keep(layer_id: int, topk_ids: Tensor) -> None:
    # The ids are only copied from here on, and the CPU's copy kernel is for floats.
    forward_pass_scratch()[_TOPK_IDS, layer_id] = topk_ids.to(torch.int32).view(torch.float32)


def _keep_argument(layer_id: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    _keep(layer_id, args[1] if len(args) > 1 else kwargs["topk_ids"])


def _unsupported(reason: str) -> StartupError:
    return StartupError(
        f"Piton cannot return this model's routed experts, since {reason}. Leave out "
        "--enable-return-routed-experts."
    )


class RoutedExpertsRecorder:
    """Owns the buffer with the last forward pass's routed experts.

    `layer_ids` are the indices of the decoder layers that have routed experts, in ascending order.
    """

    def __init__(self, config: ModelConfig, model: nn.Module, limits: BufferLimits) -> None:
        """Have each router of `model` report its choice."""
        layers = [module for module in model.modules() if isinstance(module, MoERunner)]
        self._top_k = config.get_num_experts_per_tok()
        if not layers:
            raise _unsupported("its code does not use vLLM's MoE layer")
        if any(layer.routed_experts.top_k != self._top_k for layer in layers):
            raise _unsupported(f"not every layer chooses the {self._top_k} that its config names")
        self.layer_ids = sorted({layer.layer_id for layer in layers})
        if len(self.layer_ids) < len(layers):
            raise _unsupported("a decoder layer has several routers")
        # Imported late, since it would add half a second to every start.
        from vllm.model_executor.models.transformers.moe import TransformersMoERunner

        for layer in layers:
            if isinstance(layer, TransformersMoERunner):
                # Its router runs inside a custom operator, where graph capture sees no tensor.
                hook = partial(_keep_argument, layer.layer_id)
                layer.register_forward_pre_hook(hook, with_kwargs=True)
            else:
                router: Any = layer.router
                router.set_capture_fn(partial(_keep, layer.layer_id))
        self._buffer = torch.zeros(
            limits.max_num_tokens,
            len(layers) * self._top_k,
            dtype=torch.int32,
            device=limits.device,
        )

    def record(self) -> None:
        """Write the choices of the forward pass that has just run, inside that pass's context."""
        scratch = forward_pass_scratch()
        topk_ids = torch.cat([scratch[_TOPK_IDS, layer_id] for layer_id in self.layer_ids], dim=1)
        self._buffer[: topk_ids.shape[0]].view(torch.float32).copy_(topk_ids)

    def snapshot(self, num_tokens: int) -> Tensor:
        """Return a copy [num_tokens, num_moe_layers, top_k] of the buffer, on the device."""
        return self._buffer[:num_tokens].clone().unflatten(1, (-1, self._top_k))
