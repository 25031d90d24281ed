"""Tells which names of models mean a GGUF file, and which folders stand in for one."""

import json
import os
import re
from argparse import ArgumentParser
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, list_repo_files
from huggingface_hub.utils import httpx
from vllm.engine.arg_utils import EngineArgs

from vllm_piton.errors import StartupError

# In a stand-in folder: {"file": the path of the GGUF file, or of its first part}.
POINTER_FILE = "piton_gguf.json"
_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_TAG = r"[\w.+-]+"
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")
# A vision tower, an MTP layer and an importance matrix each come in a file beside the model's.
_SIDE_FILE = re.compile(
    r"(^|[-_./])mmproj|(^|/)(mtp[-/]|imatrix[^/]*$)|\.imatrix\.gguf$", re.IGNORECASE
)
_OTHER_WEIGHTS = "*.safetensors", "*.bin", "*.pt"


class HubName(NamedTuple):
    """A GGUF file on the Hugging Face Hub: a repository, and either a `file` or a type's `tag`."""

    repository: str
    file: str = ""
    tag: str = ""


def parse_name(name: str) -> Path | HubName | None:
    """Return the GGUF file that a model's name means, or None for any other kind of model."""
    if not name:
        return None
    path, (before, _, tag) = Path(name), name.rpartition(":")
    with suppress(OSError):
        if path.is_file():
            return path if _is_gguf_file(path) else None
        if path.is_dir():
            has_only_gguf = any(path.glob("*.gguf")) and not any(
                any(path.glob(x)) for x in _OTHER_WEIGHTS
            )
            return _in_folder(path, "") if has_only_gguf else None
        if before and Path(before).is_dir() and re.fullmatch(_TAG, tag):
            return _in_folder(Path(before), tag)
    # Ollama's spelling starts with the host.
    if tagged := re.fullmatch(rf"(?:hf\.co/|huggingface\.co/)?({_REPOSITORY}):{_TAG}", name):
        return HubName(tagged[1], tag=tag)
    if not name.lower().endswith(".gguf") or "://" in name:
        return None
    on_hub = re.fullmatch(f"({_REPOSITORY})/(.+)", name)
    is_local = os.path.isdir(path.parent)  # noqa: PTH112 (pathlib raises for a name too long)
    return HubName(on_hub[1], on_hub[2]) if on_hub and not is_local else path


def choose_file(files: Iterable[str], tag: str, location: str) -> str:
    """Return the one model among a repository's `files` whose name has `tag`, or its first part."""
    models = sorted(
        x
        for x in files
        if x.endswith(".gguf") and not (_LATER_PART.search(x) or _SIDE_FILE.search(x))
    )
    # Q4_K_M is not Q4_K, and Q2_K_L is not Q2_K.
    word = re.compile(rf"(^|[-_./]){re.escape(tag)}[-./]", re.IGNORECASE)
    tagged = [x for x in models if word.search(x)] if tag else models
    last = re.compile(rf"{re.escape(tag)}(-00001-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    chosen = [x for x in tagged if last.search(x)] or tagged
    # Of files that differ only so, the plain one: not Unsloth's variant, and not a split copy.
    plain = [x for x in chosen if x == _plain_name(x) or _plain_name(x) not in chosen]
    if len(plain) == 1:
        return plain[0]
    if not models:
        raise StartupError(f"{location} has no GGUF file of a model.")
    count = "several GGUF files" if chosen else "no GGUF file"
    listing = ", ".join((chosen or models)[:30])
    raise StartupError(
        f"{location} has {count}{tag and f' of the type {tag}'}. Name one as {location}/FILE, "
        f"where FILE is one of {listing}."
    )


def refuse_gguf_repository(name: str) -> None:
    """Raise `StartupError` if a repository's only weights are GGUF files to choose from."""
    with suppress(OSError, ValueError, httpx.HTTPError):
        files = list_repo_files(name)
        has_others = any(Path(file).match(x) for file in files for x in _OTHER_WEIGHTS)
        if any(file.endswith(".gguf") for file in files) and not has_others:
            file = choose_file(files, "", name)
            raise StartupError(f"{name} has only a GGUF file. Name it as {name}/{file}.")


def names_gguf(arguments: EngineArgs) -> bool:
    """Return whether the engine's model, drafter or tokenizer is a GGUF file."""
    drafters = (
        (arguments.speculative_config or {}).get("model"),
        getattr(arguments, "spec_model", ""),
    )
    return any(parse_name(x) for x in (arguments.model, arguments.tokenizer, *drafters) if x)


def offline_path_of(name: str, flags: Sequence[str] = ()) -> str:
    """Return `name`, but with `HF_HUB_OFFLINE` the path of the GGUF file that it means.

    vLLM would then look the name up as a repository's, before any hook of Piton's. `flags` is the
    command line, which vLLM has not parsed yet.
    """
    if not constants.HF_HUB_OFFLINE or not (found := parse_name(name)):
        return name
    from vllm_piton.plugin.gguf.hub import HubModel

    if not isinstance(found, HubName):
        return str(found)
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--revision")
    parser.add_argument("--download-dir", "--download_dir")
    return str(HubModel(found, **vars(parser.parse_known_args(flags)[0])).download())


def gguf_file_of(model: str) -> Path | None:
    """Return the GGUF file that the folder `model` stands in for, or None if it is no stand-in."""
    pointer = Path(model, POINTER_FILE)
    return Path(json.loads(pointer.read_bytes())["file"]) if pointer.is_file() else None


def _plain_name(file: str) -> str:
    return re.sub(r"-UD(?=-)|-00001-of-\d{5}", "", file)


def _is_gguf_file(file: Path) -> bool:
    if file.suffix.lower() == ".gguf":
        return True
    # Ollama's files are named by their hash.
    with file.open("rb") as stream:
        return stream.read(4) == b"GGUF"


def _in_folder(folder: Path, tag: str) -> Path:
    files = (x.relative_to(folder).as_posix() for x in folder.rglob("*.gguf"))
    return folder / choose_file(files, tag, str(folder))
