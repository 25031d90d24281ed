"""The ways to name a GGUF file: paths, folders, and the two spellings for the Hub."""

from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type
from huggingface_hub import HfApi, constants
from vllm import EngineArgs

from tests.support.gguf_tensors import write_llama
from tests.support.hub import hub
from tests.support.server import serve
from vllm_piton.cli.main import main
from vllm_piton.errors import StartupError
from vllm_piton.plugin.config import preflight
from vllm_piton.plugin.gguf import names
from vllm_piton.plugin.gguf.names import (
    HubName,
    choose_file,
    gguf_file_of,
    offline_path_of,
    parse_name,
)
from vllm_piton.plugin.gguf.stand_in import open_gguf_models

LISTING = (
    "README.md",
    "mmproj-F16.gguf",
    "Tiny-F16.gguf",
    "Tiny-Q2_K.gguf",
    "Tiny-Q2_K_L.gguf",
    "Tiny-IQ4_XS.gguf",
    "tiny.q4_0.gguf",
    "Tiny-UD-Q4_K_XL.gguf",
    "Q8_0/Tiny-Q8_0-00001-of-00002.gguf",
    "Q8_0/Tiny-Q8_0-00002-of-00002.gguf",
    "A-Q6_K.gguf",
    "B-Q6_K.gguf",
    "Tiny-Q5_K_M-imatrix.gguf",
    "Tiny-Q3_K_M.gguf",
    "Tiny-UD-Q3_K_M.gguf",
    "Tiny-Q3_K_M-00001-of-00002.gguf",
    "MTP/Tiny-MTP-Q8_0.gguf",
    "imatrix_Q8_0.gguf",
)


@pytest.mark.parametrize(
    ("tag", "index"),
    [
        ("F16", 2),
        ("Q2_K", 3),
        ("Q4_0", 6),
        ("UD-Q4_K_XL", 7),
        ("q8_0", 8),
        ("Q5_K_M", 12),
        ("Q3_K_M", 13),
    ],
)
def test_a_tag_picks_one_model(tag, index):
    assert choose_file(LISTING, tag, "org/repo") == LISTING[index]


@pytest.mark.parametrize(("tag", "count"), [("Q4_K", "no"), ("Q4_XS", "no"), ("Q6_K", "several")])
def test_any_other_tag_gets_the_list(tag, count):
    with pytest.raises(StartupError, match=f"org/repo has {count} GGUF file.*A-Q6_K.gguf"):
        choose_file(LISTING, tag, "org/repo")


def test_what_a_name_means(tmp_path, monkeypatch, tiny):
    monkeypatch.chdir(tmp_path)
    Path("my models/a").mkdir(parents=True)
    file = write_llama(Path("my models/a/Tiny-Q8_0.gguf"))
    file.with_name("config.json").write_text("{}")
    for name in (str(file), "my models/a", "my models:Q8_0"):
        assert parse_name(name) == file
    for name in ("org/repo:Q4_K_M", "hf.co/org/repo:Q4_K_M"):
        assert parse_name(name) == HubName("org/repo", tag="Q4_K_M")
    assert parse_name("org/repo/Q8_0/a.gguf") == HubName("org/repo", "Q8_0/a.gguf")
    for name in ("org/repo", "s3://bucket/a.gguf", tiny("llama"), "x" * 5000, ""):
        assert parse_name(name) is None
    with pytest.raises(StartupError, match=r"typo\.gguf is missing"):
        open_gguf_models(EngineArgs("my models/a/typo.gguf"))


def test_the_log_says_what_widening_costs(tmp_path):
    file = write_llama(tmp_path / "model.gguf", dict.fromkeys(("ffn_up", "ffn_down"), Type.IQ3_S))
    (note,) = open_gguf_models(EngineArgs(str(file)))
    assert "IQ3_S" in note and "0.1 MiB in the file, and up to 0.2 MiB" in note


