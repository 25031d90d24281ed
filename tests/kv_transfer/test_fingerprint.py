"""Two models have the same P/D fingerprint exactly if their weights and effective config match."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from tests.support.checkpoints import CONFIGS, random_prompts, write_checkpoint
from tests.support.cluster import cluster
from tests.support.disaggregation import PDPair, transport_setup
from tests.support.engines import engine, worker_of
from tests.support.families import images
from tests.support.formats import quantized_checkpoint
from tests.support.oracle import FLOAT32_BOUND, Oracle

full = pytest.mark.full
NORM, DOWN = "model.layers.1.input_layernorm.weight", "model.layers.1.mlp.down_proj.weight"


def fingerprint(model, **options):
    """Start an engine, and return the fingerprint that its KV connector shows to other servers."""
    options = {"enforce_eager": True, "skip_tokenizer_init": True} | options
    with (
        transport_setup("tcp") as setup,
        engine(str(model), **setup.role("kv_consumer"), **options) as llm,
    ):
        return (
            worker_of(llm)
            .runner.kv_transfer.connector.get_handshake_metadata()
            .directory.fingerprint
        )


def with_one_bit_flipped(model, folder, name):
    """Copy a checkpoint, with the lowest bit of one element of tensor `name` flipped."""
    (file,) = shutil.copytree(model, folder).glob("*.safetensors")
    content = bytearray(file.read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    first, end = json.loads(content[8:start])[name]["data_offsets"]
    content[start + first + (end - first) * 3 // 20 * 4] ^= 1
    file.write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A checkpoint whose MLP weights are large enough to be hashed on a thread."""
    config = CONFIGS["mistral"]()
    config.intermediate_size = 4096
    return write_checkpoint(config, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def original(model):
    return fingerprint(model)


@pytest.mark.parametrize("name", [NORM, DOWN])
def test_one_bit_of_any_tensor_changes_the_fingerprint(model, original, tmp_path, name):
    assert fingerprint(with_one_bit_flipped(model, tmp_path / "other", name)) != original


@full
@pytest.mark.parametrize("part", ["weight_packed", "weight_scale"])
def test_one_bit_of_a_quantized_weight_changes_the_fingerprint(tmp_path, part):
    model, name = quantized_checkpoint("ct-w4a16-llama"), f"model.layers.1.mlp.down_proj.{part}"
    assert fingerprint(with_one_bit_flipped(model, tmp_path / "other", name)) != fingerprint(model)


@full
def test_the_drafters_weights_matter_but_num_speculative_tokens_does_not(model, tmp_path):
    def with_drafter(drafter, length):
        spec_config = {
            "method": "draft_model",
            "model": str(drafter),
            "num_speculative_tokens": length,
        }
        return fingerprint(model, speculative_config=spec_config)

    other = with_one_bit_flipped(model, tmp_path / "other", NORM)
    assert with_drafter(model, 1) == with_drafter(model, 3) != with_drafter(other, 3)


@pytest.mark.parametrize("suffix", [".safetensors", pytest.param(".bin", marks=full)])
def test_other_files_and_settings_for_the_same_model_match(model, original, tmp_path, suffix):
    config = json.loads(Path(model, "config.json").read_text())
    moved = {"rms_norm_eps": config["rms_norm_eps"]}
    resaved = config | {"transformers_version": "4.0.0", "rms_norm_eps": 0.5}
    (tmp_path / "config.json").write_text(json.dumps(resaved))
    tensors = [(name, x.clone()) for name, x in load_file(Path(model, "model.safetensors")).items()]
    for i in range(3):
        save = torch.save if suffix == ".bin" else save_file
        save(dict(tensors[i::3]), tmp_path / f"part-{i}{suffix}")
    assert fingerprint(tmp_path, hf_overrides=moved, max_model_len=128, seed=5) == original


def other_rope(config):
    config.rope_parameters = {"rope_type": "default", "rope_theta": 500.0}
    return config


@pytest.mark.parametrize(
    "options",
    [
        {"hf_overrides": other_rope},
        *(
            pytest.param(options, marks=full)
            for options in [
                {"hf_overrides": {"rms_norm_eps": 0.1}},
                {"disable_sliding_window": True, "max_model_len": 40},
                {"load_format": "dummy"},
                {"quantization": "int8"},
            ]
        ),
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_override_that_changes_the_kv_cache_changes_the_fingerprint(model, original, options):
    assert fingerprint(model, **options).model != original.model


@full
def test_the_config_at_hf_config_path_is_fingerprinted(model, original, tmp_path):
    config = json.loads(Path(model, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert fingerprint(model, hf_config_path=str(tmp_path)) == original
    (tmp_path / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert fingerprint(model, hf_config_path=str(tmp_path)) != original


@full
def test_model_impl_matters_only_if_it_changes_the_implementation(tiny):
    model = tiny("qwen3_moe")
    assert fingerprint(model, model_impl="transformers").model != fingerprint(model).model
    assert fingerprint(model, model_impl="vllm") == fingerprint(model)


@full
def test_dummy_weights_are_fingerprinted_by_their_seed(model):
    first, again, other = (fingerprint(model, load_format="dummy", seed=x) for x in (1, 1, 2))
    assert first == again != other


@full
def test_mm_processor_kwargs_change_the_fingerprint():
    model, options = (
        images.checkpoint("qwen3_vl"),
        {"skip_tokenizer_init": False} | images.OPTIONS,
    )
    darker = {"mm_processor_kwargs": {"image_mean": [0.9] * 3}}
    assert fingerprint(model, **options | darker) != fingerprint(model, **options)


@full
def test_a_custom_model_loader_gives_the_same_fingerprint(model, original, tmp_path):
    register_model_loader("own")(type("Own", (DefaultModelLoader,), {"__init__": _as_default}))
    other = with_one_bit_flipped(model, tmp_path / "other", DOWN)
    assert (
        fingerprint(model, load_format="own") == original != fingerprint(other, load_format="own")
    )


def _as_default(loader, config):
    DefaultModelLoader.__init__(loader, type(config)(use_tqdm_on_load=False))


def as_downloaded(model, cache, *left_out):
    """Lay a checkpoint out as the Hub's client does."""
    repository, commit = cache / "models--someone--tuned", "0" * 40
    shutil.copytree(
        model, repository / "snapshots" / commit, ignore=shutil.ignore_patterns(*left_out)
    )
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return str(cache)


def test_the_weights_in_download_dir_are_fingerprinted(model, original, tmp_path, monkeypatch):
    configs = as_downloaded(model, tmp_path / "hub", "*.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", configs)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    # Offline, vLLM would replace the name with the folder of the config.
    monkeypatch.setattr("vllm.engine.arg_utils.get_model_path", lambda name, *_: name)
    tuned = with_one_bit_flipped(model, tmp_path / "tuned", DOWN)
    same, other = (
        fingerprint("someone/tuned", download_dir=as_downloaded(weights, tmp_path / f"cache{i}"))
        for i, weights in enumerate((model, tuned))
    )
    assert same != other
    assert same == original


@full
@pytest.mark.parametrize(
    "layout",
    [{"tp": 2, "pp": 2}, {"dp": 2, "ep": True, "enable_ep_weight_filter": True}],
    ids=str,
)
def test_ranks_that_each_load_a_shard_fingerprint_the_whole_model(tiny, tmp_path, layout):
    model, prompts = tiny("mixtral"), random_prompts(70)
    name = "model.layers.1.block_sparse_moe.experts.4.w2.weight"
    tuned = with_one_bit_flipped(model, tmp_path / "tuned", name)
    with (
        transport_setup("tcp") as setup,
        cluster(model, **setup.role("kv_consumer", "fail"), **layout) as decode,
    ):
        with cluster(model, **setup.role("kv_producer")) as prefill:
            assert (
                Oracle(model).worst_error(PDPair(prefill, decode).generate_concurrently(prompts))
                < FLOAT32_BOUND
            )
        with cluster(tuned, **setup.role("kv_producer")) as prefill:
            (error,) = PDPair(prefill, decode).generate_concurrently(random_prompts(90))
    assert "the servers differ in their model" in error
