"""`MindSporeModel`, which gives a MindSpore Cell the interface of a vLLM model."""

import difflib
import re
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import mindspore
from mindspore.nn.utils import no_init_parameters
from torch import Tensor, nn
from vllm.config import VllmConfig

from vllm_piton.devices import identity_of
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.graph.capture import is_capturing
from vllm_piton.graph.ir import NotReplayableError
from vllm_piton.parallel.group import Group
from vllm_piton.plugin.compat.device_choice import chosen_device
from vllm_piton.plugin.config.mindspore_registry import cell_for, import_cell
from vllm_piton.plugin.config.quantization import online_quant_method, quant_format_of
from vllm_piton.plugin.models.mindspore import runtime
from vllm_piton.plugin.models.mindspore.layers.base import KernelLayer
from vllm_piton.plugin.models.mindspore.parameters import (
    LoadTarget,
    ShardedParameter,
    TPShard,
    back_with_torch,
)
from vllm_piton.plugin.models.mindspore.rank import Declarations, Rank
from vllm_piton.plugin.models.mindspore.traced import NEEDS_MINDSPORE

# Older checkpoints store these RoPE tables.
_NEVER_LOADED = r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)"
# A gated MLP holds its gate, the gate's activation, the up projection and their product.
_LIVE_TENSORS = 4
_LIBRARIES = "mindspore.", "numpy.", "torch.", "vllm_piton.graph.", "vllm_piton.plugin."


def _build_cell(config: VllmConfig, rank: Rank) -> Any:
    cell = import_cell(cell_for(config.model_config))
    is_cell = isinstance(cell, type) and issubclass(cell, mindspore.nn.Cell)
    if not (is_cell and hasattr(cell, "logits")):
        raise StartupError(f"{cell!r} is no mindspore.nn.Cell with a method `logits`.")
    with no_init_parameters():
        return cell(config.model_config.hf_config, rank).set_train(False)


