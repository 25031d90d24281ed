"""What `--model-impl mindspore` refuses, and that nothing else needs MindSpore."""

import re
import subprocess
import sys
from importlib.machinery import ModuleSpec

import pytest
from vllm import EngineArgs

from vllm_piton.errors import StartupError
from vllm_piton.mindspore import register
from vllm_piton.plugin.config import mindspore


def configure(model, **options):
    return EngineArgs(model, model_impl="mindspore", **options).create_engine_config()


@pytest.fixture
def as_if_installed(monkeypatch):
    monkeypatch.setattr(mindspore, "find_spec", lambda name: ModuleSpec(name, None))


def test_the_error_says_how_to_install_mindspore(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "mindspore", None)
    with pytest.raises(StartupError, match=re.escape("pip install '.[mindspore]'")):
        configure(tiny("llama"))


def test_neither_the_plugin_nor_registering_a_cell_imports_mindspore():
    script = """
import sys
sys.modules["mindspore"] = None
import vllm_piton.plugin.engine.distributed_worker, vllm_piton.mindspore
vllm_piton.mindspore.register("Novel", "novel:Cell")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_register_rejects_a_string_without_a_colon():
    with pytest.raises(TypeError, match="'module:Class'"):
        register("Novel", "novel.Cell")


@pytest.mark.parametrize(
    ("options", "feature"),
    [
        ({"dtype": "bfloat16"}, "bfloat16"),
        (
            {"additional_config": {"enable_flashcomm1": True}, "tensor_parallel_size": 2},
            "sequence parallelism",
        ),
        ({"enable_lora": True}, "LoRA"),
        ({"pipeline_parallel_size": 2}, "pipeline"),
        ({"enable_expert_parallel": True}, "expert-parallel"),
        ({"additional_config": {"layer_sharding": ["o_proj"]}}, "shards or fuses linear layers"),
        ({"additional_config": {"weight_prefetch_config": {"enabled": True}}}, "prefetch"),
        ({"runner": "pooling"}, "pooling"),
        ({"enable_sleep_mode": True}, "sleep"),
    ],
    ids=str,
)
def test_a_conflicting_feature_is_refused_by_name(tiny, as_if_installed, options, feature):
    with pytest.raises(StartupError, match=f"cannot run a MindSpore model with .*{feature}"):
        configure(tiny("deepseek_v3"), **options)


def test_unregistered_and_draft_models_are_refused(tiny, as_if_installed):
    with pytest.raises(StartupError, match="No MindSpore Cell is registered for Qwen3ForCausalLM"):
        configure(tiny("qwen3"))
    drafter = {"method": "draft_model", "model": tiny("llama"), "num_speculative_tokens": 2}
    with pytest.raises(StartupError, match="speculative decoding other than"):
        configure(tiny("llama"), speculative_config=drafter)
