"""Tells one model from another by its content, wherever its files lie."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict, try_get_local_file

from vllm_piton.plugin.checkpoint import WEIGHT_PATTERNS
from vllm_piton.plugin.mindspore.registry import foreign_cell
from vllm_piton.plugin.quantization import online_bits
from vllm_piton.plugin.speculation.methods import kind_of
from vllm_piton.transfer import wire
from vllm_piton.transfer.messages import Identity

_SAMPLES, _SAMPLE_BYTES = 256, 1024


def _weight_files(model: ModelConfig) -> list[Path]:
    described = try_get_local_file(model.model, "config.json", model.revision)
    folder = described.parent if isinstance(described, Path) else Path(model.model)
    found = (sorted(folder.glob(pattern)) for pattern in WEIGHT_PATTERNS)
    return next(filter(None, found), [])


def _samples(file: Path) -> Iterator[bytes]:
    """All of it would take as long as loading it again."""
    size = file.stat().st_size
    with file.open("rb", buffering=0) as opened:
        for nth in range(_SAMPLES):
            opened.seek(size * nth // _SAMPLES)
            yield opened.read(_SAMPLE_BYTES)


def _model(model: ModelConfig) -> str:
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
    described = get_hf_file_to_dict("config.json", model.model, model.revision)
    parts = [json.dumps([described, overrides], sort_keys=True, default=str).encode()]
    parts += (wire.digest(bytes(32), *_samples(file)) for file in _weight_files(model))
    name = f"{model.hf_config.model_type} {wire.digest(bytes(32), *parts).hex()[:16]}"
    if bits := online_bits(model):
        name += f", quantized to int{bits}"
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    # vLLM turns all keys by LongRoPE's other factors if --max-model-len allows a long sequence.
    if rope.get("rope_type") == "longrope":
        is_long = model.max_model_len > rope["original_max_position_embeddings"]
        name += f", with LongRoPE's {'long' if is_long else 'short'} factors"
    return name


def identity_of(config: VllmConfig, kinds: Sequence[str]) -> Identity:
    """`kinds` describe the pages of each layer."""
    counts = ((kind, len(list(own))) for kind, own in groupby(sorted(kinds)))
    layout = "; ".join(f"{count} layers of {kind}" for kind, count in counts)
    dtype = str(config.model_config.dtype).removeprefix("torch.")
    name, kind = _model(config.model_config), kind_of(config)
    if cell := foreign_cell(config.model_config):
        name += f", as the Cell {cell}"
    if kind and kind.is_learned and (given := config.speculative_config):
        name += f", with the {given.method} drafter {_model(given.draft_model_config)}"
    return Identity(name, dtype, layout)
