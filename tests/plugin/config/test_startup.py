"""An engine that cannot start says why, and what to do."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from vllm import EngineArgs, platforms

from tests.conformance.configs import tiny_config
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import SMOL, engine
from tests.support.server import command_environment, serve_command
from vllm_piton.devices.host import Host
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import MemoryInfo
from vllm_piton.plugin.entry import platform_class

full = pytest.mark.full


def refusal(model, *flags, **environment):
    """Run `vllm serve`, check that it fails without a traceback, and return its last line."""
    command, _ = serve_command(model, *flags)
    result = subprocess.run(
        command, capture_output=True, text=True, env=command_environment(**environment), timeout=300
    )
    assert result.returncode != 0
    assert "Traceback" not in result.stdout + result.stderr
    message = result.stderr.splitlines()[-1]
    assert message.startswith("Piton cannot start: ")
    return message


@pytest.fixture
def huge_checkpoint(tiny, tmp_path):
    """A checkpoint of a trillion weights, in a sparse file."""
    shutil.copy(Path(tiny("llama"), "config.json"), tmp_path)
    shape = [2**20, 2**20]
    size = math.prod(shape) * 2
    header = json.dumps(
        {"w": {"dtype": "BF16", "shape": shape, "data_offsets": [0, size]}}
    ).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + size)
    return str(tmp_path)


@full
def test_a_model_too_large_for_memory_is_refused(huge_checkpoint):
    assert re.search(
        r"weights take 2048.00 GiB, but only .* Choose a smaller model", refusal(huge_checkpoint)
    )


@pytest.mark.parametrize("intermediate_size", [2**17, 2**32])
def test_a_model_too_large_is_refused_with_dummy_weights_too(tiny, monkeypatch, intermediate_size):
    monkeypatch.setattr(Host, "memory", lambda _: MemoryInfo(total=2**28, available=2**28))
    with (
        pytest.raises(StartupError, match="Choose a smaller model"),
        engine(
            tiny("qwen2"),
            load_format="dummy",
            hf_overrides={"intermediate_size": intermediate_size},
            kv_cache_memory_bytes=2**20,
        ),
    ):
        pass


@full
def test_a_missing_model_folder_is_refused(tmp_path):
    message = refusal(str(tmp_path / "absent"))
    assert f"no model at '{tmp_path}/absent'" in message
    assert "Name a folder" in message


@full
def test_a_model_that_the_hub_lacks_is_refused():
    assert "no model at 'HuggingFaceTB/absent'" in refusal(
        "HuggingFaceTB/absent", HF_HUB_OFFLINE="1"
    )


@full
def test_an_old_vllm_is_refused(tmp_path):
    (tmp_path / "vllm-0.20.0.dist-info").mkdir()
    (tmp_path / "vllm-0.20.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.20.0\n")
    message = refusal(SMOL, PYTHONPATH=str(tmp_path))
    assert "this is 0.20.0. Run `pip install vllm==0.36.0`" in message


@full
def test_an_unknown_setting_gets_a_suggestion():
    message = refusal(SMOL, '--additional-config={"cpu_thread": 2}')
    assert "no setting 'cpu_thread'. Did you mean 'cpu_threads'?" in message


def test_an_unsupported_option_is_refused_with_its_flag():
    message = refusal(SMOL, "--cpu-offload-gb=1")
    assert (
        "does not support weight offloading (`--cpu-offload-gb`, `--offload-group-size`)" in message
    )


def test_ascend_without_torch_npu_is_refused():
    assert "torch-npu is not installed" in refusal(SMOL, PITON_DEVICE="ascend")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_dbo": True}, "dual-batch overlap"),
        ({"quantization": "awq"}, "cannot quantize a checkpoint to"),
        ({"kv_cache_dtype": "nvfp4"}, "other KV cache dtypes"),
        ({"cpu_offload_gb": 1}, "weight offloading"),
        ({"attention_config": {"indexer_kv_dtype": "mxfp4"}}, "indexer's KV cache"),
        ({"kv_cache_memory_bytes": 2**50}, "--kv-cache-memory-bytes asks for"),
        ({"kv_cache_memory_bytes": 2**10}, "Raise it, or lower --max-model-len"),
        ({"hf_overrides": {"max_position_embeddings": 2**36}}, "Lower --max-model-len"),
        ({"scheduler_cls": "vllm.v1.core.sched.scheduler.Scheduler"}, "Derive it from"),
        ({"additional_config": {"cpu_threads": 0}}, "sets cpu_threads to 0"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_program_gets_the_refusal_as_an_exception(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        EngineArgs(model=tiny("llama"), **options).create_engine_config()


@pytest.mark.parametrize(
    "hf_overrides",
    [
        {"rope_interleave": False},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ],
)
def test_rope_settings_that_vllms_mla_ignores_are_refused(tiny, hf_overrides):
    with pytest.raises(StartupError, match="`rope_interleave` off, or with a RoPE scaling other"):
        EngineArgs(model=tiny("deepseek_v3"), hf_overrides=hf_overrides).create_engine_config()


@full
def test_an_unsupported_attention_layer_is_refused(tmp_path):
    model = write_checkpoint(tiny_config("HrmTextForCausalLM"), tmp_path)
    with pytest.raises(StartupError, match="PrefillPrefixLMAttention"), engine(model):
        pass


def test_a_folder_without_weights_is_refused(tiny, tmp_path):
    shutil.copy(Path(tiny("llama"), "config.json"), tmp_path)
    with pytest.raises(StartupError, match="has no weights"):
        EngineArgs(model=str(tmp_path)).create_engine_config()


@pytest.mark.parametrize(
    ("piton_device", "has_gpu", "is_active"),
    [("", False, True), ("", True, False), ("cpu", True, True), ("off", False, False)],
)
def test_piton_steps_aside_for_a_gpu_unless_told_otherwise(
    monkeypatch, piton_device, has_gpu, is_active
):
    monkeypatch.setenv("PITON_DEVICE", piton_device)
    monkeypatch.setattr(
        platforms, "cuda_platform_plugin", lambda: "CudaPlatform" if has_gpu else None
    )
    assert bool(platform_class()) == is_active
