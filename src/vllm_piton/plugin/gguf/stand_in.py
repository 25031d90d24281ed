"""Writes the folder that vLLM opens in place of a GGUF file, and points the engine at it."""

import json
import math
import os
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import transformers
from vllm.engine.arg_utils import EngineArgs
from xxhash import xxh3_128_hexdigest

from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import format_bytes
from vllm_piton.plugin.compat.json_bom import without_bom
from vllm_piton.plugin.compat.stand_ins import stand_in_folder
from vllm_piton.plugin.gguf.hf_config import Config, dtype_of, embedding_keys, hf_config
from vllm_piton.plugin.gguf.hub import HubModel
from vllm_piton.plugin.gguf.names import POINTER_FILE, HubName, parse_name
from vllm_piton.plugin.gguf.tokenizer import build_tokenizer, generation_config, tokenizer_config
from vllm_piton.quant.gguf.blocks import DECODERS
from vllm_piton.quant.gguf.families import family_of
from vllm_piton.quant.gguf.lazy import FLOAT_TYPES
from vllm_piton.quant.gguf.model import GgufModel

# These keys of a config are about the files beside it.
_CHECKPOINT_KEYS = "quantization_config", "auto_map"


def open_gguf_models(arguments: EngineArgs, scratch: Path | None = None) -> list[str]:
    """Replace a GGUF model, drafter or tokenizer by its stand-in, in place. Return log notes.

    With a `scratch` folder, only headers are downloaded, and all is written there.
    """
    opener = _Opener(arguments, scratch)
    if found := parse_name(name := arguments.model):
        has_own_tokenizer = arguments.tokenizer not in (None, name) or arguments.skip_tokenizer_init
        config = _given_config(arguments) if arguments.hf_config_path else None
        arguments.model = opener.open(found, arguments.revision, config, not has_own_tokenizer)
        arguments.served_model_name = arguments.served_model_name or name
        arguments.tokenizer = None if arguments.tokenizer == name else arguments.tokenizer
        arguments.hf_config_path = None
        if arguments.quantization == "gguf":
            arguments.quantization = None
        if arguments.load_format == "gguf":
            arguments.load_format = "auto"
    if arguments.tokenizer and (found := parse_name(arguments.tokenizer)):
        arguments.tokenizer = opener.open(found, arguments.tokenizer_revision, has_model=False)
    drafter = arguments.speculative_config or {}
    if found := parse_name(drafter.get("model") or ""):
        folder = opener.open(found, drafter.get("revision"))
        arguments.speculative_config = drafter | {"model": folder}
    if found := parse_name(getattr(arguments, "spec_model", None) or ""):
        arguments.spec_model = opener.open(found, drafter.get("revision"))
    return opener.notes


def _given_config(arguments: EngineArgs) -> Config:
    """Read `--hf-config-path`. A GGUF file has no vision tower, so only the text model's counts."""
    path = without_bom(str(arguments.hf_config_path))
    try:
        config, _ = transformers.PreTrainedConfig.get_config_dict(path, token=arguments.hf_token)
    except OSError as error:
        raise StartupError(f"--hf-config-path {path} cannot be read: {error}") from None
    if not (text := config.get("text_config", config)):
        raise StartupError(f"--hf-config-path is {path}, which has no config.json.")
    return {key: value for key, value in text.items() if key not in _CHECKPOINT_KEYS}


class _Opener:
    def __init__(self, arguments: EngineArgs, scratch: Path | None) -> None:
        self._arguments, self._scratch = arguments, scratch
        self.notes: list[str] = []

    def open(
        self,
        found: Path | HubName,
        revision: str | None,
        given: Config | None = None,
        has_tokenizer: bool = True,
        has_model: bool = True,
    ) -> str:
        """Return the stand-in of a file. `given` replaces the config that the file would give."""
        scratch = self._scratch and Path(mkdtemp(dir=self._scratch))
        if isinstance(found, HubName):
            on_hub = HubModel(
                found, revision, self._arguments.download_dir, self._arguments.hf_token
            )
            found = on_hub.headers_only(scratch) if scratch else on_hub.download()
        model = GgufModel(found.absolute())
        if has_model:
            family_of(model)
            self.notes += _widening_notes(model) + ([] if given else _routing_notes(model))
        # A file that only lends its tokenizer needs no more than a vocabulary.
        config = _config_of(model, given) if has_model else None

        def write(folder: Path) -> None:
            _write(folder, GgufModel(model.file, with_vocabulary=True), config, has_tokenizer)

        if scratch:
            write(scratch)
            return str(scratch)
        with model.file.open("rb") as file:
            header = xxh3_128_hexdigest(file.read(model.headers[0].size))
        # With the code that builds the tokenizer, so that an upgrade meets no old one.
        code = [x.read_bytes() for x in sorted(Path(__file__).parent.glob("*.py"))]
        contents = os.fsencode(model.file), header, config, has_tokenizer, code
        return stand_in_folder("gguf-v1", contents, write)


def _config_of(model: GgufModel, given: Config | None) -> Config:
    if given is None:
        config = hf_config(model)
    else:
        # Which tensors there are is the file's to say.
        config = {"dtype": dtype_of(model)} | given | embedding_keys(model)
        # The text part of a multimodal config names no class.
        config["architectures"] = given.get("architectures") or hf_config(model)["architectures"]
    return config | {"transformers_version": transformers.__version__}


def _write(folder: Path, model: GgufModel, config: Config | None, has_tokenizer: bool) -> None:
    files: dict[str, Any] = {}
    if config:
        files[POINTER_FILE], files["config.json"] = {"file": str(model.file)}, config
        files["generation_config.json"] = generation_config(model)
    if has_tokenizer:
        (folder / "tokenizer.json").write_text(build_tokenizer(model).to_str(), encoding="utf-8")
        files["tokenizer_config.json"] = tokenizer_config(model)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))


def _widening_notes(model: GgufModel) -> list[str]:
    widened = [
        x
        for x in model.tensors.values()
        if x.type not in FLOAT_TYPES and x.type.name not in DECODERS
    ]
    if not widened:
        return []
    types = ", ".join(sorted({x.type.name for x in widened}))
    stored, held = sum(x.nbytes for x in widened), 2 * sum(math.prod(x.shape) for x in widened)
    return [
        f"{model.file.name} has weights in {types}, which Piton widens to floats. They take "
        f"{format_bytes(stored)} in the file, and up to {format_bytes(held)} in 16 bits. A file in "
        "Q2_K to Q6_K or IQ4_XS is held at its own size."
    ]


def _routing_notes(model: GgufModel) -> list[str]:
    if model.architecture != "deepseek2" or model.get(".expert_group_count") is not None:
        return []
    return [
        f"{model.file.name} does not say whether its experts are routed in groups, so they are "
        "not, as in llama.cpp. For the checkpoint's routing, give its config with --hf-config-path."
    ]
