"""Which release of vLLM is taken to be installed."""

from importlib import import_module, metadata

import pytest
from vllm import EngineArgs

from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat import versions
from vllm_piton.plugin.compat.versions import NEWER, OLDER, VERSION_ENV_VAR
from vllm_piton.plugin.engine import configure

INSTALLED = versions.vllm_release()


@pytest.fixture
def stating(monkeypatch):
    monkeypatch.delenv(VERSION_ENV_VAR, raising=False)
    real = metadata.version
    return lambda version: monkeypatch.setattr(
        metadata, "version", lambda name: version if name == "vllm" else real(name)
    )


@pytest.mark.parametrize(
    ("version", "taken", "warns"),
    [
        ("0.35.0", OLDER, False),
        ("0.36.0+cpu", NEWER, False),
        ("0.35.2", OLDER, True),
        ("0.37.0", NEWER, True),
        ("1.0", NEWER, True),
        ("0.1.dev9000+g1234567", INSTALLED, True),
        ("0.37.0rc1", INSTALLED, True),
    ],
)
def test_a_release_is_told_by_its_number_and_a_build_by_its_names(stating, version, taken, warns):
    stating(version)
    assert (versions.vllm_release(), bool(versions.warning_if_untested())) == (taken, warns)


def test_a_build_that_lacks_the_newer_names_is_older(stating, monkeypatch):
    stating("0.1.dev1")
    newer, older = ((import_module(module), name) for _, module, name in versions._RELEASE_MARKERS)
    monkeypatch.delattr(*newer, raising=False)
    assert versions.vllm_release() == OLDER
    monkeypatch.delattr(*older)
    with pytest.raises(StartupError, match=r"but this is 0\.1\.dev1"):
        versions.vllm_release()


def test_the_variable_overrides_both(stating, monkeypatch):
    stating("0.1.dev1")
    for each in (OLDER, NEWER):
        monkeypatch.setenv(VERSION_ENV_VAR, str(each))
        assert (versions.vllm_release(), versions.warning_if_untested()) == (each, None)
    monkeypatch.setenv(VERSION_ENV_VAR, "main")
    with pytest.raises(StartupError, match="VLLM_VERSION is 'main'"):
        versions.vllm_release()


def test_an_untested_release_gets_a_warning_and_a_try(stating, monkeypatch, tiny):
    stating(version := f"0.{INSTALLED.minor}.9")
    said = []
    monkeypatch.setattr(configure.logger, "warning", lambda _, text: said.append(text))
    config = EngineArgs(tiny("llama")).create_engine_config()
    assert config.parallel_config.worker_cls.endswith("PitonWorker")
    assert any(f"not been tested with vLLM {version}" in each for each in said)
