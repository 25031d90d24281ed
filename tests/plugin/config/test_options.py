"""vLLM options that Piton refuses, accepts with a note, or follows."""

from operator import attrgetter

import numpy as np
import pytest
from packaging.version import Version
from vllm import EngineArgs
from vllm.config import KVTransferConfig

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.oracle import FLOAT32_BOUND, Oracle
from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat.versions import vllm_release
from vllm_piton.plugin.config.ignored import IGNORED
from vllm_piton.plugin.engine import configure

IS_0_36 = vllm_release() >= Version("0.36.0")
needs_0_36 = pytest.mark.skipif(not IS_0_36, reason="vLLM 0.35 lacks the option")
EPLB = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True}


def engine_config(model, **options):
    return EngineArgs(model, **options).create_engine_config()


@pytest.fixture
def notes(monkeypatch):
    """The warnings that Piton logs."""
    lines = []
    monkeypatch.setattr(configure.logger, "warning", lambda *args: lines.append(args[-1]))
    return lines


@needs_0_36
@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"model_share_config": {}}, "--model-share-config"),
        ({"load_format": "model_share"}, "--load-format model_share"),
        ({"mamba_ssm_cache_dtype": "int8"}, "--mamba-ssm-cache-dtype"),
        ({"kv_cache_dtype": "nvfp4_swa_fp8"}, "--kv-cache-dtype"),
        ({"quantization_config": {"linear": "fp8_per_tensor"}}, "--quantization-config"),
    ],
)
def test_an_unsupported_option_is_refused_by_its_flag(tiny, options, flag):
    with pytest.raises(StartupError, match=flag):
        engine_config(tiny("llama"), **options)


@needs_0_36
def test_kv_checksums_are_refused(tiny):
    transfer = KVTransferConfig("PitonConnector", kv_role="kv_both", enable_kv_checksum=True)
    with pytest.raises(StartupError, match="enable_kv_checksum"):
        engine_config(tiny("llama"), kv_transfer_config=transfer)


@needs_0_36
def test_each_ignored_option_is_reset_with_one_note(tiny, tmp_path, notes):
    placement = np.arange(12)[None, ::-1]
    np.savez(tmp_path / "plan.npz", phys2log=placement, layer_ids=[1], world_size=2)
    config = engine_config(
        tiny("deepseek_v3"),
        **EPLB,
        eplb_config={"initial_placement": str(tmp_path / "plan.npz")},
        all2all_timeout_seconds=5,
        kv_offloading_backend="lmcache",
        attention_config={
            "backend": "CPU_ATTN",
            "backend_per_kind": {"full_attention": "CPU_ATTN"},
        },
        release_weight_page_cache=True,
        speculative_config={
            "method": "draft_model",
            "model": tiny("llama"),
            "num_speculative_tokens": 2,
            "prefill_skip_draft_verification": True,
            "draft_temperature_scale": 0.0,
        },
    )
    config.__post_init__()  # As the engine core does.
    for option in IGNORED:
        assert attrgetter(option.path)(config) == option.default
        assert sum(f"{option.name} has no effect" in note for note in notes) == 1


def test_default_options_get_no_note(tiny, notes):
    engine_config(tiny("llama"))
    assert notes == []


def test_lora_with_eplb_starts_only_where_vllm_allows_it(tiny):
    if IS_0_36:
        with pytest.raises(ValueError, match="EPLB is not supported with LoRA"):
            engine_config(tiny("deepseek_v3"), enable_lora=True, **EPLB)
    else:
        engine_config(tiny("deepseek_v3"), enable_lora=True, **EPLB)


@needs_0_36
def test_eplb_without_rebalancing_has_an_interval_that_is_never_reached(tiny):
    eplb = {"rebalance": False, "step_interval": 4}
    config = engine_config(tiny("deepseek_v3"), eplb_config=eplb, **EPLB)
    assert config.parallel_config.eplb_config.step_interval > 10**15


@needs_0_36
@pytest.mark.full
def test_prefill_hold_and_a_static_expert_placement_agree_with_transformers(tiny):
    eplb = {"rebalance": False, "step_interval": 2, "window_size": 2, "num_redundant_experts": 2}
    options = {"enable_prefill_hold": True, "enable_eplb": True, "eplb_config": eplb}
    with cluster(tiny("deepseek_v3"), dp=2, ep=True, enforce_eager=True, **options) as ranks:
        placement = ranks.ask("expert_maps")
        outputs = ranks.generate(random_prompts(1, 2, 31, 101))
        assert ranks.ask("expert_maps") == placement
    assert Oracle(tiny("deepseek_v3")).worst_error(outputs) < FLOAT32_BOUND
