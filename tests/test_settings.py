"""Parsing of `--additional-config`, and of the settings and variables from vllm-ascend."""

from importlib import metadata
from pathlib import Path

import pytest

from tests.support.engines import engine, worker_of
from vllm_piton.cli.main import main
from vllm_piton.errors import StartupError
from vllm_piton.plugin import entry
from vllm_piton.settings import Settings, parse_settings

DOCS = Path(__file__).parents[1] / "docs"


def test_a_setting_overrides_its_environment_variable(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_NZ", "2")
    assert parse_settings({}).weight_nz_mode == 2
    assert parse_settings({"weight_nz_mode": 0}).weight_nz_mode == 0


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("VLLM_ASCEND_ENABLE_NZ", "3", "VLLM_ASCEND_ENABLE_NZ sets weight_nz_mode to 3"),
        ("VLLM_ASCEND_ENABLE_NZ", "yes", "is 'yes'. Set it to a whole number"),
    ],
)
def test_a_bad_environment_variable_is_named_in_the_error(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=message):
        parse_settings({})


@pytest.mark.parametrize(
    ("ratios", "message"),
    [
        ({"attn": {"qvk": 1}}, "Did you mean 'weight_prefetch_config.prefetch_ratio.attn.qkv'"),
        ({"moe": {"gate_up": 2}}, "sets weight_prefetch_config.prefetch_ratio.moe.gate_up to 2"),
    ],
)
def test_a_bad_nested_setting_is_named_by_its_path(ratios, message):
    with pytest.raises(StartupError, match=message):
        parse_settings({"weight_prefetch_config": {"prefetch_ratio": ratios}})


def test_ignored_settings_get_a_note(capsys):
    settings = '{"refresh": true, "xlite_graph_config": {"enabled": true}, "weight_nz_mode": 2}'
    assert main(["doctor", "--additional-config", settings]) == 0
    report = capsys.readouterr().out
    for key in ("refresh", "xlite_graph_config", "weight_nz_mode"):
        assert f"Note: {key} has no effect" in report


def test_enable_graph_mode_false_is_eager_and_a_note_is_logged_once(tiny, monkeypatch):
    log_lines = []
    monkeypatch.setattr(
        "vllm_piton.plugin.compat.logger.logger.warning", lambda *a: log_lines.append(a[-1])
    )
    with engine(tiny("qwen3"), additional_config={"enable_graph_mode": False, "refresh": 1}) as llm:
        assert not worker_of(llm).runner.forward.graphs
    assert sum("refresh has no effect" in line for line in log_lines) == 1


def test_enable_graph_mode_is_refused_with_enforce_eager(tiny):
    options = {"additional_config": {"enable_graph_mode": True}, "enforce_eager": True}
    with pytest.raises(StartupError, match="contradicts"), engine(tiny("qwen3"), **options):
        pass


def test_the_docs_have_every_setting():
    text = (DOCS / "reference/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in text] == []


def test_beside_vllm_ascend_piton_says_how_to_choose_a_plugin(tmp_path, monkeypatch, capsys):
    (info := tmp_path / "vllm_ascend-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vllm-ascend\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nascend = vllm_ascend:register\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert metadata.version("vllm-ascend")
    log_lines = []
    monkeypatch.setattr("vllm_piton.plugin.compat.logger.logger.error", log_lines.append)

    assert entry.platform_class() and "Set VLLM_PLUGINS=piton" in log_lines.pop()
    assert main(["doctor"]) == 1
    assert "or PITON_DEVICE=off to serve with vllm-ascend" in capsys.readouterr().out
    monkeypatch.setenv("VLLM_PLUGINS", "piton")
    assert entry.platform_class() and not log_lines
