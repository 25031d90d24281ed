"""vLLM's default model loader, extended with Piton's quantized formats and with precise errors.

vLLM finds, downloads and orders the files. Their tensors go to `model.load_weights` through a
`CopyTracker`.
"""

import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from vllm import envs
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import download_safetensors_index_file_from_hf

from vllm_piton.devices.host import Host
from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat.saved_layouts import orient_experts, with_vllm_names
from vllm_piton.plugin.config.weight_files import (
    TORCH_INDEX,
    iter_torch_weights,
    modelslim_index,
    without_variants,
)
from vllm_piton.plugin.gguf.names import gguf_file_of
from vllm_piton.plugin.loader.copy_on_write import borrow
from vllm_piton.plugin.loader.copy_tracker import CopyTracker, SourceTensor
from vllm_piton.plugin.loader.load_hooks import LoadHooks
from vllm_piton.plugin.loader.out_of_memory import is_out_of_memory
from vllm_piton.plugin.loader.quant_biases import load_biases
from vllm_piton.plugin.loader.validate import LoadReport
from vllm_piton.quant.checkpoint import (
    MISMATCH,
    Checkpoint,
    StoredModule,
    files_in_index,
    read_index,
    split_name,
)
from vllm_piton.quant.file_versions import FileVersions
from vllm_piton.quant.format import CheckpointFormat, qweight_part
from vllm_piton.quant.modelslim import WEIGHT_FILE_PATTERN, ModelSlim
from vllm_piton.quant.safetensors_reader import SafetensorsReader, TensorInfo
from vllm_piton.quant.sizes import packed_bytes

# What a model's `load_weights` raises for a tensor that matches none of its parameters.
_MISMATCH_ERRORS = AssertionError, AttributeError, KeyError, IndexError, RuntimeError, ValueError


