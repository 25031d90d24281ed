"""The model fingerprint that prefill and decode servers compare before any KV transfer.

It covers the weights and every setting that the KV cache depends on, but never a path. The strings
built here also name store entries, so a change to their wording splits old servers from new ones.
"""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from xxhash import xxh3_64

from vllm_piton.kv_transfer.messages import Fingerprint
from vllm_piton.plugin.config.canonical import canonical
from vllm_piton.plugin.config.mindspore_registry import custom_cell_name, is_mindspore
from vllm_piton.plugin.config.quantization import online_quant_method, quant_format_of

# Config keys that say where it came from or how it was saved. `Fingerprint.dtype` has the dtype.
_INCIDENTAL = frozenset(
    {
        "_name_or_path",
        "name_or_path",
        "_commit_hash",
        "transformers_version",
        "dtype",
        "torch_dtype",
        "use_cache",
        "device",
    }
)
# In a drafter's config, vLLM derives these from --max-model-len and num_speculative_tokens.
_SET_FOR_DRAFTER = frozenset({"max_position_embeddings", "num_lookahead_tokens"})
_MULTIMODAL_OPTIONS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_encoder_attn_dtype",
)
_PROCESSOR_FILES = ("processor_config.json", "video_preprocessor_config.json")
_TRANSFORMERS_BACKEND = "vllm.model_executor.models.transformers"


def _multimodal_settings(model: ModelConfig) -> list[Any]:
    """Return the settings that turn an image into embeddings, which its hash does not cover."""
    if not (multimodal := model.multimodal_config):
        return []
    options = {name: getattr(multimodal, name, None) for name in _MULTIMODAL_OPTIONS}
    files = [get_hf_file_to_dict(name, model.model, model.revision) for name in _PROCESSOR_FILES]
    set_options = {name: x for name, x in canonical(options, _INCIDENTAL).items() if x}
    return [set_options, model.hf_image_processor_config, files]


def _implementation(model: ModelConfig) -> str | None:
    """Name the code that runs the model, or return None if that is vLLM's default for it."""
    if is_mindspore(model):
        return (cell := custom_cell_name(model)) and f"the Cell {cell}"
    if overrides := getattr(model, "model_class_overrides", None):
        return ", ".join(sorted(overrides.values()))
    default = model.registry.models.get(next(iter(model.architectures), ""))
    is_native = default and getattr(default, "module_name", None) != _TRANSFORMERS_BACKEND
    return "the Transformers backend" if is_native and model.using_transformers_backend() else None


def describe_config(model: ModelConfig) -> str:
    """Return the fingerprint of all but the weights: overridden config, quantization and code.

    Call it before the model is built, since model code edits its config, in some cases by rank.
    """
    ignored = _INCIDENTAL | _SET_FOR_DRAFTER if model.runner_type == "draft" else _INCIDENTAL
    configs = model.hf_config, model.hf_text_config
    settings = [configs, model.convert_type, quant_format_of(model), _multimodal_settings(model)]
    text = json.dumps(canonical(settings, ignored), sort_keys=True)
    name = f"{model.hf_config.model_type}, config {xxh3_64(text.encode()).hexdigest()}"
    if method := online_quant_method(model):
        name += f", quantized to {method}"
    if implementation := _implementation(model):
        name += f", run by {implementation}"
    return name


def make_fingerprint(config: VllmConfig, model: str, layer_formats: Sequence[str]) -> Fingerprint:
    """Return an engine's fingerprint.

    `model` is `LoadedModels.fingerprint`, and `layer_formats` describe each layer's KV cache.
    """
    counts = ((text, len(list(group))) for text, group in groupby(sorted(layer_formats)))
    layout = "; ".join(f"{count} layers of {text}" for text, count in counts)
    return Fingerprint(model, str(config.model_config.dtype).removeprefix("torch."), layout)
