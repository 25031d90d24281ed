"""`extract_hidden_states` saves the hidden states that transformers computes."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from vllm import SamplingParams
from vllm.config import KVTransferConfig

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.drafters.checks import GREEDY, PROMPTS, baseline_tokens
from tests.support.drafters.training import target_checkpoint, target_hidden_states
from tests.support.engines import preemptions, tokens_of
from tests.support.oracle import Oracle, all_tokens

full = pytest.mark.full
LAYERS = [0, 2, 3]


def extraction_options(folder, connector="PitonHiddenStatesConnector", **extra):
    layers = {"hf_config": {"eagle_aux_hidden_state_layer_ids": LAYERS}}
    method = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
    return {
        "speculative_config": method | {"draft_model_config": layers},
        "kv_transfer_config": KVTransferConfig(
            kv_connector=connector,
            kv_role="kv_producer",
            kv_connector_extra_config={"shared_storage_path": str(folder)} | extra,
        ),
    }


def params_with(max_tokens=4, **params):
    options = {"extra_args": {"kv_transfer_params": params}, "ignore_eos": True}
    return [SamplingParams(temperature=0, max_tokens=max_tokens, **options)]


def assert_file_has_hidden_states(tokens, output):
    saved = load_file(output.kv_transfer_params["hidden_states_path"])
    states, _ = target_hidden_states(
        Oracle(target_checkpoint("dense")).model, torch.tensor([tokens])
    )
    assert saved["token_ids"].tolist() == tokens
    expected = torch.stack([states[layer][0] for layer in LAYERS], dim=1)
    torch.testing.assert_close(saved["hidden_states"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "layout",
    [{}, *(pytest.param(layout, marks=full) for layout in ({"tp": 2}, {"pcp": 2}))],
    ids=str,
)
def test_each_request_gets_a_hidden_states_file(tmp_path, layout):
    options = extraction_options(tmp_path / "new") | layout | {"num_gpu_blocks_override": 12}
    with cluster(target_checkpoint("dense"), **options) as ranks:
        outputs = ranks.generate(PROMPTS, [GREEDY])
        assert tokens_of(outputs) == baseline_tokens(target_checkpoint("dense"))[0]
        # This prompt is in the prefix cache, and must be computed all the same.
        outputs += ranks.generate(PROMPTS[-1:], [GREEDY])
        for output in outputs:
            assert_file_has_hidden_states(output.prompt_token_ids, output)

        params = params_with(
            70, include_output_tokens=True, hidden_states_path=str(tmp_path / "mine")
        )
        preempted = ranks.generate(random_prompts(*[30] * 6), params, together=True)
    assert preemptions(preempted) > 0
    for output in preempted:
        assert_file_has_hidden_states(all_tokens(output)[:-1], output)
    assert list(tmp_path.iterdir()) == [tmp_path / "new"]


@full
def test_an_unwritable_custom_path_affects_only_its_request(tmp_path):
    (tmp_path / "file").touch()
    options = extraction_options(
        tmp_path, "ExampleHiddenStatesConnector", allow_custom_save_path=True
    )
    with cluster(target_checkpoint("dense"), **options) as ranks:
        paths = tmp_path / "file/below", "no\0name", tmp_path / "own/states"
        params = [params_with(hidden_states_path=str(path))[0] for path in paths]
        *failed, saved = ranks.generate(PROMPTS[:3], params)
    assert all(set(output.kv_transfer_params) == {"hidden_states_error"} for output in failed)
    assert Path(saved.kv_transfer_params["hidden_states_path"]) == paths[-1]
    assert_file_has_hidden_states(PROMPTS[2], saved)
