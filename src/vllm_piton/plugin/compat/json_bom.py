"""Serves a folder whose JSON files begin with a byte-order mark, as some editors save them.

transformers and vLLM cannot parse those, so they get a folder of links, with clean copies of the
marked files. This can go once they read `utf-8-sig`.
"""

import codecs
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from vllm import envs
from vllm.engine.arg_utils import EngineArgs

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_LAYOUT_VERSION = 1


def read_marked_files_as_clean(arguments: EngineArgs) -> None:
    if (model := _unmarked(arguments.model)) != arguments.model:
        arguments.served_model_name = arguments.served_model_name or arguments.model
        arguments.model = model
    arguments.tokenizer = arguments.tokenizer and _unmarked(arguments.tokenizer)


def _is_marked(file: Path) -> bool:
    if file.suffix != ".json" or not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(3).startswith(_MARKS)


def _unmarked(name: str) -> str:
    files = sorted(Path(name).absolute().iterdir()) if name and Path(name).is_dir() else []
    marked = {file: file.read_bytes() for file in files if _is_marked(file)}
    if not marked:
        return name
    # Named by all that it holds, so that it is never stale, and servers can share it.
    digest = hashlib.sha256(repr((files, marked)).encode()).hexdigest()[:16]
    folder = Path(envs.VLLM_CACHE_ROOT, "piton", f"unmarked-v{_LAYOUT_VERSION}-{digest}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(dir=folder.parent))
    for file in files:
        if content := marked.get(file):
            text = content.decode(json.detect_encoding(content), errors="replace")
            (partial / file.name).write_text(text, encoding="utf-8")
        else:
            (partial / file.name).symlink_to(file)
    try:
        partial.rename(folder)
    except OSError:  # It is there already.
        shutil.rmtree(partial)
    return str(folder)