class MindSporeModel(nn.Module):
    """Builds and runs the Cell that is registered for the model's architecture.

    This module has a torch parameter for each of the Cell's, with the same memory and name, and
    the torch module of each `KernelLayer`, under that layer's path.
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
        cells = self.cell.cells_and_names()
        self._layers = {path: x for path, x in cells if isinstance(x, KernelLayer)}
        for path, layer in self._layers.items():
            self._modules[path] = layer.build(path, config, tp_group)
        self._sharded: dict[str, ShardedParameter] = {}
        for name, cell_parameter in self.cell.parameters_and_names():
            if (parameter := declared.mla_weights.get(id(cell_parameter))) is None:
                parameter = back_with_torch(cell_parameter, device.torch_device)
                self._parameters[name] = parameter
            shard = declared.shards.get(id(cell_parameter), TPShard())
            self._sharded[name] = ShardedParameter(parameter, shard)
        self._is_checkpoint_quantized = quant_format_of(config.model_config) is not None
        is_quantized = self._is_checkpoint_quantized or online_quant_method(config.model_config)
        if is_quantized and not any(layer.has_matrices for layer in self._layers.values()):
            raise _needs_float_weights("it has none of Piton's linear or MoE layers")

    def forward(self, input_ids: Tensor, positions: Tensor, **_: None) -> Tensor:
        """Run the Cell's `construct`, and return the hidden states [num_tokens, hidden_size]."""
        self._declared.begin_pass()
        hidden = self._run(self.cell, input_ids, positions)
        self._declared.end_pass()
        return _checked("construct", hidden, input_ids.shape[0])

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Run the Cell's `logits`, and return its result [num_logits, vocab_size]."""
        vocab_size = self._config.model_config.get_vocab_size()
        return _checked("logits", self._run(self.cell.logits, hidden), hidden.shape[0], vocab_size)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Load each parameter's TP shard. A missing, unknown or misshapen tensor is an error."""
        skipped = re.compile("|".join([_NEVER_LOADED, *getattr(self.cell, "skipped_weights", ())]))
        targets = self._load_targets()
        # The loader itself loads and validates the biases of a quantized checkpoint.
        is_quantized = self._is_checkpoint_quantized
        missing = dict.fromkeys(x for x in targets if not (is_quantized and x.endswith(".bias")))
        for stored_name, stored in weights:
            if target := targets.get(name := self._name_in_cell(stored_name)):
                if (shape := list(stored.shape)) != target.stored_shape:
                    raise _mismatch(f"{name} is {shape}, but the Cell takes {target.stored_shape}")
                target.load(stored)
                missing.pop(name, None)
            elif not skipped.fullmatch(name):
                (nearest,) = difflib.get_close_matches(name, targets, n=1, cutoff=0)
                raise _mismatch(
                    f"{name} is no parameter of the Cell, whose nearest is {nearest}, nor is it in "
                    "`skipped_weights`"
                )
        if missing:
            raise _mismatch(f"{next(iter(missing))} is missing")
        return set()

    def check_quantized_weight(self, stored_name: str) -> None:
        """Raise `StartupError` if a quantized tensor would go to a MindSpore parameter."""
        if (name := self._name_in_cell(stored_name)) in self._parameters:
            raise _needs_float_weights(f"{name} is a MindSpore parameter")

    @property
    def untracked_step_bytes(self) -> int:
        """An estimate of MindSpore's temporaries in the largest step, which torch cannot see."""
        sizes = {size for parameter in self.cell.get_parameters() for size in parameter.shape}
        sizes |= {layer.output_size for layer in self._layers.values()}
        widest = max(sizes - {self._config.model_config.get_vocab_size()}, default=0)
        return _LIVE_TENSORS * self._config.scheduler_config.max_num_batched_tokens * widest * 4

    def _run(self, method: Callable[..., mindspore.Tensor], *inputs: Tensor) -> Tensor:
        """Call a method of the Cell. In graph capture, say what keeps it from being replayed."""
        arguments = map(runtime.to_mindspore, inputs)
        if not is_capturing():
            return runtime.to_torch(method(*arguments))
        if name := next(iter(self._parameters), None):
            raise NotReplayableError(f"has MindSpore parameters, such as {name}")
        try:
            return runtime.to_torch(method(*arguments))
        except Exception as error:
            # MindSpore's operators reject a stand-in with all kinds of errors. A real fault of the
            # Cell is raised again when it runs eagerly.
            reason = error if isinstance(error, NotReplayableError) else NEEDS_MINDSPORE
            raise NotReplayableError(f"{reason}{_location_in_cell(error)}") from error

    def _name_in_cell(self, stored_name: str) -> str:
        return stored_name.removeprefix(getattr(self.cell, "weight_prefix", ""))

    def _load_targets(self) -> dict[str, LoadTarget]:
        targets: dict[str, LoadTarget] = dict(self._sharded)
        for path, layer in self._layers.items():
            for name, target in layer.load_targets(path).items():
                if targets.setdefault(name, target) is not target:
                    raise _mismatch(f"both {path} and another layer would load {name}")
        return targets


def _location_in_cell(error: Exception) -> str:
    """Return the innermost line of a traceback in the Cell's own code, as text to append."""
    location = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if not f"{module}.".startswith(_LIBRARIES):
            location = f", at {frame.f_code.co_filename}:{line}"
    return location


def _needs_float_weights(reason: str) -> StartupError:
    return StartupError(
        f"The Cell cannot take quantized weights, since {reason}. Serve a float checkpoint without "
        "--quantization, or build the Cell from vllm_piton.mindspore.layers."
    )


def _mismatch(problem: str) -> StartupError:
    return StartupError(f"The checkpoint does not fit the Cell: {problem}.")


def _checked(method: str, x: Tensor, num_tokens: int, size: int | None = None) -> Tensor:
    """Return a Cell's result, contiguous, after checking that it is [num_tokens, size]."""
    if x.dim() != 2 or x.shape != (num_tokens, size or x.shape[1]):
        raise ValueError(
            f"The Cell's `{method}` must give [{num_tokens}, {size or 'hidden_size'}], not "
            f"{list(x.shape)}."
        )
    return x.contiguous()
