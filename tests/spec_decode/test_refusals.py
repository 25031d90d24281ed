"""A speculative config or a drafter that cannot work is refused at start-up, with the reason."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from vllm import EngineArgs
from vllm.config import KVTransferConfig

from tests.support.drafters.training import target_checkpoint, trained_drafter
from tests.support.engines import engine
from vllm_piton.errors import StartupError

full = pytest.mark.full
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}
HIDDEN_STATES_CONNECTOR = KVTransferConfig(
    kv_connector="PitonHiddenStatesConnector", kv_role="kv_producer"
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {
                "speculative_config": NGRAM
                | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}
            },
            "inexact acceptance",
        ),
        (
            {"speculative_config": NGRAM, "kv_transfer_config": HIDDEN_STATES_CONNECTOR},
            "need each other",
        ),
    ],
)
def test_an_unsupported_setting_is_refused(options, message):
    with pytest.raises(StartupError, match=message):
        EngineArgs(model=target_checkpoint("dense"), **options).create_engine_config()


def test_a_draft_model_that_vllm_builds_as_mtp_is_refused(tiny):
    spec_config = {
        "method": "draft_model",
        "model": tiny("deepseek_v3"),
        "num_speculative_tokens": 1,
    }
    with pytest.raises(StartupError, match="builds only the draft layer"):
        EngineArgs(tiny("llama"), speculative_config=spec_config).create_engine_config()


@full
def test_a_drafter_whose_heads_do_not_divide_by_tp_is_refused(tmp_path):
    spec_config = modified_drafter(
        "eagle3", tmp_path, config={"num_attention_heads": 3, "num_key_value_heads": 1}
    )
    spec_config["draft_tensor_parallel_size"] = 1
    with pytest.raises(StartupError, match="The drafter runs on the target's ranks"):
        arguments = EngineArgs(
            target_checkpoint("dense"), tensor_parallel_size=2, speculative_config=spec_config
        )
        arguments.create_engine_config()


def modified_drafter(kind, folder, config=(), weights=lambda tensors: tensors):
    spec_config = trained_drafter(kind, "dense", steps=10).config
    shutil.copytree(spec_config["model"], folder, dirs_exist_ok=True)
    config_file, file = Path(folder, "config.json"), Path(folder, "model.safetensors")
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | dict(config)))
    save_file(weights(load_file(file)), file)
    return spec_config | {"model": str(folder)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"selector_rank": None}, "dflash_config.selector_rank"),
        pytest.param({"conv_group_size": 7}, "does not divide", marks=full),
        pytest.param({"selector_top_k": 9999}, "the vocabulary has only", marks=full),
    ],
)
def test_a_dflash2_config_with_impossible_sizes_is_refused(tmp_path, changes, message):
    settings = trained_drafter("dflash2", "dense", steps=10).drafter.config.dflash_config
    spec_config = modified_drafter("dflash2", tmp_path, {"dflash_config": settings | changes})
    with pytest.raises(StartupError, match=message):
        arguments = EngineArgs(target_checkpoint("dense"), speculative_config=spec_config)
        arguments.create_engine_config()


@full
def test_dspark_without_a_drafter_is_refused_for_a_model_other_than_deepseek_v4():
    spec_config = {"method": "dspark", "num_speculative_tokens": 5}
    with pytest.raises(StartupError, match="has no DSpark layers"):
        arguments = EngineArgs(target_checkpoint("dense"), speculative_config=spec_config)
        arguments.create_engine_config()


def without(name):
    return {"weights": lambda tensors: {key: x for key, x in tensors.items() if name not in key}}


def truncated(name):
    return {"weights": lambda tensors: tensors | {name: tensors[name][:, :50].contiguous()}}


@full
@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("eagle3", without("mlp.up_proj"), "up_proj"),
        ("eagle3", without("d2t"), "draft_id_to_target_id"),
        ("eagle3", without("lm_head"), "has no lm_head"),
        ("eagle3", truncated("fc.weight"), "does not fit"),
        ("eagle3", {"config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}}, "this model has 4"),
        ("eagle", {"config": {"hidden_size": 192}}, "hidden_size is 192"),
        ("dflash", without("hidden_norm"), "hidden_norm"),
        ("dflash", truncated("layers.1.mlp.down_proj.weight"), "does not fit"),
        ("dflash", {"config": {"dflash_config": {"target_layer_ids": [-1, 0, 2]}}}, "mask_token"),
        ("dflash2", without("successor_codebook"), "successor_codebook"),
        ("dspark", without("markov_w2"), "markov_w2"),
    ],
)
def test_a_broken_drafter_checkpoint_is_refused(tmp_path, kind, changes, message):
    spec_config = modified_drafter(kind, tmp_path, **changes)
    with (
        pytest.raises(StartupError, match=message),
        engine(target_checkpoint("dense"), speculative_config=spec_config),
    ):
        pass
