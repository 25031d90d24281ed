"""vLLM's default checkpoint loader, with Piton's formats and with errors that name their cause."""

from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.model_loader import DefaultModelLoader

from vllm_piton.errors import StartupError
from vllm_piton.plugin.biases import place_bias
from vllm_piton.plugin.completeness import require_complete
from vllm_piton.plugin.placement import Placement
from vllm_piton.quant.files import Checkpoint, StoredModule
from vllm_piton.quant.format import Format, holds_codes
from vllm_piton.quant.modelslim import ModelSlim


class Loader(DefaultModelLoader):
    def __init__(self, config: LoadConfig, format: Format | None, placement: Placement) -> None:
        super().__init__(config)
        self.enable_weights_track = True
        self._format, self._placement = format, placement
        self.checkpoint = Checkpoint([])
        self._folder = ""
        # The parameters that the model says it has loaded.
        self._listed: set[str] = set()
        # The tensor that the model's code is busy with.
        self._current: str | None = None
        self._with_own_bias: list[StoredModule] = []

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        parameters = list(model.named_parameters(remove_duplicate=False))
        try:
            super().load_weights(model, model_config)
        except (
            AssertionError,
            AttributeError,
            KeyError,
            IndexError,
            RuntimeError,
            ValueError,
        ) as error:
            if self._current is None:
                raise
            shape = list(self._placement.sources[self._current].shape)
            cause = f"{type(error).__name__} {error}".strip()[:300]
            raise self._fault(
                self._current, f"of shape {shape} does not fit the model ({cause})"
            ) from error
        owners = {
            parameter: (module, name)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
        }
        for module in self._with_own_bias:
            assert self._format
            source = self._placement.sources.get(f"{module.name}.weight")
            if (
                source
                and (source.copied or source.transformed)
                and (bias := self._format.bias(module, source.shape[0])) is not None
            ):
                place_bias(owners, module, source, bias)
        require_complete(parameters, self._placement, self._listed, self._where, self._fault)

    def track_weights_loading(
        self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """vLLM's own check takes every linear layer and every expert for loaded."""
        self._listed = loaded_weights or set()

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Generator[tuple[str, Tensor], None, None]:
        for name, tensor in super().get_all_weights(model_config, model):
            for offer in self._offers(name, tensor, model_config.dtype):
                self._current = offer[0]
                yield offer
            self._current = None

    def _offers(self, name: str, tensor: Tensor, dtype: Any) -> Iterator[tuple[str, Tensor]]:
        """What the model gets to see of a stored tensor."""
        owner, _, part = name.rpartition(".")
        module, format, offer = (
            self.checkpoint.modules.get(owner),
            self._format,
            self._placement.offer,
        )
        if module and format and format.claims(module):
            if (name := f"{owner}.weight") in self._placement.sources:
                return
            blank = torch.empty(format.shape(module), dtype=dtype, device="cpu")
            yield name, offer(name, blank, partial(format.decode, module))
            if not self._placement.sources[name].transformed:
                self._with_own_bias.append(module)
            elif (bias := format.bias(module, len(blank))) is not None:
                yield f"{owner}.bias", offer(f"{owner}.bias", bias)
        elif module and (holds_codes(module) or "qweight" in module or "weight_packed" in module):
            raise module.fault(
                next(each for each in ("weight", "qweight", "weight_packed") if each in module),
                "is quantized, but neither config.json nor a description file says how",
            )
        elif not (module and format and format.withholds(module, part)):
            yield name, offer(name, tensor)
        elif part == "bias":
            self._with_own_bias.append(module)

    def _prepare_weights(self, *args: Any, **kwargs: Any) -> tuple[str, list[str], bool, str]:
        if isinstance(self._format, ModelSlim):
            # Its folders have an index of their own, and often the float model's too.
            args = *args[:4], ["quant_model_weight*.safetensors", "*.safetensors"]
        try:
            self._folder, files, are_safetensors, _ = found = super()._prepare_weights(
                *args, **kwargs
            )
        except FileNotFoundError as error:
            raise StartupError(f"{error}. Finish the checkpoint's download.") from None
        if are_safetensors:
            self.checkpoint = Checkpoint(map(Path, sorted(files)))
        elif self._format:
            raise StartupError(
                f"{files[0]} is quantized, but no safetensors file. Convert it to one."
            )
        return found

    @property
    def _where(self) -> str:
        files = {entry.file for entry in self.checkpoint.entries.values()}
        return str(files.pop()) if len(files) == 1 else self._folder

    def _fault(self, name: str, problem: str) -> StartupError:
        owner, _, part = name.rpartition(".")
        if module := self.checkpoint.modules.get(owner):
            stored = (each for each in (part, "qweight", "weight_packed") if each in module)
            return module.fault(next(stored, part), problem)
        return StartupError(f"In {self._folder}, the tensor {name} {problem}. Download it again.")
