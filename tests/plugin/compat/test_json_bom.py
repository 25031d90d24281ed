"""The stand-in for a model folder whose JSON files have a byte-order mark."""

from pathlib import Path

import pytest

from vllm_piton.plugin.compat.json_bom import without_bom


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_text("weights")
    return folder


def test_a_clean_folder_and_a_hub_name_stay_as_they_are(folder):
    (folder / "config.json").write_text("{}")
    assert [without_bom(name) for name in (str(folder), "org/name")] == [str(folder), "org/name"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_stand_in_is_clean_reused_and_never_stale(folder, encoding):
    (folder / "config.json").write_text('{"key": 1}', encoding)
    stand_in = Path(without_bom(str(folder)))
    assert (stand_in / "config.json").read_bytes() == b'{"key": 1}'
    assert (stand_in / "model.safetensors").resolve() == folder / "model.safetensors"
    assert without_bom(str(folder)) == str(stand_in)
    assert list(stand_in.parent.iterdir()) == [stand_in]

    (folder / "config.json").write_text('{"key": 2}', encoding)
    assert Path(without_bom(str(folder)), "config.json").read_bytes() == b'{"key": 2}'
