"""P/D servers agree on a model exactly if its weights and its effective config are the same."""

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


def identity(model, **options):
    """What a server shows to the others."""
    options = {"enforce_eager": True, "skip_tokenizer_init": True} | options
    with (
        transport_setup("tcp") as over,
        engine(str(model), **over.role("kv_consumer"), **options) as llm,
    ):
        return (
            worker_of(llm).runner.kv_transfer.connector.get_handshake_metadata().directory.identity
        )


def with_one_bit_flipped(model, folder, name):
    """A copy of the checkpoint that differs in the lowest bit of one element."""
    (file,) = shutil.copytree(model, folder).glob("*.safetensors")
    content = bytearray(file.read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    first, end = json.loads(content[8:start])[name]["data_offsets"]
    content[start + first + (end - first) * 3 // 20 * 4] ^= 1
    file.write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its MLP's matrices are large enough to be hashed on a thread."""
    config = CONFIGS["mistral"]()
    config.intermediate_size = 4096
    return write_checkpoint(config, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def original(model):
    return identity(model)


@pytest.mark.parametrize("name", [NORM, DOWN])
def test_one_bit_of_any_tensor_counts(model, original, tmp_path, name):
    assert identity(with_one_bit_flipped(model, tmp_path / "other", name)) != original


@full
@pytest.mark.parametrize("part", ["weight_packed", "weight_scale"])
def test_one_bit_of_a_quantized_matrix_counts(tmp_path, part):
    model, name = quantized_checkpoint("ct-w4a16-llama"), f"model.layers.1.mlp.down_proj.{part}"
    assert identity(with_one_bit_flipped(model, tmp_path / "other", name)) != identity(model)


@full
def test_the_drafters_weights_count_but_not_the_length_of_its_drafts(model, tmp_path):
    def drafting(drafter, length):
        given = {"method": "draft_model", "model": str(drafter), "num_speculative_tokens": length}
        return identity(model, speculative_config=given)

    other = with_one_bit_flipped(model, tmp_path / "other", NORM)
    assert drafting(model, 1) == drafting(model, 3) != drafting(other, 3)


@pytest.mark.parametrize("suffix", [".safetensors", pytest.param(".bin", marks=full)])
def test_other_files_and_settings_for_the_same_model_match(model, original, tmp_path, suffix):
    config = json.loads(Path(model, "config.json").read_text())
    moved = {"rms_norm_eps": config["rms_norm_eps"]}
    resaved = config | {"transformers_version": "4.0.0", "rms_norm_eps": 0.5}
    (tmp_path / "config.json").write_text(json.dumps(resaved))
    tensors = [(name, x.clone()) for name, x in load_file(Path(model, "model.safetensors")).items()]
    for nth in range(3):
        save = torch.save if suffix == ".bin" else save_file
        save(dict(tensors[nth::3]), tmp_path / f"part-{nth}{suffix}")
    assert identity(tmp_path, hf_overrides=moved, max_model_len=128, seed=5) == original


def other_rope(config):
    config.rope_parameters = {"rope_type": "default", "rope_theta": 500.0}
    return config


@pytest.mark.parametrize(
    "options",
    [
        {"hf_overrides": other_rope},
        *(
            pytest.param(each, marks=full)
            for each in [
                {"hf_overrides": {"rms_norm_eps": 0.1}},
                {"disable_sliding_window": True, "max_model_len": 40},
                {"load_format": "dummy"},
                {"quantization": "int8"},
            ]
        ),
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_override_that_changes_the_kv_cache_counts(model, original, options):
    assert identity(model, **options).model != original.model


@full
def test_a_config_from_another_folder_counts(model, original, tmp_path):
    config = json.loads(Path(model, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert identity(model, hf_config_path=str(tmp_path)) == original
    (tmp_path / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert identity(model, hf_config_path=str(tmp_path)) != original


@full
def test_the_implementation_counts_where_the_flag_changes_it(tiny):
    model = tiny("qwen3_moe")
    assert identity(model, model_impl="transformers").model != identity(model).model
    assert identity(model, model_impl="vllm") == identity(model)


@full
def test_dummy_weights_go_by_their_seed(model):
    first, again, other = (identity(model, load_format="dummy", seed=x) for x in (1, 1, 2))
    assert first == again != other


@full
def test_options_of_the_image_processor_count():
    model, options = (
        images.checkpoint("qwen3_vl"),
        {"skip_tokenizer_init": False} | images.OPTIONS,
    )
    darker = {"mm_processor_kwargs": {"image_mean": [0.9] * 3}}
    assert identity(model, **options | darker) != identity(model, **options)


@full
def test_a_loader_of_the_users_own_names_the_same_weights(model, original, tmp_path):
    register_model_loader("own")(type("Own", (DefaultModelLoader,), {"__init__": _as_default}))
    other = with_one_bit_flipped(model, tmp_path / "other", DOWN)
    assert identity(model, load_format="own") == original != identity(other, load_format="own")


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


def test_the_weights_under_a_download_dir_count(model, original, tmp_path, monkeypatch):
    configs = as_downloaded(model, tmp_path / "hub", "*.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", configs)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    # Offline, vLLM would replace the name with the folder of the config.
    monkeypatch.setattr("vllm.engine.arg_utils.get_model_path", lambda name, *_: name)
    tuned = with_one_bit_flipped(model, tmp_path / "tuned", DOWN)
    same, other = (
        identity("someone/tuned", download_dir=as_downloaded(weights, tmp_path / f"cache{nth}"))
        for nth, weights in enumerate((model, tuned))
    )
    assert same != other
    assert same == original


@full
@pytest.mark.parametrize(
    "layout",
    [{"tp": 2, "pp": 2}, {"dp": 2, "ep": True, "enable_ep_weight_filter": True}],
    ids=str,
)
def test_ranks_that_each_load_a_part_name_the_whole(tiny, tmp_path, layout):
    model, prompts = tiny("mixtral"), random_prompts(70)
    name = "model.layers.1.block_sparse_moe.experts.4.w2.weight"
    tuned = with_one_bit_flipped(model, tmp_path / "tuned", name)
    with (
        transport_setup("tcp") as over,
        cluster(model, **over.role("kv_consumer", "fail"), **layout) as decode,
    ):
        with cluster(model, **over.role("kv_producer")) as prefill:
            assert (
                Oracle(model).worst_error(PDPair(prefill, decode).generate_concurrently(prompts))
                < FLOAT32_BOUND
            )
        with cluster(tuned, **over.role("kv_producer")) as prefill:
            (error,) = PDPair(prefill, decode).generate_concurrently(random_prompts(90))
    assert "the servers differ in their model" in error
