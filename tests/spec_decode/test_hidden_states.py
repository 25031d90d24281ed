"""`extract_hidden_states` writes what transformers computes."""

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


def extracting(folder, connector="PitonHiddenStatesConnector", **extra):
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


def asking(max_tokens=4, **params):
    own = {"extra_args": {"kv_transfer_params": params}, "ignore_eos": True}
    return [SamplingParams(temperature=0, max_tokens=max_tokens, **own)]


def assert_holds_the_states_of(tokens, output):
    saved = load_file(output.kv_transfer_params["hidden_states_path"])
    states, _ = target_hidden_states(
        Oracle(target_checkpoint("dense")).model, torch.tensor([tokens])
    )
    assert saved["token_ids"].tolist() == tokens
    expected = torch.stack([states[layer][0] for layer in LAYERS], dim=1)
    torch.testing.assert_close(saved["hidden_states"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "layout",
    [{}, *(pytest.param(own, marks=full) for own in ({"tp": 2}, {"pcp": 2}))],
    ids=str,
)
def test_each_request_leaves_a_file(tmp_path, layout):
    options = extracting(tmp_path / "new") | layout | {"num_gpu_blocks_override": 12}
    with cluster(target_checkpoint("dense"), **options) as ranks:
        outputs = ranks.generate(PROMPTS, [GREEDY])
        assert tokens_of(outputs) == baseline_tokens(target_checkpoint("dense"))[0]
        # Its prefix is cached.
        outputs += ranks.generate(PROMPTS[-1:], [GREEDY])
        for output in outputs:
            assert_holds_the_states_of(output.prompt_token_ids, output)

        params = asking(70, include_output_tokens=True, hidden_states_path=str(tmp_path / "mine"))
        crowded = ranks.generate(random_prompts(*[30] * 6), params, together=True)
    assert preemptions(crowded) > 0
    for output in crowded:
        assert_holds_the_states_of(all_tokens(output)[:-1], output)
    assert list(tmp_path.iterdir()) == [tmp_path / "new"]


@full
def test_a_path_of_the_clients_that_cannot_be_written_fails_nothing_else(tmp_path):
    (tmp_path / "file").touch()
    options = extracting(tmp_path, "ExampleHiddenStatesConnector", allow_custom_save_path=True)
    with cluster(target_checkpoint("dense"), **options) as ranks:
        paths = tmp_path / "file/below", "no\0name", tmp_path / "own/states"
        params = [asking(hidden_states_path=str(path))[0] for path in paths]
        *lost, kept = ranks.generate(PROMPTS[:3], params)
    assert all(set(each.kv_transfer_params) == {"hidden_states_error"} for each in lost)
    assert Path(kept.kv_transfer_params["hidden_states_path"]) == paths[-1]
    assert_holds_the_states_of(PROMPTS[2], kept)
