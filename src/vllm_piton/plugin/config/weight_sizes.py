"""Lower bounds on the memory that a model's weights take, from its safetensors headers.

Only tensors that are certain to be loaded count, so the bounds never refuse a model that fits.
"""

import math
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_piton.errors import StartupError
from vllm_piton.plugin.config.quantization import online_quant_bits, quant_format_of
from vllm_piton.plugin.config.weight_files import (
    SAFETENSORS_INDEX,
    modelslim_index,
    without_variants,
)
from vllm_piton.plugin.gguf.names import gguf_file_of, refuse_gguf_repository
from vllm_piton.quant.checkpoint import (
    Checkpoint,
    files_in_index,
    group_by_module,
    read_index,
)
from vllm_piton.quant.safetensors_reader import TensorInfo, tensors_from_metadata
from vllm_piton.quant.sizes import packed_bytes

_WEIGHT_PATTERNS = ("*.safetensors", "*.bin", "*.pt")
# A numbered list of modules, such as model.layers or visual.blocks, and the number.
_LAYER_STACK = re.compile(r"(.*?)\.(\d+)\.")
# MTP layers, and the image-generation weights of some multimodal models.
_NEVER_LOADED = re.compile(r"(^|\.)mtp[._]|_moe_gen\.")
_VISION_TOWER = re.compile(r"(^|\.)(visual|vision_tower|vision_model)\.")
_EMBEDDING_OR_LM_HEAD = re.compile(
    r"((.*\.)?language_model\.)?(model\.)?(embed_tokens|lm_head)\.\w+"
)


class WeightSizes(NamedTuple):
    """Sizes in bytes, summed over all ranks. A size is 0 if the headers cannot tell it."""

    # As the device holds the weights.
    packed: int = 0
    # As if unquantized, which is the address space that building the model takes.
    in_float: int = 0
    largest_file: int = 0


def min_weight_sizes(config: VllmConfig, dtype: torch.dtype) -> WeightSizes:
    """Return lower bounds on the size of the weights, for a model that computes in `dtype`."""
    model = config.model_config
    if config.load_config.load_format not in ("auto", "hf", "safetensors") or model.model_weights:
        return WeightSizes()
    stored = stored_tensors(model)
    quant_format, float_bits = quant_format_of(model), 8 * dtype.itemsize
    packed = elements = 0
    for module in group_by_module(loaded_tensors(model, stored, if_unsure=False)).values():
        if quant_format and quant_format.is_quantized(module):
            packed += packed_bytes(quant_format, module)
            elements += quant_format.qweight_bytes(module)
        else:
            count = sum(math.prod(info.shape) for info in module.parts.values())
            packed += count * (online_quant_bits(model) or float_bits) // 8
            elements += count
    largest_file = max((info.end for info in stored.values()), default=0)
    return WeightSizes(packed, elements * dtype.itemsize, largest_file)


def stored_tensors(model: ModelConfig) -> dict[str, TensorInfo]:
    """Return the entries of the model's safetensors or GGUF headers, or {} if they are unknown."""
    if file := gguf_file_of(model.model):
        from vllm_piton.quant.gguf.reader import GgufReader

        return GgufReader().add(file)
    folder = Path(model.model)
    return _tensors_in_folder(folder) if folder.is_dir() else _tensors_on_hub(model)


def _tensors_in_folder(folder: Path) -> dict[str, TensorInfo]:
    if not any(any(folder.glob(pattern)) for pattern in _WEIGHT_PATTERNS):
        raise StartupError(
            f"The folder {str(folder)!r} has no weights ({', '.join(_WEIGHT_PATTERNS)}). Finish "
            "its download, or name another model."
        )
    index = read_index(modelslim_index(folder) or folder / SAFETENSORS_INDEX)
    if index and all(file.is_file() for file in set(index.values())):
        return Checkpoint(files_in_index(index), index).tensors
    files = without_variants(list(folder.glob("*.safetensors")))
    # Of several sets of files, the loader may read only one.
    if index or len({file.name.partition("-")[0] for file in files}) > 1:
        return {}
    return Checkpoint(files).tensors


def _tensors_on_hub(model: ModelConfig) -> dict[str, TensorInfo]:
    tensors = get_safetensors_params_metadata(model.model, revision=model.revision)
    if not tensors:
        refuse_gguf_repository(model.model)
    return tensors_from_metadata(Path(model.model), tensors)


def loaded_tensors(
    model: ModelConfig, stored: dict[str, TensorInfo], if_unsure: bool
) -> dict[str, TensorInfo]:
    """Return the tensors that the model loads. `if_unsure` decides where only its code knows."""
    stacks = {name: _LAYER_STACK.match(name) for name in stored}
    sizes: Counter[str] = Counter()
    for name, stack in stacks.items():
        if not _NEVER_LOADED.search(name) and not _VISION_TOWER.search(name):
            sizes[stack[1] if stack else name] += stored[name].nbytes
    decoder = max(sizes, key=sizes.__getitem__, default=None)
    num_layers, multimodal = model.get_total_num_hidden_layers(), model.multimodal_config
    is_tied = getattr(model.hf_text_config, "tie_word_embeddings", False)
    loads_lm_head = model.runner_type == "generate" and not is_tied

    def is_loaded(name: str) -> bool:
        stack = stacks[name]
        if _NEVER_LOADED.search(name) or ("lm_head." in name and not loads_lm_head):
            return False
        if _VISION_TOWER.search(name):
            return bool(multimodal and multimodal.get_limit_per_prompt("image"))
        if multimodal and multimodal.mm_encoder_only:
            return False
        if model.is_encoder_decoder:
            return True
        if (stack[1] if stack else name) == decoder:
            # MTP layers follow the last decoder layer, and --hf-overrides can ask for fewer.
            return not (stack and num_layers and int(stack[2]) >= num_layers)
        # A multimodal checkpoint may have further towers that vLLM does not build.
        return if_unsure or not multimodal or bool(_EMBEDDING_OR_LM_HEAD.fullmatch(name))

    return {name: info for name, info in stored.items() if is_loaded(name)}
