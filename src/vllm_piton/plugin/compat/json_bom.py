"""Serves a model folder whose JSON files begin with a byte-order mark (BOM).

Some editors save JSON that way, and neither transformers nor vLLM can parse it.
"""

import codecs
import json
from pathlib import Path

from vllm_piton.plugin.compat.stand_ins import stand_in_folder

_BOMS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE


def _is_json_with_bom(file: Path) -> bool:
    if file.suffix != ".json" or not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(3).startswith(_BOMS)


def without_bom(model: str) -> str:
    """Return `model`, or a stand-in under `VLLM_CACHE_ROOT` if it is a folder with a BOM in it.

    The stand-in has a UTF-8 copy of each JSON file that has a BOM, and links to all other files.
    """
    files = sorted(Path(model).absolute().iterdir()) if model and Path(model).is_dir() else []
    marked = {file: file.read_bytes() for file in files if _is_json_with_bom(file)}
    if not marked:
        return model

    def write(folder: Path) -> None:
        for file in files:
            if content := marked.get(file):
                text = content.decode(json.detect_encoding(content), errors="replace")
                (folder / file.name).write_text(text, encoding="utf-8")
            else:
                (folder / file.name).symlink_to(file)

    return stand_in_folder("unmarked-v1", (files, marked), write)