def test_a_tokenizer_that_is_unknown_needs_the_flag(tmp_path):
    file = write_llama(tmp_path / "model.gguf")
    file.write_bytes(file.read_bytes().replace(b"gpt-2", b"novel"))
    with pytest.raises(StartupError, match=r"pre-tokenizer 'novel'.*--tokenizer"):
        open_gguf_models(EngineArgs(str(file)))
    open_gguf_models(arguments := EngineArgs(str(file), tokenizer="org/original"))
    assert (gguf_file_of(arguments.model), arguments.tokenizer) == (file, "org/original")


@pytest.fixture(scope="module")
def hub_address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    (folder / "Q8_0").mkdir()
    write_llama(folder / "Tiny-Q4_K_M.gguf", {"ffn_up": Type.Q4_K}, {"general.sampling.top_k": 2})
    write_llama(folder / "Q8_0/Tiny-Q8_0.gguf", split_max_tensors=6)
    write_llama(folder / "Other-F16.gguf", architecture="rwkv7")
    files = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*.gguf")}
    broken = {name: x for name, x in files.items() if "00001-of" in name}
    with hub({"org/repo": files, "org/broken": broken}) as address:
        yield address


@pytest.fixture
def downloads(hub_address, tmp_path, monkeypatch):
    """Point this process at the stand-in, and return a function that lists what has arrived."""
    template = hub_address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.list_repo_files", HfApi(hub_address).list_repo_files)
    monkeypatch.setattr(names, "list_repo_files", HfApi(hub_address).list_repo_files)
    return lambda: sorted(x.name for x in tmp_path.glob("*/snapshots/**/*.gguf"))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("org/repo:Q4_K_M", 1),
        ("org/repo/Tiny-Q4_K_M.gguf", 1),
        ("org/repo:Q8_0", 2),
        ("org/repo/Q8_0/Tiny-Q8_0-00001-of-00002.gguf", 2),
    ],
)
def test_only_the_named_model_arrives_and_then_needs_no_hub(downloads, monkeypatch, name, count):
    open_gguf_models(arguments := EngineArgs(name))
    file = gguf_file_of(arguments.model)
    assert (len(downloads()), file.name, arguments.served_model_name) == (
        count,
        downloads()[0],
        name,
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert offline_path_of(name) == str(file)


def test_offline_a_model_is_found_in_its_download_dir(downloads, monkeypatch, tmp_path):
    open_gguf_models(arguments := EngineArgs("org/repo:Q8_0", download_dir=str(tmp_path / "own")))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    path = offline_path_of("org/repo:Q8_0", ["serve", f"--download-dir={tmp_path}/own"])
    assert path == str(gguf_file_of(arguments.model))


def start(name):
    preflight.require_model(name, [])
    open_gguf_models(EngineArgs(name))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/none:Q8_0", "does not have that repository"),
        ("org/repo/none.gguf", "the repository lacks none.gguf"),
        ("org/broken:Q8_0", "lacks Tiny-Q8_0-00002-of-00002.gguf"),
        ("org/repo:F16", "architecture 'rwkv7'"),
        ("org/repo", "has several GGUF files. Name one as org/repo/FILE"),
    ],
)
def test_a_wrong_name_is_refused_before_any_download(downloads, name, message):
    with pytest.raises(StartupError, match=message):
        start(name)
    assert downloads() == []


def test_check_reads_only_the_headers(downloads, capsys):
    assert main(["check", "org/repo:Q8_0"]) == 0
    assert "8-bit GEMM in blocks of 32" in capsys.readouterr().out
    assert downloads() == []


def test_vllm_serve_takes_the_hubs_spelling(hub_address, tmp_path):
    name, flags = "org/repo:Q4_K_M", ("--kv-cache-memory-bytes=16M", "--enforce-eager")
    environment = {"HF_ENDPOINT": hub_address, "HF_HUB_CACHE": str(tmp_path)}
    with serve(name, *flags, log=tmp_path / "log", **environment) as server:
        answer = server.client.completions.create(model=name, prompt="abab", max_tokens=1)
    assert answer.usage.prompt_tokens == 2
    assert "'top_k': 2" in server.log.read_text()
