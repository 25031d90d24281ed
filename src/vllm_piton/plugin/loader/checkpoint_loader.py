"""vLLM's default checkpoint loader, with Piton's formats and with errors that name their cause."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import download_safetensors_index_file_from_hf

from vllm_piton.devices.host import Host
from vllm_piton.errors import StartupError
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.config.weight_files import (
    TORCH_INDEX,
    iter_torch_weights,
    modelslim_index,
    without_variants,
)
from vllm_piton.plugin.loader.copy_on_write import borrow
from vllm_piton.plugin.loader.copy_tracker import CopyTracker, SourceTensor
from vllm_piton.plugin.loader.load_hooks import LoadHooks
from vllm_piton.plugin.loader.mapped_files import MappedFiles
from vllm_piton.plugin.loader.out_of_memory import is_out_of_memory
from vllm_piton.plugin.loader.quant_biases import place_biases
from vllm_piton.plugin.loader.validate import require_complete, require_used_whole
from vllm_piton.quant.checkpoint import (
    Checkpoint,
    StoredModule,
    TensorInfo,
    files_in_index,
    read_index,
)
from vllm_piton.quant.format import CheckpointFormat, qweight_part
from vllm_piton.quant.modelslim import WEIGHT_FILE_PATTERN, ModelSlim
from vllm_piton.quant.sizes import packed_bytes

# What models' own loading code raises on a tensor that it has no place for.
_MISFITS = AssertionError, AttributeError, KeyError, IndexError, RuntimeError, ValueError


class _StoredTensors:
    """The tensors of safetensors files, each read from the file that its index names."""

    def __init__(self, recipe: LoadHooks) -> None:
        self._recipe, self._hashes = recipe, recipe.hashes
        self.files = MappedFiles()
        self.entries: dict[str, TensorInfo] = {}

    def add(self, checkpoint: Checkpoint, prefix: str) -> None:
        added = {prefix + name: entry for name, entry in checkpoint.tensors.items()}
        self.entries |= added
        if self._hashes:
            hashed = {name: x for name, x in added.items() if self._recipe.hashes_tensor(name, x)}
            self._hashes.add_files(self.files, hashed)

    @contextmanager
    def reading(self, names: Sequence[str]) -> Iterator[None]:
        """Hash these tensors, if that is wanted, while the body reads them. Then release them."""
        with self._hashes.while_reading(names) if self._hashes else nullcontext():
            yield
        for name in names:
            self.files.release(self.entries[name])


class Loader(DefaultModelLoader):
    def __init__(
        self,
        recipe: LoadHooks,
        format: CheckpointFormat | None,
        placement: CopyTracker,
        stage: Peers,
        require_room_for_floats: Callable[[], None],
    ) -> None:
        """`require_room_for_floats` is called before tensors that are copied as they come."""
        super().__init__(recipe.config.load_config)
        self._recipe = recipe
        self.enable_weights_track = True
        self._format, self._placement, self._stage = format, placement, stage
        self._require_room_for_floats = require_room_for_floats
        self.checkpoint = Checkpoint([])
        self._stored = _StoredTensors(recipe)
        # For each offered tensor, the stored ones that it stands for.
        self._parts: dict[str, list[str]] = {}
        # Of the checkpoint that is being read, if it is not in safetensors files.
        self._torch_tensors: Iterator[tuple[str, Tensor]] | None = None
        self._folder = "weights_iterator"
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
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__} {error}".strip()[:300]
            # Some models collect all tensors before they place any.
            if self._all_given:
                problem = f"In {self._where}, a tensor does not fit the model ({cause})."
                raise StartupError(f"{problem} Download it again.") from error
            if (name := self._current) is None:
                raise
            shape = list(self._placement.sources[name].shape)
            raise self._fault(name, f"of shape {shape} does not fit the model ({cause})") from error
        self._placement.keep_adopted()
        if self._format:
            place_biases(model, self._format, self._with_own_bias, self._placement.sources)
        spared = self._recipe.optional_parameters(model, self._placement)
        parameters = [(name, each) for name, each in parameters if each not in spared]
        require_complete(parameters, self._placement, self._listed, self._where)
        require_used_whole(self._placement, self._stage, self._fault)
        if hashes := self._recipe.hashes:
            loaded = (
                name for name, x in self._placement.sources.items() if x.copied or x.transformed
            )
            hashes.assign(part for name in loaded for part in self._parts.get(name, ()))

    def close(self) -> None:
        """Unmap the files, once the matrices are packed."""
        self._stored.files.close()

    def track_weights_loading(
        self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """vLLM's own check takes every linear layer and every expert for loaded."""
        self._listed = loaded_weights or set()

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Generator[tuple[str, Tensor], None, None]:
        offers: Iterable[tuple[str, Tensor]]
        if (given := self._recipe.tensors) is None:
            offers = super().get_all_weights(model_config, model)
        else:
            # An iterator may free or reuse a tensor as soon as it is asked for the next.
            offers = self._streamed(given, lasting=isinstance(given, Collection))
        for offer in offers:
            self._current = offer[0]
            yield offer
            self._current = None
        self._all_given = True

    def _get_weights_iterator(
        self, source: DefaultModelLoader.Source
    ) -> Generator[tuple[str, Tensor], None, None]:
        """vLLM's iterator finds, filters, orders and prefetches. Piton maps the files itself."""
        # To skip the files that the model does not use, vLLM would map them all here.
        ordered = super()._get_weights_iterator(replace(source, is_unused_weight=None))
        prefix, is_unused = source.prefix, source.is_unused_weight or (lambda _: False)
        if self._torch_tensors:
            yield from self._streamed((prefix + name, x) for name, x in self._torch_tensors)
            return
        self._stored.add(self.checkpoint, prefix)
        entries, host = self.checkpoint.tensors, Host()
        largest_file = max((entry.end for entry in entries.values()), default=0)
        # vLLM's maps each file twice, and Linux refuses its mapping of one larger than the memory.
        if host.address_space() or largest_file > host.memory().available:
            names = [prefix + x for x in sorted(entries, key=lambda x: (entries[x].file, x))]
        else:
            names = list(dict.fromkeys(name for name, _ in ordered))
        for name in names:
            if self._recipe.wants_tensor(name) and not is_unused(name.removeprefix(prefix)):
                yield from self._offers(name)

    def _streamed(
        self, tensors: Iterable[tuple[str, Tensor]], lasting: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        """Offer tensors that are in no safetensors file. `lasting` ones outlive the load."""
        if not lasting:
            self._require_room_for_floats()
        for name, tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"The weight {name!r} is a {type(tensor).__name__}. vLLM passes no tensors to "
                    "an engine in another process: give weights_path, or set "
                    "VLLM_ENABLE_V1_MULTIPROCESSING=0."
                )
            if self._recipe.wants_tensor(name):
                offered = self._placement.offer(
                    name, tensor, partial(borrow, tensor) if lasting else None
                )
                if self._recipe.hashes:
                    self._recipe.hashes.add_streamed(name, offered)
                yield name, offered

    def _offers(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """What the model gets to see of a stored tensor."""
        owner, _, part = name.rpartition(".")
        module, format = self.checkpoint.modules.get(owner), self._format
        if module and format and format.is_quantized(module):
            yield from self._quantized(module, format)
        elif module and (codes := qweight_part(module)):
            problem = "is quantized, but neither config.json nor a description file says how"
            raise module.error(codes, problem)
        elif not (module and format and format.hides_tensor(module, part)):
            read = partial(self._stored.files.tensor, self._stored.entries[name])
            self._parts[name] = [name]
            reading = partial(self._stored.reading, [name])
            yield name, self._placement.offer(name, read(), read, reading)
        elif part == "bias":
            self._with_own_bias.append(module)

    def _quantized(
        self, module: StoredModule, format: CheckpointFormat
    ) -> Iterator[tuple[str, Tensor]]:
        """One blank stands for all of the module's tensors."""
        weight_name, bias_name = f"{module.name}.weight", f"{module.name}.bias"
        if weight_name in self._placement.sources:
            return
        parts = self._parts[weight_name] = [f"{module.name}.{part}" for part in module.parts]
        source = SourceTensor(
            weight_name,
            torch.Size(format.shape(module)),
            self._recipe.model_config.dtype,  # type: ignore[arg-type]
            partial(self._stored.reading, parts),
            partial(format.decode, module),
            packed_bytes(format, module),
        )
        yield weight_name, self._placement.offer_blank(source)
        if not source.transformed:
            self._with_own_bias.append(module)
        # Where the model rearranges a weight, only it knows where the bias goes.
        elif (bias := format.bias(module, source.shape[0])) is not None:
            yield bias_name, self._placement.offer(bias_name, bias)

    def _prepare_weights(self, *args: Any, **kwargs: Any) -> tuple[str, list[str], bool, str]:
        if is_modelslim := isinstance(self._format, ModelSlim):
            args = *args[:4], [f"{WEIGHT_FILE_PATTERN}.safetensors", "*.safetensors"]
        try:
            self._folder, found, are_safetensors, name = super()._prepare_weights(*args, **kwargs)
        except FileNotFoundError as error:
            raise StartupError(f"{error}. Finish the checkpoint's download.") from None
        folder, files = Path(self._folder), without_variants(list(map(Path, found)))
        if self._format and not are_safetensors:
            raise StartupError(
                f"{files[0]} is quantized, but no safetensors file. Convert it to one."
            )
        if are_safetensors:
            own_index = modelslim_index(folder) if is_modelslim else None
            index = read_index(own_index or folder / name)
            files = files_in_index(index) if own_index else files
            self._stored.files.add(files)
            self.checkpoint, self._torch_tensors = Checkpoint(files, index), None
        else:
            index = self._torch_index(folder, *args[:3]) if len(files) > 1 else {}
            # A model that names its own files may have some that the index is not about.
            files = files_in_index(index) if index and not args[4] else files
            self.checkpoint, self._torch_tensors = Checkpoint([]), iter_torch_weights(files, index)
        self._recipe.files.add(files)
        return self._folder, list(map(str, files)), are_safetensors, name

    def _torch_index(
        self, folder: Path, model: str, subfolder: str | None, revision: str | None
    ) -> dict[str, Path]:
        """Read the index of .bin files, which vLLM neither downloads nor follows."""
        if not (
            (folder / TORCH_INDEX).exists() or Path(model).is_dir() or envs.VLLM_USE_MODELSCOPE
        ):
            where = self.load_config.download_dir, subfolder, revision
            download_safetensors_index_file_from_hf(model, TORCH_INDEX, *where)
        return read_index(folder / TORCH_INDEX)

    @property
    def _where(self) -> str:
        files = {entry.file for entry in self.checkpoint.tensors.values()}
        return str(files.pop()) if len(files) == 1 else self._folder

    def _fault(self, name: str, problem: str) -> StartupError:
        owner, _, part = name.rpartition(".")
        if module := self.checkpoint.modules.get(owner):
            return module.error(part if part in module else qweight_part(module) or part, problem)
        return StartupError(f"In {self._folder}, the tensor {name} {problem}. Download it again.")