class CheckpointLoader(DefaultModelLoader):
    """Runs `model.load_weights` once, on a checkpoint's files or on `LoadHooks.tensors`."""

    def __init__(
        self,
        hooks: LoadHooks,
        format: CheckpointFormat | None,
        tracker: CopyTracker,
        require_memory_for_floats: Callable[[], None],
    ) -> None:
        """`require_memory_for_floats` is called before tensors whose copies cannot be deferred."""
        super().__init__(hooks.config.load_config)
        self.enable_weights_track = True
        self._hooks, self._format, self._tracker = hooks, format, tracker
        self._require_memory_for_floats = require_memory_for_floats
        # The library maps a file twice, once writable. That counts against any limit on the address
        # space, and Linux refuses a writable mapping that is larger than the memory.
        host = Host()
        self._reader = SafetensorsReader(0 if host.address_space() else host.memory().available)
        self._files = FileVersions()
        # The checkpoint being read, which has safetensors or else .bin files. Models may have more.
        self._checkpoint = Checkpoint([], reader=self._reader)
        self._torch_weights: Iterator[tuple[str, Tensor]] | None = None
        self._folder = "weights_iterator"
        # The safetensors tensors of all the checkpoints, under the names that the model sees.
        self._stored: dict[str, TensorInfo] = {}
        # For each tensor that the model was offered, the stored tensors behind it.
        self._stored_names: dict[str, list[str]] = {}
        self._reported_as_loaded: set[str] = set()
        # The tensor that the model's code is working on.
        self._current_name: str | None = None
        self._is_exhausted = False
        # Whether the model takes stacks of experts as [num_experts, K, N].
        self._transposes_stacks = False
        self._modules_with_hidden_bias: list[StoredModule] = []

    def read_into(self, model: nn.Module) -> tuple[Checkpoint, FileVersions, LoadReport]:
        """Load `model` under the tracker. Return the checkpoint, its files and what to validate.

        The checkpoint's reader stays open for the deferred copies, and the caller must close it.
        """
        parameters = list(model.named_parameters(remove_duplicate=False))
        self._orient_experts = partial(orient_experts, model)
        # A model may refuse a quantized weight that it could only hold in float.
        self._check_quantized_weight = getattr(model, "check_quantized_weight", lambda name: None)
        with self._explaining_mismatches():
            self.load_weights(model, self._hooks.model_config)
        self._tracker.materialize_retained()
        sources = self._tracker.sources
        if self._format:
            load_biases(model, self._format, self._modules_with_hidden_bias, sources)
        used = (name for name, x in sources.items() if x.num_copied or x.is_transformed)
        used_stored = [stored for name in used for stored in self._stored_names.get(name, ())]
        report = LoadReport(
            parameters, self._reported_as_loaded, used_stored, self._location, self._tensor_error
        )
        return self._checkpoint, self._files, report

    def track_weights_loading(
        self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """Record what the model says it loaded. vLLM's check passes every linear and MoE layer."""
        self._reported_as_loaded = loaded_weights or set()

    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Generator[tuple[str, Tensor], None, None]:
        """Yield the tensors for `model.load_weights`, noting which one an error would be about."""
        weights: Iterable[tuple[str, Tensor]]
        if (tensors := self._hooks.tensors) is None:
            weights = super().get_all_weights(model_config, model)
        else:
            # An iterator may free or reuse a tensor as soon as it is asked for the next.
            weights = self._offer_in_memory(tensors, outlive_load=isinstance(tensors, Collection))
        model_type = model_config.hf_text_config.model_type
        yield from with_vllm_names(self._noting_names(weights), model_type)

    def _noting_names(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for weight in weights:
            self._current_name = weight[0]
            yield weight
            self._current_name = None
        self._is_exhausted = True

    def _get_weights_iterator(
        self, source: DefaultModelLoader.Source
    ) -> Generator[tuple[str, Tensor], None, None]:
        """Yield one checkpoint's tensors. vLLM's iterator only filters, orders and prefetches."""
        if gguf_file := gguf_file_of(source.model_or_path):
            self._open_gguf(gguf_file)
        else:
            # With `is_unused_weight`, vLLM would map every file here to find those to skip.
            vllm_weights = super()._get_weights_iterator(replace(source, is_unused_weight=None))
        prefix, is_unused = source.prefix, source.is_unused_weight or (lambda _: False)
        if self._torch_weights:
            yield from self._offer_in_memory((prefix + name, x) for name, x in self._torch_weights)
            return
        stored = {prefix + name: info for name, info in self._checkpoint.tensors.items()}
        self._stored |= stored
        self._transposes_stacks = self._orient_experts(stored)
        if hashes := self._hooks.hashes:
            hashed = {name: x for name, x in stored.items() if self._hooks.hashes_tensor(name, x)}
            hashes.cover(self._checkpoint.reader, hashed)
        if gguf_file:
            names = list(stored)
        elif self._reader.can_map(info.file for info in stored.values()):
            # It makes a view of each tensor, which the tracker need not see and would slow.
            with _disable_current_modes():
                names = list(dict.fromkeys(name for name, _ in vllm_weights))
        else:
            # vLLM's iterator always maps the files.
            names = sorted(stored, key=lambda name: (stored[name].file, name))
        for name in names:
            if self._hooks.wants_tensor(name) and not is_unused(name.removeprefix(prefix)):
                yield from self._offer_stored(name)

    def _open_gguf(self, file: Path) -> None:
        from vllm_piton.quant.gguf.reader import GgufReader

        self.counter_before_loading_weights = time.perf_counter()
        reader = GgufReader()
        self._checkpoint, self._folder = Checkpoint([file], reader=reader), str(file)
        self._files.add(reader.files)

    def _offer_in_memory(
        self, tensors: Iterable[tuple[str, Tensor]], outlive_load: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        """Offer tensors from outside safetensors files. Copies are deferred if they stay valid."""
        if not outlive_load:
            self._require_memory_for_floats()
        for name, tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"The weight {name!r} is a {type(tensor).__name__}. vLLM passes no tensors to "
                    "an engine in another process: give weights_path, or set "
                    "VLLM_ENABLE_V1_MULTIPROCESSING=0."
                )
            if self._hooks.wants_tensor(name):
                reread = partial(borrow, tensor) if outlive_load else None
                offered = self._tracker.offer(name, tensor, reread)
                if self._hooks.hashes:
                    self._hooks.hashes.hash_in_turn(name, offered)
                yield name, offered

    def _offer_stored(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """Yield what the model sees of a safetensors tensor: itself, a placeholder, or nothing."""
        module_name, part = split_name(name)
        module, format = self._checkpoint.modules.get(module_name), self._format
        if module and format and format.is_quantized(module):
            format.check(module)
            offer = self._offer_quantized if module.stack_size is None else self._offer_stack
            yield from offer(module, format)
        elif module and (qweight := qweight_part(module)):
            problem = "is quantized, but neither config.json nor a description file says how"
            raise module.error(qweight, problem)
        elif not (module and format and format.hides_tensor(module, part)):
            read = partial(self._checkpoint.reader.view, self._stored[name])
            self._stored_names[name] = [name]
            reading, stored_at = partial(self._reading, [name]), self._place_of([name])
            yield name, self._tracker.offer(name, read(), read, reading, stored_at)
        elif part == "bias":
            self._modules_with_hidden_bias.append(module)

    def _offer_quantized(
        self, module: StoredModule, format: CheckpointFormat
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield one float placeholder for all the tensors of a quantized module."""
        weight_name, bias_name = f"{module.name}.weight", f"{module.name}.bias"
        if weight_name in self._tracker.sources:
            return
        self._check_quantized_weight(weight_name)
        names = self._stored_names[weight_name] = [f"{module.name}.{x}" for x in module.parts]
        source = SourceTensor(
            weight_name,
            torch.Size(format.shape(module)),
            self._hooks.model_config.dtype,  # type: ignore[arg-type]
            partial(self._reading, names),
            lambda _, *part: format.decode_part(module, *part),
            packed_bytes(format, module),
            stored_at=self._place_of(names),
        )
        yield weight_name, self._tracker.offer_placeholder(source)
        if not (source.is_transformed or source.is_rearranged):
            self._modules_with_hidden_bias.append(module)
        # If the model rearranges a weight, only the model knows where the bias goes.
        elif (bias := format.bias(module, source.shape[0])) is not None:
            yield bias_name, self._tracker.offer(bias_name, bias)

    def _offer_stack(
        self, module: StoredModule, format: CheckpointFormat
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield one float placeholder for a quantized stack of experts, as a float file has it."""
        if module.name in self._tracker.sources:
            return
        self._check_quantized_weight(module.name)
        expert = partial(module.expert, is_transposed=self._transposes_stacks)
        names = self._stored_names[module.name] = [info.name for info in module.parts.values()]
        source = SourceTensor(
            module.name,
            torch.Size((module.stack_size or 0, *format.shape(expert(0)))),
            self._hooks.model_config.dtype,  # type: ignore[arg-type]
            partial(self._reading, names),
            lambda index, *part: format.decode_part(expert(index), *part),
            packed_bytes(format, module),
            stored_at=self._place_of(names) + ", transposed" * self._transposes_stacks,
        )
        placeholder = self._tracker.offer_placeholder(source)
        yield module.name, placeholder.mT if self._transposes_stacks else placeholder

    def _place_of(self, names: Sequence[str]) -> str:
        """Say which files have the named tensors, in the same words for any folder."""
        return ", ".join(f"{name} in {self._stored[name].file.name}" for name in names)

    @contextmanager
    def _reading(self, names: Sequence[str]) -> Iterator[None]:
        """Hash the named tensors while the body reads them, if needed, and then release them."""
        hashes = self._hooks.hashes
        with hashes.while_reading(names) if hashes else nullcontext():
            yield
        for name in names:
            self._checkpoint.reader.release(self._stored[name])

    def _prepare_weights(self, *args: Any, **kwargs: Any) -> tuple[str, list[str], bool, str]:
        """Let vLLM find or download a checkpoint's files, and then read its index and headers."""
        if is_modelslim := isinstance(self._format, ModelSlim):
            args = *args[:4], [f"{WEIGHT_FILE_PATTERN}.safetensors", "*.safetensors"]
        try:
            self._folder, paths, is_safetensors, index_name = super()._prepare_weights(
                *args, **kwargs
            )
        except FileNotFoundError as error:
            raise StartupError(f"{error}. Finish the checkpoint's download.") from None
        folder, files = Path(self._folder), without_variants(list(map(Path, paths)))
        if self._format and not is_safetensors:
            raise StartupError(
                f"{files[0]} is quantized, but is not a safetensors file. Convert it to one."
            )
        if is_safetensors:
            modelslim_index_file = modelslim_index(folder) if is_modelslim else None
            index = read_index(modelslim_index_file or folder / index_name)
            files = files_in_index(index) if modelslim_index_file else files
            self._checkpoint, self._torch_weights = Checkpoint(files, index, self._reader), None
        else:
            index = self._read_torch_index(folder, *args[:3]) if len(files) > 1 else {}
            # A model with `allow_patterns_overrides` may have files that are not in the index.
            files = files_in_index(index) if index and not args[4] else files
            self._checkpoint = Checkpoint([], reader=self._reader)
            self._torch_weights = iter_torch_weights(files, index)
        self._files.add(files)
        return self._folder, list(map(str, files)), is_safetensors, index_name

    def _read_torch_index(
        self, folder: Path, model: str, subfolder: str | None, revision: str | None
    ) -> dict[str, Path]:
        """Read the index of .bin files, which vLLM neither downloads nor follows."""
        if not (
            (folder / TORCH_INDEX).exists() or Path(model).is_dir() or envs.VLLM_USE_MODELSCOPE
        ):
            location = self.load_config.download_dir, subfolder, revision
            download_safetensors_index_file_from_hf(model, TORCH_INDEX, *location)
        return read_index(folder / TORCH_INDEX)

    @contextmanager
    def _explaining_mismatches(self) -> Iterator[None]:
        """Turn an error from the model's `load_weights` into one that names the file and tensor."""
        try:
            yield
        except _MISMATCH_ERRORS as error:
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__} {error}".strip()[:300]
            # Some models collect all tensors before they load any.
            if self._is_exhausted:
                problem = f"In {self._location}, a tensor does not fit the model ({cause})."
                raise StartupError(f"{problem} {MISMATCH}") from error
            if (name := self._current_name) is None:
                raise
            shape = list(self._tracker.sources[name].shape)
            problem = f"of shape {shape} is not one that Piton reads for this model ({cause})"
            raise self._tensor_error(name, problem) from error

    @property
    def _location(self) -> str:
        files = {info.file for info in self._checkpoint.tensors.values()}
        return str(files.pop()) if len(files) == 1 else self._folder

    def _tensor_error(self, name: str, problem: str) -> StartupError:
        module_name, part = split_name(name)
        if module := self._checkpoint.modules.get(module_name):
            return module.error(part if part in module else qweight_part(module) or part, problem)
        return StartupError(f"In {self._folder}, the tensor {name} {problem}. {MISMATCH}")
