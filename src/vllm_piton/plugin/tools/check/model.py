"""Builds a model without memory, to find its layers and try its checkpoint's tensor names."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_piton.devices.interface.profile import DeviceProfile
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import KVBlockShape
from vllm_piton.plugin.attention.kv_cache import kv_cache_layers
from vllm_piton.plugin.attention.kv_layer import DSALayerSpec, SSMLayerSpec
from vllm_piton.plugin.compat.model_fixes import fix_model_layers
from vllm_piton.plugin.compat.saved_layouts import with_vllm_names
from vllm_piton.plugin.config.parallel import layout_of
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.engine.distributed_init import init_vllm_groups
from vllm_piton.plugin.loader.load_model import refuse_unsupported_layers
from vllm_piton.quant.checkpoint import MISMATCH

# They register Piton's layers.
_LAYER_MODULES = "attention.ssm", "layers.vision"


@contextmanager
def blank_model(config: VllmConfig) -> Iterator[nn.Module]:
    """Build the whole model for one rank, on the meta device. Its layers register in `config`."""
    for name in _LAYER_MODULES:
        import_module(f"vllm_piton.plugin.{name}")
    alone = copy(config)
    alone.parallel_config = ParallelConfig(all2all_backend=config.parallel_config.all2all_backend)
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(alone):
        init_vllm_groups(alone, 0, 0, f"file://{folder}/store")
        try:
            with set_default_torch_dtype(dtype_of(config)), torch.device("meta"), _MetaBuild():
                model = initialize_model(alone)
            refuse_unsupported_layers(alone)
            fix_model_layers(model, config.model_config)
            yield model
        finally:
            # vLLM would hand these RoPE tables, which have no values, to a later model.
            _ROPE_DICT.clear()
            destroy_model_parallel()
            destroy_distributed_environment()


class _MetaBuild(TorchFunctionMode):
    """Lets models build on the meta device that move modules, or compute sizes with tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and args and isinstance(args[0], int | float):
            kwargs = {"device": "cpu"} | (kwargs or {})
        if func is Tensor.to and args[0].is_meta:
            dtypes = (x for x in (*args, *(kwargs or {}).values()) if isinstance(x, torch.dtype))
            return func(args[0], next(dtypes, args[0].dtype))
        return func(*args, **kwargs or {})


class _WithoutCopies(TorchDispatchMode):
    """Skips copies from the meta device. Some models put their parameters on the CPU anyway."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and args[1].is_meta:
            torch.broadcast_to(args[1], args[0].shape)
            return args[0]
        return func(*args, **kwargs or {})


def try_weights(model: Any, model_type: str, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Raise `StartupError` if the model has no place for one of `weights`, on the meta device."""
    current = ""

    def offered() -> Iterator[tuple[str, Tensor]]:
        nonlocal current
        for name, tensor in weights:
            current = f"{name} of shape {list(tensor.shape)}"
            yield name, tensor

    try:
        with torch.no_grad(), _WithoutCopies():
            model.load_weights(with_vllm_names(offered(), model_type))
    except (
        AssertionError,
        AttributeError,
        KeyError,
        IndexError,
        RuntimeError,
        ValueError,
    ) as error:
        # Code that needs a tensor's values proves nothing against the checkpoint.
        if "meta" not in str(error).lower():
            cause = f"{type(error).__name__} {error}"[:200]
            raise StartupError(
                f"Piton does not read the tensor {current} for this model ({cause}). {MISMATCH}"
            ) from error


def kv_cache_bytes_of_request(config: VllmConfig, profile: DeviceProfile) -> int:
    """Return one rank's KV cache for a full-length request, given the layers of `blank_model`."""
    layout, total = layout_of(config), 0
    for layer in kv_cache_layers(config).values():
        spec, length = layer.impl.spec, config.model_config.max_model_len
        if isinstance(spec, SSMLayerSpec):
            total += profile.page_size_bytes(spec.shape) // layout.tp_size
            continue
        if layer.kv_sharing_target_layer_name:
            continue
        vllm_spec = layer.get_kv_cache_config(config).spec
        shape: KVBlockShape = spec.block_shape(vllm_spec, dtype_of(config))
        is_dsa = isinstance(spec, DSALayerSpec) or getattr(layer.impl, "is_sparse", False)
        shape = replace(shape, num_heads=max(shape.num_heads // layout.tp_size, 1), is_dsa=is_dsa)
        length = min(length, spec.sliding_window or getattr(layer, "attention_chunk_size", length))
        if spec.is_cross:
            length = config.scheduler_config.max_num_encoder_input_tokens
        total += (
            -(-length // vllm_spec.block_size) * profile.page_size_bytes(shape) // layout.dcp_size
        )
    return total // layout.pp_size
