"""A drafter that cannot serve says why."""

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
WRITER = KVTransferConfig(kv_connector="PitonHiddenStatesConnector", kv_role="kv_producer")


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
        ({"speculative_config": NGRAM, "kv_transfer_config": WRITER}, "need each other"),
    ],
)
def test_a_setting(options, message):
    with pytest.raises(StartupError, match=message):
        EngineArgs(model=target_checkpoint("dense"), **options).create_engine_config()


def test_a_draft_model_that_vllm_takes_for_its_draft_layer(tiny):
    given = {"method": "draft_model", "model": tiny("deepseek_v3"), "num_speculative_tokens": 1}
    with pytest.raises(StartupError, match="builds only the draft layer"):
        EngineArgs(tiny("llama"), speculative_config=given).create_engine_config()


@full
def test_a_drafter_that_the_ranks_cannot_share(tmp_path):
    given = changed("eagle3", tmp_path, config={"num_attention_heads": 3, "num_key_value_heads": 1})
    given["draft_tensor_parallel_size"] = 1
    with pytest.raises(StartupError, match="The drafter runs on the target's ranks"):
        arguments = EngineArgs(
            target_checkpoint("dense"), tensor_parallel_size=2, speculative_config=given
        )
        arguments.create_engine_config()


def changed(kind, folder, config=(), weights=lambda own: own):
    given = trained_drafter(kind, "dense", steps=10).config
    shutil.copytree(given["model"], folder, dirs_exist_ok=True)
    described, file = Path(folder, "config.json"), Path(folder, "model.safetensors")
    described.write_text(json.dumps(json.loads(described.read_text()) | dict(config)))
    save_file(weights(load_file(file)), file)
    return given | {"model": str(folder)}


def without(name):
    return {"weights": lambda own: {key: x for key, x in own.items() if name not in key}}


def cut(name):
    return {"weights": lambda own: own | {name: own[name][:, :50].contiguous()}}


@full
@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("eagle3", without("mlp.up_proj"), "up_proj"),
        ("eagle3", without("d2t"), "draft_id_to_target_id"),
        ("eagle3", without("lm_head"), "has no lm_head"),
        ("eagle3", cut("fc.weight"), "does not fit"),
        ("eagle3", {"config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}}, "this model has 4"),
        ("eagle", {"config": {"hidden_size": 192}}, "takes states 192 wide"),
        ("dflash", without("hidden_norm"), "hidden_norm"),
        ("dflash", cut("layers.1.mlp.down_proj.weight"), "does not fit"),
        ("dflash", {"config": {"dflash_config": {"target_layer_ids": [-1, 0, 2]}}}, "mask_token"),
        ("dspark", without("markov_w2"), "markov_w2"),
    ],
)
def test_a_checkpoint(tmp_path, kind, changes, message):
    given = changed(kind, tmp_path, **changes)
    with (
        pytest.raises(StartupError, match=message),
        engine(target_checkpoint("dense"), speculative_config=given),
    ):
        pass
