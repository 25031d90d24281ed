"""vLLM's default checkpoint loader, with a smaller peak and a stricter check."""

import ctypes
import mmap
from collections.abc import Generator
from pathlib import Path

from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader, get_model_loader

from vllm_piton.errors import StartupError


def loader_for(config: LoadConfig) -> BaseModelLoader:
    loader = get_model_loader(config)
    return _Loader(config) if type(loader) is DefaultModelLoader else loader


def _mapped_checkpoints() -> list[range]:
    lines = Path("/proc/self/maps").read_text().splitlines()
    # A private, writable mapping of a file: how safetensors and torch open a checkpoint.
    spans = (line.split()[0].split("-") for line in lines if " rw-p " in line and " /" in line)
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def _forget_pages(tensor: Tensor) -> None:
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


class _Loader(DefaultModelLoader):
    def get_all_weights(
        self, model_config: ModelConfig, model: nn.Module
    ) -> Generator[tuple[str, Tensor], None, None]:
        """Hands out copies, so that the pages of a mapped file need not stay in the process."""
        storage, is_mapped = None, False
        for name, tensor in super().get_all_weights(model_config, model):
            if tensor.untyped_storage() is not storage:
                storage = tensor.untyped_storage()
                is_mapped = any(storage.data_ptr() in span for span in _mapped_checkpoints())
            if is_mapped and tensor.is_contiguous():
                mapped, tensor = tensor, tensor.clone()
                _forget_pages(mapped)
            yield name, tensor

    def track_weights_loading(
        self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        # vLLM's own check takes the weights of every linear layer for loaded.
        for name, module in model.named_modules():
            if isinstance(module, LinearBase) and not any(
                each.startswith(f"{name}.") and not each.endswith(".bias")
                for each in loaded_weights or ()
            ):
                raise StartupError(
                    f"The checkpoint has no weight for {name}. Download it again, or check that "
                    "its config.json belongs to it."
                )
        super().track_weights_loading(model, loaded_weights, quantized)
