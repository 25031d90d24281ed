"""Which tested release Piton treats the installed vLLM as."""

from importlib import import_module, metadata

import pytest
from vllm import EngineArgs

from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat import versions
from vllm_piton.plugin.compat.versions import NEWER, OLDER, VERSION_ENV_VAR
from vllm_piton.plugin.engine import configure

INSTALLED = versions.vllm_release()


@pytest.fixture
def set_version(monkeypatch):
    """Return a function that sets the version in vLLM's package metadata."""
    monkeypatch.delenv(VERSION_ENV_VAR, raising=False)
    real_version = metadata.version
    return lambda version: monkeypatch.setattr(
        metadata, "version", lambda name: version if name == "vllm" else real_version(name)
    )


@pytest.mark.parametrize(
    ("version", "release", "warns"),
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
def test_a_release_is_detected_by_version_and_a_dev_build_by_its_api(
    set_version, version, release, warns
):
    set_version(version)
    assert (versions.vllm_release(), bool(versions.warning_if_untested())) == (release, warns)


def test_a_dev_build_without_the_newer_marker_is_the_older_release(set_version, monkeypatch):
    set_version("0.1.dev1")
    newer, older = ((import_module(module), name) for _, module, name in versions._RELEASE_MARKERS)
    monkeypatch.delattr(*newer, raising=False)
    assert versions.vllm_release() == OLDER
    monkeypatch.delattr(*older)
    with pytest.raises(StartupError, match=r"but this is 0\.1\.dev1"):
        versions.vllm_release()


def test_the_environment_variable_overrides_detection(set_version, monkeypatch):
    set_version("0.1.dev1")
    for release in (OLDER, NEWER):
        monkeypatch.setenv(VERSION_ENV_VAR, str(release))
        assert (versions.vllm_release(), versions.warning_if_untested()) == (release, None)
    monkeypatch.setenv(VERSION_ENV_VAR, "main")
    with pytest.raises(StartupError, match="VLLM_VERSION is 'main'"):
        versions.vllm_release()


def test_an_untested_release_starts_with_a_warning(set_version, monkeypatch, tiny):
    set_version(version := f"0.{INSTALLED.minor}.9")
    warnings = []
    monkeypatch.setattr(configure.logger, "warning", lambda _, text: warnings.append(text))
    config = EngineArgs(tiny("llama")).create_engine_config()
    assert config.parallel_config.worker_cls.endswith("PitonWorker")
    assert any(f"not been tested with vLLM {version}" in text for text in warnings)
