"""`MindSporeModel`, which gives a MindSpore Cell the interface of a vLLM model."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

import mindspore
from mindspore.nn.utils import no_init_parameters
from torch import Tensor, nn
from vllm.config import VllmConfig

from vllm_piton.devices import identity_of
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.parallel.group import Group
from vllm_piton.plugin.compat.device_choice import chosen_device
from vllm_piton.plugin.config.mindspore_registry import cell_for, import_cell
from vllm_piton.plugin.models.mindspore import runtime
from vllm_piton.plugin.models.mindspore.parameters import ShardedParameter, TPShard, back_with_torch
from vllm_piton.plugin.models.mindspore.rank import Declarations, Rank

# Older checkpoints store these RoPE tables.
_NEVER_LOADED = r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)"
# A gated MLP holds its gate, the gate's activation, the up projection and their product.
_LIVE_TENSORS = 4


def _build_cell(config: VllmConfig, rank: Rank) -> Any:
    cell = import_cell(cell_for(config.model_config))
    is_cell = isinstance(cell, type) and issubclass(cell, mindspore.nn.Cell)
    if not (is_cell and hasattr(cell, "logits")):
        raise StartupError(f"{cell!r} is no mindspore.nn.Cell with a method `logits`.")
    with no_init_parameters():
        return cell(config.model_config.hf_config, rank).set_train(False)


class MindSporeModel(nn.Module):
    """Builds and runs the Cell that is registered for the model's architecture.

    This module's torch parameters share their memory and their names with the Cell's.
    """

    def __init__(self, config: VllmConfig, device: Device, tp_group: Group) -> None:
        super().__init__()
        target = identity_of(chosen_device()).mindspore_target
        runtime.start(target, device.torch_device, device.threads)
        self._declared = declared = Declarations()
        self._config = config
        self.cell = _build_cell(config, Rank(config, tp_group, declared))
        self.attention = declared.attention
        if not self.attention:
            raise StartupError(
                "The Cell has no attention of Piton's, so no token would see another. Make each "
                "layer's with rank.attention or rank.latent_attention."
            )
        self._sharded: dict[str, ShardedParameter] = {}
        for name, cell_parameter in self.cell.parameters_and_names():
            if (parameter := declared.mla_weights.get(id(cell_parameter))) is None:
                parameter = back_with_torch(cell_parameter, device.torch_device)
            self._parameters[name] = parameter
            shard = declared.shards.get(id(cell_parameter), TPShard())
            self._sharded[name] = ShardedParameter(parameter, shard)

    def forward(self, input_ids: Tensor, positions: Tensor, **_: None) -> Tensor:
        """Run the Cell's `construct`, and return the hidden states [num_tokens, hidden_size]."""
        hidden = self.cell(runtime.to_mindspore(input_ids), runtime.to_mindspore(positions))
        self._declared.end_pass()
        return _checked("construct", hidden, len(input_ids))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Run the Cell's `logits`, and return its result [num_logits, vocab_size]."""
        logits = self.cell.logits(runtime.to_mindspore(hidden))
        return _checked("logits", logits, len(hidden), self._config.model_config.get_vocab_size())

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Load each parameter's TP shard. A missing, unknown or misshapen tensor is an error."""
        skipped = re.compile("|".join([_NEVER_LOADED, *getattr(self.cell, "skipped_weights", ())]))
        prefix, missing = getattr(self.cell, "weight_prefix", ""), dict(self._sharded)
        for stored_name, stored in weights:
            if target := self._sharded.get(name := stored_name.removeprefix(prefix)):
                if (shape := list(stored.shape)) != target.stored_shape:
                    raise _mismatch(f"{name} is {shape}, but the Cell takes {target.stored_shape}")
                target.load(stored)
                missing.pop(name, None)
            elif not skipped.fullmatch(name):
                (nearest,) = difflib.get_close_matches(name, self._sharded, n=1, cutoff=0)
                raise _mismatch(
                    f"{name} is no parameter of the Cell, whose nearest is {nearest}, nor is it in "
                    "`skipped_weights`"
                )
        if missing:
            raise _mismatch(f"{next(iter(missing))} is missing")
        return set()

    @property
    def untracked_step_bytes(self) -> int:
        """An estimate of MindSpore's temporaries in the largest step, which torch cannot see."""
        sizes = {size for parameter in self.cell.get_parameters() for size in parameter.shape}
        widest = max(sizes - {self._config.model_config.get_vocab_size()}, default=0)
        return _LIVE_TENSORS * self._config.scheduler_config.max_num_batched_tokens * widest * 4


def _mismatch(problem: str) -> StartupError:
    return StartupError(f"The checkpoint does not fit the Cell: {problem}.")


def _checked(
    method: str, result: mindspore.Tensor, num_tokens: int, size: int | None = None
) -> Tensor:
    """Return a Cell's result for torch, after checking that it is [num_tokens, size]."""
    x = runtime.to_torch(result)
    if x.dim() != 2 or x.shape != (num_tokens, size or x.shape[1]):
        raise ValueError(
            f"The Cell's `{method}` must give [{num_tokens}, {size or 'hidden_size'}], not "
            f"{list(x.shape)}."
        )
    return x.contiguous()
