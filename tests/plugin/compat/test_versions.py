"""Which release of vLLM is taken to be installed."""

import json
from contextlib import nullcontext
from importlib import import_module, metadata
from pathlib import Path

import pytest
import torch
from vllm import EngineArgs

from tests.support.cluster import engine_options
from tests.support.engines import engine
from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat import versions
from vllm_piton.plugin.compat.versions import NEWER, OLDER, OVERRIDE
from vllm_piton.plugin.engine import configure

INSTALLED = versions.release()


@pytest.fixture
def stating(monkeypatch):
    monkeypatch.delenv(OVERRIDE, raising=False)
    real = metadata.version
    return lambda version: monkeypatch.setattr(
        metadata, "version", lambda name: version if name == "vllm" else real(name)
    )


@pytest.mark.parametrize(
    ("version", "taken", "warns"),
    [
        ("0.34.0", OLDER, False),
        ("0.35.0+cpu", NEWER, False),
        ("0.34.2", OLDER, True),
        ("0.36.0", NEWER, True),
        ("1.0", NEWER, True),
        ("0.1.dev9000+g1234567", INSTALLED, True),
        ("0.36.0rc1", INSTALLED, True),
    ],
)
def test_a_release_is_told_by_its_number_and_a_build_by_its_names(stating, version, taken, warns):
    stating(version)
    assert (versions.release(), bool(versions.warning_if_untested())) == (taken, warns)


def test_a_build_that_lacks_the_newer_names_is_older(stating, monkeypatch):
    stating("0.1.dev1")
    newer, older = ((import_module(module), name) for _, module, name in versions._MARKS)
    monkeypatch.delattr(*newer, raising=False)
    assert versions.release() == OLDER
    monkeypatch.delattr(*older)
    with pytest.raises(StartupError, match=r"but this is 0\.1\.dev1"):
        versions.release()


def test_the_variable_overrides_both(stating, monkeypatch):
    stating("0.1.dev1")
    for each in (OLDER, NEWER):
        monkeypatch.setenv(OVERRIDE, str(each))
        assert (versions.release(), versions.warning_if_untested()) == (each, None)
    monkeypatch.setenv(OVERRIDE, "main")
    with pytest.raises(StartupError, match="VLLM_VERSION is 'main'"):
        versions.release()


def test_an_untested_release_gets_a_warning_and_a_try(stating, monkeypatch, tiny):
    stating(version := f"0.{INSTALLED.minor}.9")
    said = []
    monkeypatch.setattr(configure.logger, "warning", lambda _, text: said.append(text))
    config = EngineArgs(tiny("llama")).create_engine_config()
    assert config.parallel_config.worker_cls.endswith("PitonWorker")
    assert any(f"not been tested with vLLM {version}" in each for each in said)


def _from_anchor(target, folder):
    config = json.loads(Path(target, "config.json").read_text())
    own = {"mask_token_id": 1, "target_layer_ids": [0], "sample_from_anchor": True}
    config |= {"architectures": ["DFlashDraftModel"], "dflash_config": own}
    (folder / "config.json").write_text(json.dumps(config))
    return {"method": "dflash", "model": str(folder), "num_speculative_tokens": 2}


@pytest.mark.parametrize("lacking", ["--enable-eplb", "both context", "a learned", "dflash"])
def test_what_only_the_newer_can_do_is_refused_by_name_on_the_older(tiny, tmp_path, lacking):
    drafter = {"method": "draft_model", "model": tiny("llama"), "num_speculative_tokens": 2}
    family, options = {
        "--enable-eplb": ("deepseek_v3", {"enable_eplb": True, "ep": True, "tp": 2}),
        "both context": ("llama", {"pcp": 2, "dcp": 2}),
        "a learned": ("llama", {"pp": 2, "speculative_config": drafter}),
        "dflash": ("qwen3", {"speculative_config": _from_anchor(tiny("qwen3"), tmp_path)}),
    }[lacking]
    arguments = EngineArgs(**engine_options(tiny(family), **options))
    if INSTALLED == NEWER:
        assert "Piton" in arguments.create_engine_config().parallel_config.worker_cls
    else:
        with pytest.raises(StartupError, match=f"cannot run {lacking}.* on vLLM {OLDER}"):
            arguments.create_engine_config()


@pytest.mark.parametrize(("family", "older_can"), [("glm4_moe", False), ("deepseek_v3", True)])
def test_the_older_is_refused_float16_where_it_would_scale_experts_wrongly(tiny, family, older_can):
    refusal = pytest.raises(StartupError, match=f"experts in float16 on vLLM {OLDER}")
    with (
        nullcontext() if older_can or INSTALLED == NEWER else refusal,
        engine(tiny(family), dtype="float16", enforce_eager=True) as llm,
    ):
        assert llm.model_config.dtype == torch.float16
