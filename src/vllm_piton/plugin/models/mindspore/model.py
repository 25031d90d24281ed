"""A Cell behind the interface of vLLM's models."""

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
from vllm_piton.plugin.models.mindspore.parameters import Cut, Shared, memory_for
from vllm_piton.plugin.models.mindspore.rank import Declared, Rank

# Older checkpoints store these tables.
_NEVER_LOADED = r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)"
# A gated MLP holds its gate, the gate's activation, the other projection and their product.
_LIVE_TENSORS = 4


def _built(config: VllmConfig, rank: Rank) -> Any:
    cell = import_cell(cell_for(config.model_config))
    is_cell = isinstance(cell, type) and issubclass(cell, mindspore.nn.Cell)
    if not (is_cell and hasattr(cell, "logits")):
        raise StartupError(f"{cell!r} is no mindspore.nn.Cell with a method `logits`.")
    with no_init_parameters():
        return cell(config.model_config.hf_config, rank).set_train(False)


class MindSporeModel(nn.Module):
    """Its parameters are the Cell's: the same memory, under the same names."""

    def __init__(self, config: VllmConfig, device: Device, tensor: Group) -> None:
        super().__init__()
        target = identity_of(chosen_device()).mindspore_target
        runtime.start(target, device.torch_device, device.threads)
        self._declared = declared = Declared()
        self._config = config
        self.cell = _built(config, Rank(config, tensor, declared))
        self.attention = declared.attention
        if not self.attention:
            raise StartupError("The Cell has no attention of Piton's, so a row would see no other.")
        self._shared: dict[str, Shared] = {}
        for name, own in self.cell.parameters_and_names():
            if (parameter := declared.taken.get(id(own))) is None:
                parameter = memory_for(own, device.torch_device)
            self._parameters[name] = parameter
            self._shared[name] = Shared(parameter, declared.cuts.get(id(own), Cut()))

    def forward(self, input_ids: Tensor, positions: Tensor, **_: None) -> Tensor:
        hidden = self.cell(runtime.to_mindspore(input_ids), runtime.to_mindspore(positions))
        self._declared.end_pass()
        return _checked("construct", hidden, len(input_ids))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self.cell.logits(runtime.to_mindspore(hidden))
        return _checked("logits", logits, len(hidden), self._config.model_config.get_vocab_size())

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        skipped = re.compile("|".join([_NEVER_LOADED, *getattr(self.cell, "skipped_weights", ())]))
        prefix, missing = getattr(self.cell, "weight_prefix", ""), dict(self._shared)
        for stored_name, stored in weights:
            if shared := self._shared.get(name := stored_name.removeprefix(prefix)):
                if (shape := list(stored.shape)) != shared.stored_shape:
                    raise _misfit(f"{name} is {shape}, but the Cell takes {shared.stored_shape}")
                shared.load(stored)
                missing.pop(name, None)
            elif not skipped.fullmatch(name):
                (nearest,) = difflib.get_close_matches(name, self._shared, n=1, cutoff=0)
                raise _misfit(
                    f"{name} is no parameter of the Cell, whose nearest is {nearest}, nor is it in "
                    "`skipped_weights`"
                )
        if missing:
            raise _misfit(f"{next(iter(missing))} is missing")
        return set()

    @property
    def untracked_step_bytes(self) -> int:
        """An estimate of MindSpore's temporaries, which torch's measure of a step leaves out."""
        sizes = {size for each in self.cell.get_parameters() for size in each.shape}
        widest = max(sizes - {self._config.model_config.get_vocab_size()}, default=0)
        return _LIVE_TENSORS * self._config.scheduler_config.max_num_batched_tokens * widest * 4


def _misfit(problem: str) -> StartupError:
    return StartupError(f"The checkpoint does not fit the Cell: {problem}.")


def _checked(method: str, result: mindspore.Tensor, rows: int, width: int | None = None) -> Tensor:
    own = runtime.to_torch(result)
    if own.dim() != 2 or own.shape != (rows, width or own.shape[1]):
        raise ValueError(
            f"The Cell's `{method}` must give [{rows}, {width or 'width'}], not {list(own.shape)}."
        )
    return own.contiguous()
