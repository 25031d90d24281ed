"""vLLM's default checkpoint loader, with Piton's formats and with errors that name their cause."""

from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import DefaultModelLoader

from vllm_piton.errors import StartupError
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.biases import place_biases
from vllm_piton.plugin.completeness import require_complete, require_used_whole
from vllm_piton.plugin.placement import Placement
from vllm_piton.plugin.recipe import Recipe
from vllm_piton.quant.files import Checkpoint, StoredModule, indexed_files
from vllm_piton.quant.format import Format, part_with_codes
from vllm_piton.quant.modelslim import WEIGHT_FILES, ModelSlim

# What models' own loading code raises on a tensor that it has no place for.
_MISFITS = AssertionError, AttributeError, KeyError, IndexError, RuntimeError, ValueError


class Loader(DefaultModelLoader):
    def __init__(
        self, recipe: Recipe, format: Format | None, placement: Placement, stage: Peers
    ) -> None:
        super().__init__(recipe.config.load_config)
        self._recipe = recipe
        self.enable_weights_track = True
        self._format, self._placement, self._stage = format, placement, stage
        self.checkpoint = Checkpoint([])
        self._folder = "the given weights"
        # The parameters that the model says it has loaded.
        self._listed: set[str] = set()
        # The tensor that the model's code is busy with.
        self._current: str | None = None
        self._all_given = False
        self._with_own_bias: list[StoredModule] = []

    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        parameters = list(model.named_parameters(remove_duplicate=False))
        try:
            super().load_weights(model, model_config)
        except _MISFITS as error:
            cause = f"{type(error).__name__} {error}".strip()[:300]
            # Some models collect all tensors before they place any.
            if self._all_given:
                problem = f"In {self._where}, a tensor does not fit the model ({cause})."
                raise StartupError(f"{problem} Download it again.") from error
            if (name := self._current) is None:
                raise
            shape = list(self._placement.sources[name].shape)
            raise self._fault(name, f"of shape {shape} does not fit the model ({cause})") from error
        self._placement.fill_adopted(model.parameters())
        if self._format:
            place_biases(model, self._format, self._with_own_bias, self._placement.sources)
        spared = self._recipe.may_lack(model, self._placement)
        parameters = [(name, each) for name, each in parameters if each not in spared]
        require_complete(parameters, self._placement, self._listed, self._where)
        require_used_whole(self._placement, self._stage, self._fault)

    def track_weights_loading(
        self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """vLLM's own check takes every linear layer and every expert for loaded."""
        self._listed = loaded_weights or set()

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Generator[tuple[str, Tensor], None, None]:
        given = self._recipe.tensors
        for name, tensor in (
            super().get_all_weights(model_config, model) if given is None else given
        ):
            if not self._recipe.wants(name):
                continue
            for offer in self._offers(name, tensor, model_config.dtype):
                self._current = offer[0]
                yield offer
            self._current = None
        self._all_given = True

    def _offers(self, name: str, tensor: Tensor, dtype: Any) -> Iterator[tuple[str, Tensor]]:
        """What the model gets to see of a stored tensor."""
        owner, _, part = name.rpartition(".")
        module, format = self.checkpoint.modules.get(owner), self._format
        if module and format and format.claims(module):
            yield from self._quantized(module, format, dtype)
        elif module and (codes := part_with_codes(module)):
            problem = "is quantized, but neither config.json nor a description file says how"
            raise module.fault(codes, problem)
        elif not (module and format and format.withholds(module, part)):
            yield name, self._placement.offer(name, tensor)
        elif part == "bias":
            self._with_own_bias.append(module)

    def _quantized(
        self, module: StoredModule, format: Format, dtype: Any
    ) -> Iterator[tuple[str, Tensor]]:
        """One blank stands for all of the module's tensors."""
        weight_name, bias_name = f"{module.name}.weight", f"{module.name}.bias"
        if weight_name in self._placement.sources:
            return
        blank = torch.empty(format.shape(module), dtype=dtype, device="cpu")
        yield weight_name, self._placement.offer(weight_name, blank, partial(format.decode, module))
        if not self._placement.sources[weight_name].transformed:
            self._with_own_bias.append(module)
        # Where the model rearranges a weight, only it knows where the bias goes.
        elif (bias := format.bias(module, len(blank))) is not None:
            yield bias_name, self._placement.offer(bias_name, bias)

    def _prepare_weights(self, *args: Any, **kwargs: Any) -> tuple[str, list[str], bool, str]:
        if is_modelslim := isinstance(self._format, ModelSlim):
            # Its folders have an index of their own, and often the float model's too.
            args = *args[:4], [f"{WEIGHT_FILES}.safetensors", "*.safetensors"]
        try:
            self._folder, files, are_safetensors, index = super()._prepare_weights(*args, **kwargs)
        except FileNotFoundError as error:
            raise StartupError(f"{error}. Finish the checkpoint's download.") from None
        for own_index in (
            Path(self._folder).glob(f"{WEIGHT_FILES}.index.json") if is_modelslim else ()
        ):
            files = list(map(str, indexed_files(own_index)))
        if are_safetensors:
            self.checkpoint = Checkpoint(map(Path, sorted(files)), unique=bool(self._format))
        elif self._format:
            raise StartupError(
                f"{files[0]} is quantized, but no safetensors file. Convert it to one."
            )
        return self._folder, files, are_safetensors, index

    @property
    def _where(self) -> str:
        files = {entry.file for entry in self.checkpoint.entries.values()}
        return str(files.pop()) if len(files) == 1 else self._folder

    def _fault(self, name: str, problem: str) -> StartupError:
        owner, _, part = name.rpartition(".")
        if module := self.checkpoint.modules.get(owner):
            return module.fault(
                part if part in module else part_with_codes(module) or part, problem
            )
        return StartupError(f"In {self._folder}, the tensor {name} {problem}. Download it again.")
